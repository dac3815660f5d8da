"""An operation's scaling state and weight records as bytes, for its `_extra_state`. The formats are in docs/nn.md."""

from __future__ import annotations

import struct
from collections.abc import Collection, Sequence
from typing import Any, SupportsIndex

import numpy as np
import torch
from torch import Tensor

from fusion.nn.scaling import Slots
from fusion.nn.weight_records import WeightRecord

VERSION = 2
_MAGIC = b"FUSN"
_HEADER, _RECORD = struct.Struct("<4sI"), struct.Struct("<II")
_COUNT, _WEIGHT = struct.Struct("<I"), struct.Struct("<IIQ")


class Bytes(Tensor):
    """A uint8 tensor whose length depends on what it holds. It is pickled as a plain tensor.

    `torch.distributed.checkpoint` loads a tensor in place, and so needs its length beforehand, which a new model cannot
    know. This asks it to save an opaque object, which a load puts in the place of the state dict's entry.
    """

    def __create_write_items__(self, name: str, _: object) -> list[Any]:
        from torch.distributed.checkpoint.metadata import MetadataIndex
        from torch.distributed.checkpoint.planner import WriteItem, WriteItemType

        return [WriteItem(MetadataIndex(name), WriteItemType.BYTE_IO)]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """An asynchronous save first copies the tensor into a new one. This makes that copy a `Bytes` too."""
        if func is Tensor.copy_ and type(args[0]) is Tensor and args[0].dtype is torch.uint8:
            args[0].__class__ = cls
        return super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)  # type: ignore[no-untyped-call]


def serialize(states: Collection[Slots], weights: Sequence[WeightRecord] = ()) -> Bytes:
    """The state in the oldest format that holds it, or no bytes at all if there is nothing to tell."""
    has_scales, has_weights = any(each.is_used for each in states), any(each != WeightRecord() for each in weights)
    if not (has_scales or has_weights):
        return torch.empty(0, dtype=torch.uint8, device="cpu").as_subclass(Bytes)
    data = bytearray(_HEADER.pack(_MAGIC, 2 if has_weights else 1))
    if has_weights:
        data += _COUNT.pack(len(weights))
        for weight in weights:
            data += _WEIGHT.pack(weight.has_master, weight.checksum, len(weight.arrays)) + weight.arrays
    for each in states if has_scales else ():
        table = each.table().cpu()
        data += _RECORD.pack(table.shape[1], len(table) - 1) + table.numpy().astype("<f4").tobytes()
    return torch.frombuffer(data, dtype=torch.uint8).clone().as_subclass(Bytes)


def restore(name: str, states: Collection[Slots], state: object) -> None:
    """Loads the result of `serialize` into the states of the operation `name`, or raises and changes nothing.

    It writes in place where it can, because a CUDA graph may hold the states' tensors.
    """
    data = parse(name, state)[1]
    tables = _parse_tables(name, states, data) if data else [_initial_table(each) for each in states]
    for each, table in zip(states, tables, strict=True):
        if each.scale.is_meta:
            each.move(table.device)
        if len(each.past) != len(table) - 2:
            each.past = each.scale.new_empty(table[2:].shape)
        for target, values in ((each.scale, table[0]), (each.amax, table[1]), (each.past, table[2:])):
            target.copy_(values)
        each.is_used = bool(data)


def _initial_table(state: Slots) -> Tensor:
    table = torch.zeros(2 + len(state.past), len(state.scale), dtype=torch.float32, device="cpu")
    table[0] = 1
    return table


def parse(name: str, state: object) -> tuple[list[WeightRecord], bytes]:
    """The weight records in a result of `serialize`, and the bytes of its scaling records. Either may be empty."""
    if not isinstance(state, Tensor) or state.dtype is not torch.uint8:
        raise ValueError(f"the _extra_state of {name} must be a uint8 tensor")
    if not (data := state.cpu().numpy().tobytes()):
        return [], data
    if len(data) < _HEADER.size or not data.startswith(_MAGIC):
        raise ValueError(f"the _extra_state of {name} was not saved by fusion.nn; empty it to start scaling afresh")
    if (version := _HEADER.unpack_from(data)[1]) > VERSION:
        raise ValueError(f"the _extra_state of {name} has format {version}, but this release reads up to {VERSION}")
    weights, start = [], _HEADER.size
    try:
        if version == 2:
            (count,), start = _COUNT.unpack_from(data, start), start + _COUNT.size
            for _ in range(count):
                has_master, checksum, size = _WEIGHT.unpack_from(data, start)
                start += _WEIGHT.size + size
                weights.append(WeightRecord(bool(has_master), checksum, data[start - size : start]))
    except (struct.error, OverflowError):
        raise _damaged(name) from None
    if start > len(data) or (start == len(data) and not weights):
        raise _damaged(name)
    return weights, data[start:]


def _damaged(name: str) -> ValueError:
    return ValueError(f"the _extra_state of {name} is damaged, or is that of another operation")


def _parse_tables(name: str, states: Collection[Slots], data: bytes) -> list[Tensor]:
    tables, start = [], 0
    for each in states:
        count, length = _RECORD.unpack_from(data.ljust(start + _RECORD.size, b"\0"), start)
        size, start = (length + 1) * count, start + _RECORD.size
        if count != len(each.scale) or length < 1 or start + 4 * size > len(data):
            break
        tables.append(torch.from_numpy(np.frombuffer(data, "<f4", size, start).astype("=f4")).view(-1, count))
        start += 4 * size
    if len(tables) != len(states) or start != len(data):
        raise _damaged(name)
    return tables
