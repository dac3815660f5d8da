"""Gives each group along K tensor maps of its own, where its matrices have extents that only the device knows.

Packed groups each have a row length of their own. Ragged groups end inside a k-tile, and TMA fills in zeros beyond the
end of a map. At its first tile of a group, each block writes that group's maps into global memory. All write the same
bytes.
"""

from __future__ import annotations

from dataclasses import replace

from fusion.ir.arithmetic import all_of
from fusion.ir.dtypes import DataType
from fusion.ir.index import less
from fusion.ir.scalar import as_index
from fusion.lowering.matmul.frame import Frame, call, extent_of
from fusion.lowering.simt.kernel import Block, Fetch, Kernel, Pipeline, Statement, guarded
from fusion.scheduler.contraction import span_along
from fusion.scheduler.schedule.buffers import GLOBAL, SHARED, Buffer, load

MAP_WORDS = 16


def map_each_group(kernel: Kernel) -> Kernel:
    frame = Frame.of(kernel)
    if frame.groups is None or not (frame.groups.grouping.packed or frame.groups.grouping.ragged):
        return kernel
    work, views, is_packed = frame.work, (*frame.work.left, *frame.work.right), frame.groups.grouping.packed
    depth = work.contraction.depth
    maps = Buffer("maps", DataType.UInt64, GLOBAL, work.contraction.batch.extent * len(views) * MAP_WORDS)
    draft = Buffer("draft", DataType.UInt64, SHARED, as_index(MAP_WORDS), alignment=8 * MAP_WORDS)
    within = frame.step * work.step
    start, length = frame.origin[depth] - within, frame.steps * work.step
    is_first = less(frame.tile % (extent_of(frame.tile_row) * extent_of(frame.tile_column)), frame.stride)

    def redirect(fetch: Fetch) -> Fetch:
        slot = frame.tile_batch * len(views) + views.index(fetch.tensor_map.view)
        corner = (within, *fetch.corner[1:]) if is_packed else fetch.corner
        return replace(fetch, corner=corner, stored_map=load(maps, slot * MAP_WORDS))

    def write(fetch: Fetch) -> Statement:
        view = fetch.tensor_map.view
        if not is_packed:
            (dim,) = (number for number, each in enumerate(view.dims) if each.axis == depth)
            return call(
                f"store_cropped_tensor_map<{dim}>", fetch.stored_map, draft, fetch.tensor_map, span_along(depth)[1]
            )
        offset = view.start + start * view.outer.extent
        return call("store_packed_tensor_map", fetch.stored_map, draft, fetch.tensor_map, view.buffer, offset, length)

    def fill_in(statement: Statement) -> Block:
        if not isinstance(statement, Pipeline):
            return (statement,)
        fetches = tuple(map(redirect, statement.fetches))
        one_each = {fetch.stored_map: fetch for fetch in fetches}.values()
        opening = guarded(all_of((is_first, less(0, frame.steps))), tuple(map(write, one_each)))
        return (replace(statement, fetches=fetches, opening=opening),)

    return replace(kernel.rewritten(fill_in), workspaces=(maps,))
