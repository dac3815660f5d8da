"""Cuts FlexAttention's score matrix into tiles, and leaves out those that a `BlockMask` lists as empty.

A tile spans all batches and heads, and many blocks. On a CPU, each run of queries gathers exactly the key blocks that
it lists. On a GPU, reading the lists would make the host wait. There the tiles form a fixed grid, and a summary of the
lists is copied to the host in the background: empty tiles are skipped once it has arrived, and are masked until then,
which gives the same result. A CUDA graph visits every tile, as its mask may change between replays.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fusion.frontend.dynamo.attention.blockwise_mods import Positions, hides_nothing, over_tile, unexpanded

EMPTY, PARTIAL, FULL = range(3)

# The scores in one tile: few enough for a CPU's cache, and on a GPU enough to hide the cost of each launch.
CPU_TILE_SCORES = 1 << 20
GPU_TILE_SCORES = 1 << 25
MIN_TILE_SIDE = 64


@dataclass(frozen=True)
class Tile:
    keys: slice | Tensor
    positions: Positions
    visible: Tensor | None
    """Which scores count, broadcastable to [batch, heads, queries, keys]. None if all do."""


def reads_lists_at_once(device: torch.device) -> bool:
    return device.type == "cpu"


class Tiling:
    """The tiles of one call. `block_mask` is the tuple that `BlockMask.as_tuple` makes, with `mask_mod` as a graph."""

    def __init__(self, query: Tensor, key: Tensor, block_mask: Sequence[Any], captured: Sequence[Any]) -> None:
        batch, heads, self.query_length, head_dim = query.shape
        self.key_length, self.device = key.size(2), query.device
        # The entries between the key lists and the block sizes vary with torch's version.
        self.block_m, self.block_n, self.mask_mod = block_mask[-3:]
        self.captured = captured
        self.batches, self.heads, self.queries, self.keys = (
            torch.arange(size, device=self.device) for size in (batch, heads, self.query_length, self.key_length)
        )

        scores = (CPU_TILE_SCORES if query.is_cpu else GPU_TILE_SCORES) // max(batch * heads, 1)
        self.tile_m = _whole_blocks(max(math.isqrt(scores) // 2, MIN_TILE_SIDE), self.block_m)
        # With few queries, the tiles of K and V are larger than that of the scores.
        rows = max(min(self.tile_m, self.query_length), head_dim * key.size(1) // max(heads, 1), 1)
        self.tile_n = _whole_blocks(max(scores // rows, MIN_TILE_SIDE), self.block_n)

        self.states = self._block_states(*block_mask[2:6])
        self.summary: Tensor | None = None
        self.arrival: Any = None
        if self.states.numel():
            self._summarise()

    def query_runs(self) -> Iterator[slice]:
        for start in range(0, self.query_length if self.states.numel() else 0, self.tile_m):
            yield slice(start, min(start + self.tile_m, self.query_length))

    def tiles(self, rows: slice) -> Iterator[Tile]:
        """The tiles of a run of queries."""
        key_runs = self._listed_keys if reads_lists_at_once(self.device) else self._grid_keys
        for keys, is_full in key_runs(rows):
            positions = (self.batches, self.heads, self.queries[rows], self.keys[keys])
            yield Tile(keys, positions, None if is_full else self._visible(positions))

    def _block_states(self, counts: Tensor, lists: Tensor, full_counts: Tensor | None, full_lists: Any) -> Tensor:
        """The state of each block, as [batch or 1, heads or 1, query blocks, key blocks]."""
        rows, columns = -(-self.query_length // self.block_m), -(-self.key_length // self.block_n)
        # A list holds anything beyond its count. Those entries go to a spare column.
        states = lists.new_full((*lists.shape[:-1], columns + 1), EMPTY, dtype=torch.uint8)
        listings = [(counts, lists, FULL if hides_nothing(self.mask_mod) else PARTIAL)]
        if full_counts is not None:
            listings.append((full_counts, full_lists, FULL))
        for count, listed, state in listings:
            is_listed = torch.arange(listed.size(-1), device=self.device) < count[..., None]
            states.scatter_(-1, torch.where(is_listed, listed.long(), columns).clamp_(max=columns), state)
        states = states[(None,) * (4 - states.dim())][:, :, :rows, :columns]
        for dim, indices in enumerate((self.batches, self.heads)):
            if states.size(dim) not in (1, len(indices)):  # Inductor's kernels repeat such a mask.
                states = states.index_select(dim, indices % states.size(dim))
        return states

    def _summarise(self) -> None:
        """Sends the host the least and the greatest state of each block, over all batches and heads."""
        summary = torch.stack([self.states.amin((0, 1)), self.states.amax((0, 1))])
        if summary.is_cpu:
            self.summary = summary
        elif summary.is_cuda:
            with torch.cuda.device(self.device):
                if not torch.cuda.is_current_stream_capturing():
                    self.summary = torch.empty_like(summary, device="cpu", pin_memory=True)
                    self.summary.copy_(summary, non_blocking=True)
                    self.arrival = torch.cuda.current_stream().record_event()

    def _column_states(self, rows: slice) -> Tensor | None:
        """The state of each key block for a whole run of queries, or None if the host does not know it yet."""
        if self.summary is None or (self.arrival is not None and not self.arrival.query()):
            return None
        least, greatest = self.summary[:, _blocks(rows, self.block_m)]
        return torch.where(least.amin(0) == FULL, FULL, greatest.amax(0).clamp(max=PARTIAL))

    def _listed_keys(self, rows: slice) -> Iterator[tuple[slice | Tensor, bool]]:
        columns = self._column_states(rows)
        assert columns is not None
        states = columns[self.keys // self.block_n]
        for state in (FULL, PARTIAL):
            listed = self.keys[states == state]
            for keys in torch.split(listed, self.tile_n) if len(listed) else ():
                first, last = int(keys[0]), int(keys[-1])
                yield slice(first, last + 1) if last - first < len(keys) else keys, state == FULL

    def _grid_keys(self, rows: slice) -> Iterator[tuple[slice | Tensor, bool]]:
        columns = None
        for start in range(0, self.key_length, self.tile_n):
            keys = slice(start, min(start + self.tile_n, self.key_length))
            if columns is None:
                columns = self._column_states(rows)
            states = {PARTIAL} if columns is None else set(columns[_blocks(keys, self.block_n)].tolist())
            if states != {EMPTY}:
                yield keys, states == {FULL}

    def _visible(self, positions: Positions) -> Tensor:
        *_, queries, keys = positions
        states = self.states.index_select(3, keys // self.block_n).index_select(2, queries // self.block_m)
        mask = over_tile(lambda *indices: self.mask_mod(*indices, *self.captured), [], positions)
        return torch.where(states == PARTIAL, unexpanded(mask).bool(), states == FULL)


def _whole_blocks(size: int, block: int) -> int:
    """Rounds a tile's side down to a multiple of the block's, or to a power of two if one block is too large."""
    return size // block * block or 1 << size.bit_length() - 1


def _blocks(run: slice, block: int) -> slice:
    return slice(run.start // block, -(-run.stop // block))
