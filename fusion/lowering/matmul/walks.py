"""The order in which a cluster takes its tiles, with or without groups."""

from __future__ import annotations

from fusion.ir.arithmetic import all_of, apply, cast
from fusion.ir.index import ceil_divide, less, maximum, minimum
from fusion.ir.scalar import ONE, TRUE, ZERO, Scalar, as_index, constant, variable
from fusion.lowering.matmul.elements import Element
from fusion.lowering.matmul.frame import Frame, call, extent_of, value_of
from fusion.lowering.simt.kernel import Assign, Block, Declare, If, guarded, let, loops
from fusion.scheduler.access import ceil_div
from fusion.scheduler.contraction import Groups, span_along
from fusion.scheduler.device import WARP
from fusion.scheduler.gemm.groups import is_in_span
from fusion.scheduler.schedule.buffers import load
from fusion.scheduler.schedule.intrinsics import asserted, checked
from fusion.scheduler.schedule.nest import ParallelType


def walk_tiles(frame: Frame, body: Block) -> Block:
    """Runs `body` for each tile, with the frame's indices set."""
    groups, work = frame.groups, frame.work
    if groups and groups.cover:
        return _walk_spans(frame, groups, body)
    tile, number = frame.tile, frame.ordinal * frame.stride + frame.bx
    rows = extent_of(frame.tile_row)
    in_matrix = frame.stacks_in(rows)
    place: Block = ()
    if groups and groups.owner:
        for index, rank in ((frame.tile_batch, frame.rank_down), (frame.other_batch, 1 - frame.rank_down)):
            row = frame.top + rank * frame.tiling.height * bool(frame.other_batch.variables)
            row = apply("where", less(row, work.rows.extent), row, frame.top)
            place += let(index, _group_of_tile(frame, groups.owner, row))
    else:
        place += let(frame.tile_batch, tile // in_matrix)
    if groups and groups.span:
        start, end = span_along(work.contraction.depth)
        steps = apply("where", less(start, end), ceil_divide(end, work.step) - start // work.step, ZERO)
        place += (*_bind(frame, (start, end), groups.span), *let(frame.steps, steps))
    turn = *let(tile, number), *_placed(frame, tile % in_matrix, rows, (*place, *body))
    return loops([frame.turn, frame.team], guarded(less(number, frame.tiles), turn), ParallelType.serial)


def _group_of_tile(frame: Frame, owner: Scalar, first_row: Scalar) -> Scalar:
    """A tile takes the group of its first row, or group 0 if that row is padding."""
    batch = frame.work.contraction.batch
    return checked(frame.at_origin(owner, {frame.work.rows: first_row, batch: ZERO}), batch.extent, TRUE)


def check_owners(frame: Frame) -> Block:
    """Asserts that no row of a tile names another group than the tile's. The epilogue loads the same ids next."""
    if frame.groups is None or frame.groups.owner is None:
        return ()
    rows, slab, half = frame.work.rows, variable("slab", frame.tiling.slabs), variable("half", 2)
    row = minimum(Element(frame, slab, ZERO, half).position[rows], rows.extent - 1)
    owner = frame.at_origin(frame.groups.owner, {rows: row})
    message = f"each group of rows must start at a multiple of the alignment, {frame.groups.grouping.run}"
    check = asserted(owner, apply("eq", owner, cast(frame.tile_batch, owner.dtype)), TRUE, message)
    return loops([slab, half], (call("static_cast<void>", check),))


def _walk_spans(frame: Frame, groups: Groups, body: Block) -> Block:
    """The groups' tiles are dealt out as one sequence. A tile that no span reaches takes a step only for its edges."""
    (start, end), height = span_along(frame.work.rows), frame.tiling.height * frame.tiling.cluster[0]
    rows, turns = variable("tile_rows", extent_of(frame.tile_row) + 1), variable("turns_in_group", frame.tiles + 1)
    crews, batch = frame.tiling.crews, extent_of(frame.tile_batch)
    stride, crew = frame.stride // crews, frame.bx % crews
    first, turn, tile = variable("first_tile", stride), variable("turn", turns), frame.tile
    count, bounds = frame.stacks_in(rows), _bind(frame, (start, end), groups.span)
    if groups.cover != groups.span:
        bounds += _bind(frame, (frame.low, frame.high), groups.cover)
        is_reached = all_of((less(frame.top, end), less(start, frame.top + height)))
        steps = apply("where", is_reached, frame.most_steps, as_index(bool(frame.edges)))
        body = (If(is_reached, body, _blanks(frame)),) if frame.work.blanks else (*let(frame.steps, steps), *body)
    place = *let(tile, first + turn * stride), *_placed(frame, tile, rows, body)
    lead = value_of(frame.lead)
    group = (
        *bounds,
        *let(rows, ceil_divide(maximum(frame.high - frame.low, ZERO), height)),
        *let(first, lead),
        *let(turns, (count + stride - 1 - first) // stride),
        *loops([turn], place, ParallelType.serial),
        Assign((lead,), (first + turns * stride - count,)),
    )
    visit = frame.tile_batch
    if crews > 1:
        visit = variable("visit", ceil_divide(batch, crews))
        group = guarded(less(visit * crews + crew, batch), (*let(frame.tile_batch, visit * crews + crew), *group))
    return Declare(frame.lead), Assign((lead,), (frame.bx // crews,)), *loops([visit], group, ParallelType.serial)


def clear_other_rows(frame: Frame) -> Block:
    """Zeroes the sums of the rows that a tile stores, but its group does not multiply. Few tiles have any."""
    groups, rows, tiling = frame.groups, frame.work.rows, frame.tiling
    if groups is None or groups.cover in ((), groups.span) or frame.work.blanks:
        return ()
    slab, at = variable("slab", tiling.slabs), variable("at", len(frame.work.contraction.sums) * tiling.width // 2)
    own, row = load(frame.sums, frame.first_sum(slab, 0) + at), Element(frame, slab, ZERO, at // 2 % 2).position[rows]
    clear = Assign((own,), (apply("where", is_in_span(rows, row), own, constant(0, own.dtype)),))
    is_inside = all_of(is_in_span(rows, frame.origin[rows] + each) for each in (0, tiling.height - 1))
    return (If(apply("logical_not", is_inside), (call("scheduling_fence"), *loops([slab, at], (clear,)))),)


def _bind(frame: Frame, indices: tuple[Scalar, ...], values: tuple[Scalar, ...]) -> Block:
    pairs = zip(indices, values, strict=True)
    return tuple(statement for index, value in pairs for statement in let(index, frame.at_origin(value)))


def _blanks(frame: Frame) -> Block:
    """A lane stores for one row at a time, so that the warp's writes lie side by side if rows do."""
    assert frame.work.blocks is not None
    work, tiling, width = frame.work, frame.tiling, frame.work.blocks.columns
    points, threads = tiling.height * tiling.width // width, tiling.warps * WARP
    lap = variable("lap", ceil_div(points, threads))
    point = lap * threads + frame.warp * WARP + frame.lane
    ahead = {work.rows: point % tiling.height, work.columns: point // tiling.height * width}
    at = {axis: frame.origin[axis] + each for axis, each in ahead.items()}
    tests = less(point, points), less(at[work.rows], frame.high), less(at[work.columns], work.columns.extent)
    places = tuple(load(each.buffer, frame.at_origin(each.offset, at)) for each in work.blanks)
    values = tuple(cast(frame.at_origin(each.value, at), each.buffer.dtype) for each in work.blanks)
    return loops([lap], guarded(all_of(tests), (Assign(places, values),)))


def _placed(frame: Frame, tile: Scalar, rows: Scalar, body: Block) -> Block:
    """Tiles go down a band of rows, column after column. The last band may be lower. A stack is a band of its own."""
    columns, stack = extent_of(frame.tile_column), frame.tiling.stack
    if stack > 1:
        top = variable("top_row", extent_of(frame.tile_row))
        place = *let(top, tile // columns * stack), *let(frame.tile_column, tile % columns)
        levels = loops([frame.level], (*let(frame.tile_row, top + frame.level), *body), ParallelType.serial)
        return *place, *let(extent_of(frame.level), minimum(as_index(stack), rows - top)), *levels
    band = minimum(as_index(frame.tiling.band), rows) if rows.is_constant else as_index(frame.tiling.band)
    top, in_band = tile // (band * columns) * band, tile % (band * columns)
    height = band if rows % band is ZERO else maximum(minimum(band, rows - top), ONE)
    return *let(frame.tile_row, top + in_band % height), *let(frame.tile_column, in_band // height), *body
