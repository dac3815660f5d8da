"""Adds one tile of keys' part of the queries' gradient to an FP32 workspace, by atomics."""

from __future__ import annotations

from fusion.ir.arithmetic import all_of
from fusion.ir.index import less
from fusion.ir.scalar import FALSE, TRUE
from fusion.lowering.tile.cta import Cta
from fusion.lowering.tile.shared_tiles import SharedTile
from fusion.lowering.tile.work_tiles import WorkTile
from fusion.scheduler.attention.config import WARP_ROWS
from fusion.scheduler.attention.formulas import D_QUERY, AttentionFormulas


def add_query_gradient(
    cta: Cta, f: AttentionFormulas, tile: WorkTile, keys: SharedTile, d_products: SharedTile
) -> None:
    """Both tiles have keys as their rows.

    The gradient is computed transposed. The eight lanes that hold a column then have adjacent elements of one query,
    so each atomic instruction fills whole sectors.
    """
    store, dims, queries = f.store_of(D_QUERY), keys.columns, d_products.columns
    assert store is not None
    down = _warps_down(cta.warps, dims, queries)
    mma, columns = cta.warp_tiled_mma(down, dims // (down * WARP_ROWS)), queries * down // cta.warps
    dq, first = cta.fragment("dq", mma, columns), cta.warp // down * columns
    cta.mma(dq, keys.T, d_products.T.window(first, rows=columns), accumulate=FALSE)
    # The workspace has whole tiles of queries, and those past the end add zeros.
    guarded = (f.dim, f.query) if less(f.query.extent, queries) is TRUE else (f.dim,)
    for e in cta.elements(dq):
        at = {f.query: tile.origin[f.query] + first + mma.column(e), f.dim: mma.row(e)}
        with cta.when(all_of(less(at[axis], axis.extent) for axis in guarded)):
            cta.call("atomic_add", store.buffer, tile.evaluate(store.offset, at), dq[e], writes=store.buffer)


def _warps_down(warps: int, rows: int, columns: int) -> int:
    """The number of warps along a product's rows with which each loads the fewest operands."""
    splits = ((down, warps // down) for down in range(1, warps + 1) if warps % down == 0)
    even = ((down, across) for down, across in splits if rows % (down * WARP_ROWS) == columns % (across * 8) == 0)
    return min(even, key=lambda split: rows / split[0] + columns / split[1])[0]
