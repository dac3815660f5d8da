"""Fetches from groups whose matrices are packed one after another, so that each has a row length of its own.

Only the device knows those lengths. So at its first tile of a group, each block writes tensor maps for that group into
global memory. All write the same bytes.
"""

from __future__ import annotations

from dataclasses import replace

from fusion.ir.arithmetic import all_of
from fusion.ir.dtypes import DataType
from fusion.ir.index import less
from fusion.ir.scalar import as_index
from fusion.lowering.kernel import Block, Fetch, Kernel, Pipeline, Statement, guarded
from fusion.lowering.matmul.frame import Frame, call, extent_of
from fusion.scheduler.schedule import GLOBAL, SHARED, Buffer, load

MAP_WORDS = 16


def map_each_group(kernel: Kernel) -> Kernel:
    frame = Frame.of(kernel)
    if frame.groups is None or not frame.groups.grouping.packed:
        return kernel
    work, views = frame.work, (*frame.work.left, *frame.work.right)
    maps = Buffer("maps", DataType.UInt64, GLOBAL, work.contraction.batch.extent * len(views) * MAP_WORDS)
    draft = Buffer("draft", DataType.UInt64, SHARED, as_index(MAP_WORDS), alignment=8 * MAP_WORDS)
    within = frame.step * work.step
    start, length = frame.origin[work.contraction.depth] - within, frame.steps * work.step
    is_first = less(frame.tile % (extent_of(frame.tile_row) * extent_of(frame.tile_column)), frame.stride)

    def redirect(fetch: Fetch) -> Fetch:
        slot = frame.tile_batch * len(views) + views.index(fetch.tensor_map.view)
        return replace(fetch, corner=(within, *fetch.corner[1:]), stored_map=load(maps, slot * MAP_WORDS))

    def write(fetch: Fetch) -> Statement:
        view = fetch.tensor_map.view
        offset = view.start + start * view.outer.extent
        return call("store_map", fetch.stored_map, draft, fetch.tensor_map, view.buffer, offset, length)

    def fill_in(statement: Statement) -> Block:
        if not isinstance(statement, Pipeline):
            return (statement,)
        fetches = tuple(map(redirect, statement.fetches))
        opening = guarded(all_of((is_first, less(0, frame.steps))), tuple(map(write, fetches)))
        return (replace(statement, fetches=fetches, opening=opening),)

    return replace(kernel.rewritten(fill_in), workspaces=(maps,))
