"""What the cost model picks. Nothing is compiled, and no tensor is touched."""

import dataclasses
import random

import pytest
import torch
from lowering.programs import matmuls
from lowering.programs.matmuls import BF16, define

from fusion import ops
from fusion.lowering import GPU_PASSES, lower
from fusion.lowering.simt.signature import signature_of
from fusion.scheduler import gemm
from fusion.scheduler.access import ceil_div
from fusion.scheduler.device import H100


class Chosen(Exception):
    pass


@pytest.fixture
def chosen(monkeypatch, without_gemv):
    """The schedule of a case's matmul, for a described H100."""
    schedule = gemm.schedule

    def stop(formulas, params):
        raise Chosen(schedule(formulas, params).kernel)

    monkeypatch.setattr(gemm, "schedule", stop)

    def find(program, *shapes, **options):
        inputs = [torch.empty(shape, dtype=BF16) for shape in shapes]
        with pytest.raises(Chosen) as caught:
            define(program, inputs, **options).explain(inputs)
        return caught.value.args[0]

    return find


def plain(chosen, m, n, k, **options):
    return chosen(matmuls.PLAIN.program, (m, k), (n, k), **options).config


def blocks(config, m, n):
    rows, columns = (n, m) if config.swap_ab else (m, n)
    return ceil_div(rows, config.tile_m) * ceil_div(columns, config.tile_n) * config.split_k


def test_a_large_matmul_takes_large_tiles_in_clusters(chosen):
    config = plain(chosen, 8192, 8192, 8192)
    assert config.tile_m * config.tile_n >= 128 * 192
    assert (config.cluster_size, config.split_k, config.persistent_clusters) == (2, 1, H100.sm_count // 2)


@pytest.mark.parametrize("m", [1, 5, 16])
def test_few_rows_become_a_tiles_columns(chosen, m):
    config = plain(chosen, m, 8192, 4096)
    assert config.swap_ab
    assert m <= config.tile_n <= 16


def test_a_small_result_with_a_long_sum_is_split(chosen):
    config = plain(chosen, 256, 256, 65536)
    assert config.split_k > 1
    assert blocks(config, 256, 256) >= 64


def test_a_short_sum_is_not_split(chosen):
    assert plain(chosen, 256, 256, 128).split_k == 1


def test_batch_invariance_forbids_splits(chosen):
    assert plain(chosen, 256, 256, 65536, batch_invariant=True).split_k == 1


@pytest.mark.parametrize("sizes", [(256, 256, 65536), (64, 3000, 8192), (500, 500, 4096)])
def test_the_epilogue_does_not_change_the_order_of_the_additions(chosen, sizes):
    m, n, k = sizes
    fused = chosen(matmuls.BIAS_GELU.program, (m, k), (n, k), (n,)).config
    assert fused.split_k == plain(chosen, m, n, k).split_k


def test_a_long_epilogue_hides_behind_the_other_consumers_mainloop(chosen):
    assert chosen(matmuls.BIAS_GELU.program, (16384, 1024), (4096, 1024), (4096,)).config.pingpong


def test_a_cluster_shares_the_operand_that_streams_from_memory(chosen):
    config = plain(chosen, 8448, 256, 16384)
    assert (config.cluster_m, config.cluster_n) == ((2, 1) if config.swap_ab else (1, 2))


def test_rows_that_start_inside_a_sector_get_more_multicast(chosen):
    aligned, straddling = (plain(chosen, 1280, 1536, k) for k in (8192, 8200))
    assert aligned.cluster_size <= 2 < straddling.cluster_size


def test_a_long_epilogue_gets_tiles_that_keep_its_code_short(chosen, monkeypatch):
    def program(a, b):
        y = ops.linear(a, b)
        for _ in range(2):
            y = ops.where(ops.lt(ops.uniform(0.0, 1.0, y.shape()), 0.9), y, 0.0)
        return [matmuls.narrow(y)]

    choose, configs = gemm.choose, []
    monkeypatch.setattr(gemm, "choose", lambda *given: configs.extend(gemm.alternatives(*given)) or choose(*given))
    chosen(program, (4096, 128), (4096, 128))
    assert 128 <= max(x.mma_tiles * x.tile_n for x in configs) < 192


def test_every_choice_fits_the_device(chosen):
    draw = random.Random(0)
    for _ in range(12):
        m, n, k = (round(2 ** draw.uniform(0, 11)) * 8 for _ in range(3))
        schedule = chosen(lambda a, b, r: [matmuls.narrow(ops.add(ops.matmul(a, b), r))], (m, k), (k, n), (m, n))
        shared = (x for x in signature_of(lower(schedule, GPU_PASSES)).shared if x.overlays is None)
        assert sum(x.size.value * x.dtype.itemsize for x in shared) <= H100.shared_bytes, schedule.config
        assert schedule.config.stages >= 3


@pytest.mark.parametrize("sizes", [(8192, 8192, 8192), (256, 2112, 65536), (1, 4096, 16384)])
def test_a_limit_on_multiprocessors_is_kept(chosen, monkeypatch, sizes):
    monkeypatch.setattr("fusion.backends.cuda.archs.H100", dataclasses.replace(H100, sm_count=25))
    config = plain(chosen, *sizes)
    launched = (
        blocks(config, *sizes[:2])
        if config.persistent_clusters is None
        else config.persistent_clusters * config.cluster_size
    )
    assert 12 < launched <= 25


def test_the_kernels_for_a_range_of_rows_are_few(chosen):
    """These are four classes of sizes."""
    assert len({plain(chosen, m, 4096, 4096) for m in range(1030, 4096, 200)}) <= 6


def test_a_size_gets_its_own_tiles_if_those_of_its_class_would_leave_much_of_the_device_idle(chosen):
    own, shared = (plain(chosen, m, 4096, 4096) for m in (1030, 1536))
    busiest = [ceil_div(blocks(x, 1030, 4096), H100.sm_count) * x.tile_m * x.tile_n for x in (own, shared)]
    assert busiest[0] < 0.9 * busiest[1]


@pytest.mark.parametrize("sizes", [(4096, 768, 192), (24, 2112, 256), (1000, 136, 72)])
def test_the_pruned_search_finds_the_best_of_all_configurations(chosen, monkeypatch, sizes):
    """K is too short to split, which is the one choice that is not made for the epilogue at hand."""
    choose, best = gemm.choose, []
    monkeypatch.setattr(gemm, "choose", lambda *given: best.append(gemm.alternatives(*given)[0]) or choose(*given))
    m, n, k = sizes
    assert [chosen(matmuls.RESIDUAL.program, (m, k), (n, k), (m, n)).config] == best
