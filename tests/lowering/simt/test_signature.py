from dataclasses import replace

import pytest
from lowering.simt.sketches import IN, OUT, N, copy, nest, offset, row_sum

from fusion import DataType
from fusion import ParallelType as P
from fusion.ir.arithmetic import apply
from fusion.ir.evaluate import Evaluator
from fusion.ir.scalar import symbol
from fusion.lowering import GPU_PASSES, lower
from fusion.lowering.simt.signature import signature_of
from fusion.scheduler.schedule.buffers import load
from fusion.scheduler.schedule.computes import Store
from fusion.scheduler.schedule.stages import Schedule, Stage

TILED = nest(N).split_and_bind(0, P.grid_x, (P.block_x, 96))


def signature(*stages):
    return signature_of(lower(Schedule(stages, "a sketch"), GPU_PASSES))


def test_parameters_are_inputs_then_outputs_then_values_then_sizes():
    late, scale = replace(IN, name="zeta"), symbol("scale", DataType.Float)
    value = apply("mul", apply("add", load(late, offset(TILED)), load(IN, offset(TILED))), scale)
    found = signature(Stage(TILED, (Store(OUT, offset(TILED), value),)))
    assert (found.tensors, found.values, found.sizes) == ((IN, late, OUT), (scale,), (N,))
    assert (found.read, found.written) == ({IN, late}, {OUT})


def test_a_buffer_that_is_updated_in_place_is_passed_once():
    found = signature(copy(TILED, source=OUT))
    assert (found.tensors, found.read, found.written) == ((OUT,), {OUT}, {OUT})


def test_a_size_that_only_shapes_the_grid_is_no_parameter():
    found = signature(copy(nest(N, 32).bind(0, P.grid_y).bind(1, P.block_x)))
    assert found.sizes == ()
    assert Evaluator({N: 7}).all(found.grid) == (1, 7, 1)


def test_a_cluster_widens_the_grid():
    found = signature(*row_sum(nest(N, 256).split_and_bind(1, P.cluster, (P.block_x, 64)).bind(0, P.grid_x)))
    assert Evaluator({N: 7}).all(found.grid) == (28, 1, 1)


@pytest.mark.parametrize(("n", "wide"), [(1000, False), (2**29, False), (2**31 - 1, True), (2**33, True)])
def test_indices_widen_before_the_last_tile_can_overflow(n, wide):
    assert signature(copy(TILED)).needs_wide_indices(Evaluator({N: n})) is wide


def test_a_large_stride_widens_the_indices_of_few_elements():
    stride = symbol("stride", low=1)
    found = signature(Stage(TILED, (Store(OUT, offset(TILED), load(IN, offset(TILED) * stride)),)))
    assert not found.needs_wide_indices(Evaluator({N: 96, stride: 2**20}))
    assert found.needs_wide_indices(Evaluator({N: 96, stride: 2**25}))
