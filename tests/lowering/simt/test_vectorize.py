import re
from dataclasses import replace

import pytest
import torch
from lowering.simt.sketches import IN, OUT, N, copy, every, lowered, nest, offset, once_each, writes
from support import nvrtc_arch, unpoisoned

from examples.rms_norm import define_rms_norm
from fusion import DataType
from fusion import ParallelType as P
from fusion.backends.cuda import nvrtc
from fusion.ir.arithmetic import apply, cast
from fusion.lowering.simt.kernel import For, Move
from fusion.lowering.simt.vectorize import vectorize
from fusion.scheduler.schedule.buffers import GLOBAL, load
from fusion.scheduler.schedule.computes import Store
from fusion.scheduler.schedule.stages import Stage


def vectors(width, extent=None):
    return nest(N * width if extent is None else extent).split_and_bind(0, P.grid_x, (P.vectorize, width))


def moves(stage):
    """The buffer in memory and the bytes of each move."""
    found = every(Move, lowered(stage, through=vectorize).body)
    sides = ((side.attr, move.width) for move in found for side in (move.source, move.target))
    return [(buffer.name, width * buffer.dtype.itemsize) for buffer, width in sides if buffer.memory is GLOBAL]


def storing(loops, value, target=OUT):
    return Stage(loops, (Store(target, offset(loops), value),))


@pytest.mark.parametrize("dtype", [DataType.Double, DataType.Float, DataType.BFloat16, DataType.Bool])
def test_contiguous_accesses_become_16_byte_moves(dtype):
    stage = copy(vectors(16 // dtype.itemsize), replace(IN, dtype=dtype), replace(OUT, dtype=dtype))
    assert moves(stage) == [("in0", 16), ("out0", 16)]


def test_a_strided_or_broadcast_operand_does_not_slow_the_others():
    loops, other = vectors(4), replace(IN, name="in1")
    for position in (offset(loops) * 2, offset(loops) // 4):
        value = apply("add", load(IN, offset(loops)), load(other, position))
        assert moves(storing(loops, value)) == [("in0", 16), ("out0", 16)]


def test_lanes_that_share_or_interleave_elements_load_them_as_one_run():
    loops = vectors(4)
    even, odd, next_even = (load(IN, offset(loops) * 2 + place) for place in range(3))
    assert moves(storing(loops, load(IN, offset(loops) // 2))) == [("in0", 8), ("out0", 16)]
    assert moves(storing(loops, apply("add", even, odd))) == [("in0", 32), ("out0", 16)]
    assert moves(storing(loops, apply("add", odd, next_even))) == [("out0", 16)]


def test_an_operand_that_is_used_twice_is_loaded_once():
    x = load(IN, offset(vectors(4)))
    assert moves(storing(vectors(4), apply("mul", x, x))) == [("in0", 16), ("out0", 16)]


@pytest.mark.parametrize(("misalignment", "expected"), [(2, [8, 8]), (1, [])])
def test_a_misaligned_store_takes_the_widest_aligned_pieces(misalignment, expected):
    found = moves(copy(vectors(4), target=replace(OUT, misalignment=misalignment)))
    assert [size for name, size in found if name == "out0"] == expected


def test_a_misaligned_load_is_marked():
    kernel = lowered(copy(vectors(4), source=replace(IN, misalignment=1)), through=vectorize)
    assert [(move.width, move.aligned) for move in every(Move, kernel.body)] == [(4, False), (4, True)]


def test_the_store_narrows_floats():
    value = cast(load(IN, offset(vectors(8))), DataType.BFloat16)
    kernel = lowered(storing(vectors(8), value, replace(OUT, dtype=DataType.BFloat16)), through=vectorize)
    store = every(Move, kernel.body)[-1]
    assert (store.source.dtype, store.target.dtype, store.width) == (DataType.Float, DataType.BFloat16, 8)


def test_a_width_that_no_instruction_has_is_unrolled():
    kernel = lowered(copy(vectors(3)), through=vectorize)
    assert [loop.kind for loop in every(For, kernel.body)] == [P.unroll]
    assert not every(Move, kernel.body)


def test_a_ragged_end_goes_element_by_element():
    kernel = lowered(copy(vectors(4, extent=N)), through=vectorize)
    (branch,) = kernel.body
    assert every(Move, branch.body) and not every(Move, branch.otherwise)
    for n in range(1, 10):
        assert writes(kernel, n) == once_each(n)


def test_rms_norm_moves_only_16_byte_vectors_and_spills_nothing():
    with unpoisoned():
        inputs = [torch.empty(shape, dtype=torch.bfloat16) for shape in ((16384, 4096), (4096,))]
    (kernel,) = define_rms_norm("cuda").explain(inputs).kernels
    accesses = re.findall(r"\b(ld|st)\.global(\S*)", nvrtc.compile_ptx(kernel.source, "sm_90"))
    assert {kind for kind, _ in accesses} == {"ld", "st"}
    assert all(re.search(r"\.v4\.[buf]32|\.v2\.[buf]64", form) for _, form in accesses), accesses
    usage = nvrtc.resource_usage(kernel.source, nvrtc_arch())
    assert (usage.spill_bytes, usage.stack_bytes) == (0, 0)
