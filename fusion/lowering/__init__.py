"""Lowers a schedule to kernel IR, one pure pass after another."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from fusion.lowering.programs.attention.kernels import build_attention
from fusion.lowering.programs.gemm.kernel import build_gemm
from fusion.lowering.programs.gemm.multistage.kernel import build_multistage_gemm
from fusion.lowering.programs.gemv.kernel import build_gemv
from fusion.lowering.simt.barriers import insert_barriers
from fusion.lowering.simt.block_reduce import lower_block_reductions
from fusion.lowering.simt.block_scan import lower_block_scans
from fusion.lowering.simt.comparisons import narrow_comparisons
from fusion.lowering.simt.dependent_launch import insert_griddepcontrol_wait
from fusion.lowering.simt.fission import split_ragged_vectors
from fusion.lowering.simt.hoist import hoist_choices
from fusion.lowering.simt.indexing import index_accesses
from fusion.lowering.simt.kernel import Kernel
from fusion.lowering.simt.loops import build_loops
from fusion.lowering.simt.peel import peel
from fusion.lowering.simt.predicates import add_predicates
from fusion.lowering.simt.round_trips import fuse_round_trips
from fusion.lowering.simt.tma_copies import issue_tma_copies
from fusion.lowering.simt.unrolling import limit_unrolling
from fusion.lowering.simt.unswitch import unswitch
from fusion.lowering.simt.vectorize import vectorize
from fusion.lowering.simt.wrapping import select_wrapped_rows
from fusion.lowering.tile.immediates import split_immediates
from fusion.lowering.tile.instructions import check_shared_memory, select_instructions
from fusion.scheduler.attention.config import AttentionSchedule
from fusion.scheduler.gemm.problem import GemmSchedule
from fusion.scheduler.gemv.problem import GemvSchedule
from fusion.scheduler.schedule.stages import Schedule

Pass: TypeAlias = Callable[[Kernel], Kernel]

# Block reductions and scans bring their own barriers. Unswitching comes later, as it must not branch around one.
GPU_PASSES = (
    index_accesses,
    issue_tma_copies,
    add_predicates,
    insert_barriers,
    lower_block_reductions,
    lower_block_scans,
    peel,
    split_ragged_vectors,
    unswitch,
    select_wrapped_rows,
    vectorize,
    hoist_choices,
    limit_unrolling,
    fuse_round_trips,
    insert_griddepcontrol_wait,
)
# Programmatic dependent launch begins with sm_90.
SM80_PASSES = tuple(each for each in GPU_PASSES if each is not insert_griddepcontrol_wait)
# A CPU's block is one thread, and its compiler makes the vectors.
CPU_PASSES = (index_accesses, add_predicates, lower_block_scans, unswitch, narrow_comparisons)
# A tile program places its own guards and barriers. Unswitching and vectors are for its threads' own accesses.
TILE_PASSES = (
    check_shared_memory,
    select_instructions,
    unswitch,
    vectorize,
    split_immediates,
    fuse_round_trips,
    insert_griddepcontrol_wait,
)


def lower(schedule: Schedule, simt_passes: Sequence[Pass]) -> Kernel:
    *_, (_, kernel) = lower_pass_by_pass(schedule, simt_passes)
    return kernel


def lower_pass_by_pass(schedule: Schedule, simt_passes: Sequence[Pass]) -> Iterator[tuple[str, Kernel]]:
    """Yields the name of each pass, and the kernel after it.

    A schedule of loop nests takes the target's `simt_passes`. Tile programs have passes of their own.
    """
    passes: Sequence[Pass]
    if isinstance(schedule, GemmSchedule) and not schedule.config.atoms.has_tma:
        name, kernel, passes = "build_multistage_gemm", build_multistage_gemm(schedule), TILE_PASSES
    elif isinstance(schedule, GemmSchedule):
        name, kernel, passes = "build_gemm", build_gemm(schedule), TILE_PASSES
    elif isinstance(schedule, GemvSchedule):
        name, kernel, passes = "build_gemv", build_gemv(schedule), (vectorize, fuse_round_trips)
    elif isinstance(schedule, AttentionSchedule):
        name, kernel, passes = "build_attention", build_attention(schedule), TILE_PASSES
    else:
        name, kernel, passes = "build_loops", build_loops(schedule), simt_passes
    if insert_griddepcontrol_wait not in simt_passes:
        passes = [each for each in passes if each is not insert_griddepcontrol_wait]
    yield name, kernel
    for each in passes:
        kernel = each(kernel)
        yield each.__name__, kernel
