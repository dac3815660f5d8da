"""Each way to cut a matmul into groups."""

import functools

import pytest
import torch
from lowering.programs.graphs import (
    E4M3,
    check,
    dequantized,
    executor,
    groups,
    narrow,
    operand,
    scaled,
    scales,
    transposed,
)
from lowering.programs.matmuls import BF16, force, matrix
from support import close, target_gpu

from fusion.ir import DataType, matmuls
from fusion.ir import primitives as ir
from fusion.ir.scalar import as_index, constant
from fusion.ir.tensor import GroupedBy, Grouping
from fusion.scheduler.gemm.config import GemmConfig

long = functools.partial(pytest.param, marks=pytest.mark.long)
on_gpu_backends = pytest.mark.parametrize("backend", ["emulator", "cuda"], indirect=True)


def integers(*values):
    return torch.tensor(values, dtype=torch.int32)


def by_spans(a, b, starts, ends, elsewhere):
    result = elsewhere.double().clone()
    for group, (start, end) in enumerate(zip(starts.tolist(), ends.tolist())):
        rows = (group, slice(start, end)) if a.dim() == 3 else slice(start, end)
        result[rows] = a[rows].double() @ b[group].double().T
    return result


@on_gpu_backends
@pytest.mark.parametrize(
    "config",
    [GemmConfig(128, cluster_n=2), GemmConfig(64, warpgroups=1, cluster_m=2), GemmConfig(256, cluster_m=2)],
    ids=str,
)
def test_rows_that_name_their_groups(backend, monkeypatch, config):
    force(monkeypatch, config)
    ids = integers(*[2] * 130, *[-1] * 126, *[0] * 128, *[-1] * 128, *[2] * 50)
    a, b = operand(len(ids), 256), operand(3, 200, 256)
    a_scale, b_scale = scales(a, 1, 128), scales(b, 128, 128)
    expected = torch.einsum("mk,mnk->mn", dequantized(a, a_scale, 1, 128), dequantized(b, b_scale, 128, 128)[ids])
    a_scale[ids < 0], expected[ids < 0] = torch.nan, 0

    def program(*x):
        return [narrow(scaled(*x[:4], groups=groups(GroupedBy.ROW_IDS, x[4], run=128)))]

    check(backend, program, [a, b, a_scale, b_scale, ids], [expected])


@on_gpu_backends
@pytest.mark.parametrize("in_place", [False, True], ids=["zeros", "untouched"])
@pytest.mark.parametrize(
    ("rows", "run", "config"),
    [
        ((), 1, GemmConfig(64, mma_tiles=2)),
        ((), 16, GemmConfig(32, warpgroups=1, cluster_m=2)),
        ((4,), 1, GemmConfig(64, cluster_n=2)),
        ((4,), 1, GemmConfig(64, partitions=2)),
        ((), 1, GemmConfig(32, warpgroups=1, pingpong=True, cluster_n=2)),
    ],
    ids=["shared", "aligned", "windows", "partitions", "ping-pong"],
)
def test_spans_of_rows(backend, monkeypatch, rows, run, config, in_place):
    force(monkeypatch, config)
    starts, ends = integers(3, 300, 300, 605) // run * run, integers(290, 300, 337, 640) // run * run
    a, b = matrix(700, 136, batch=rows), matrix(72, 136, batch=(4,))
    d = torch.full((*rows, 700, 72), 7.0 * in_place, dtype=BF16)
    expected = by_spans(a, b, starts, ends, d)
    a[(expected == 7.0 * in_place).all(-1)] = torch.nan

    def program(a, b, starts, ends, d):
        value = narrow(matmuls.matmul(a, transposed(b), groups=groups(GroupedBy.M, starts, ends, run=run)))
        return [matmuls.in_groups(matmuls.membership(starts, ends, a.shape[:-1]), value, d) if in_place else value]

    kernel = check(backend, program, [a, b, starts, ends, d], [expected], targets=[4] * in_place)
    assert ("index_t k_tiles" in kernel.source) is not in_place


@on_gpu_backends
@pytest.mark.parametrize(
    ("count", "config"),
    [
        (5, GemmConfig(64, warpgroups=1, m_tiles_per_cta=2)),
        (5, GemmConfig(32, cluster_n=2, even_shares=True)),
        (300, GemmConfig(64, warpgroups=1, even_shares=True)),
    ],
    ids=["columns", "even shares", "more groups than threads"],
)
def test_spans_whose_results_are_only_reduced(backend, monkeypatch, count, config):
    """Spans have whole tiles of padding on both sides, and most of the 300 are empty."""
    force(monkeypatch, config)
    starts = torch.arange(count, dtype=torch.int32) * (1500 // count)
    lengths = integers(290, 0, 37, 150, 1) if count == 5 else torch.randint(6, (count,)) * (torch.rand(count) < 0.1)
    ends = starts + lengths.int()
    a, b, weights = matrix(1700, 64), matrix(96, 64, batch=(count,)), torch.randint(-2, 3, (3, 32)).float()

    def program(a, b, weights, starts, ends):
        product = matmuls.matmul(a, transposed(b), groups=groups(GroupedBy.M, starts, ends))
        heads = ir.reshape(product, (a.shape[0], as_index(3), as_index(32)))
        total = ir.reduce("sum", ir.pointwise("mul", heads, ir.broadcast(weights, heads.shape, (1, 2))), [2])
        return [matmuls.in_groups(matmuls.membership(starts, ends, a.shape[:1]), total, constant(7.0, total.dtype))]

    expected = (by_spans(a, b, starts, ends, torch.full((1700, 96), torch.nan)).view(-1, 3, 32) * weights).sum(2)
    kernel = check(backend, program, [a, b, weights, starts, ends], [expected.nan_to_num(7)])
    if target_gpu().has_wgmma:
        assert "b_full" in kernel.source and ("padding_found" in kernel.source) is config.even_shares


@on_gpu_backends
def test_an_epilogue_knows_the_group_of_a_row(backend, monkeypatch):
    force(monkeypatch, GemmConfig(64))
    ends, a, b, bias, residual = (
        integers(70, 70, 333),
        operand(333, 144),
        operand(3, 136, 144),
        matrix(3, 136),
        matrix(333, 136),
    )
    a_scale, b_scale = scales(a, 1, 128), scales(b, 128, 128)

    def program(a, b, a_scale, b_scale, ends, bias, residual):
        starts = matmuls.starts_of(ends)
        y = scaled(a, b, a_scale, b_scale, groups=groups(GroupedBy.M, starts, ends))
        group = ir.pointwise("maximum", matmuls.membership(starts, ends, a.shape[:1]), constant(0, DataType.Int))
        for addend in (ir.gather(bias, ir.broadcast(group, y.shape, [0]), 0), residual):
            y = ir.pointwise("add", y, ir.cast(addend, y.dtype))
        return [narrow(y)]

    exact = dequantized(a, a_scale, 1, 128), dequantized(b, b_scale, 128, 128)
    expected = by_spans(*exact, integers(0, 70, 70), ends, residual) + bias[[0] * 70 + [2] * 263] + residual
    check(backend, program, [a, b, a_scale, b_scale, ends, bias, residual], [expected])


def by_depth(a, b, ends):
    spans = zip([0, *ends.tolist()], ends.tolist())
    return torch.stack([a[:, start:end].double() @ b[:, start:end].double().T for start, end in spans])


@on_gpu_backends
@pytest.mark.parametrize(
    ("run", "k", "ends"),
    [(64, 300, integers(128, 128, 300)), (1, 300, integers(5, 5, 290)), (1, 24, integers(5, 5, 22))],
    ids=["64", "1", "short"],
)
def test_spans_of_k(backend, monkeypatch, run, k, ends):
    force(monkeypatch, GemmConfig(64, cluster_m=2))
    a, b, c = matrix(136, k, transposed=True), matrix(72, k, transposed=True), torch.randn(3, 136, 72)
    a[:, ends[-1] :] = torch.nan

    def program(a, b, ends, c):
        product = matmuls.matmul(a, transposed(b), groups=groups(GroupedBy.K, matmuls.starts_of(ends), ends, run=run))
        return [ir.pointwise("add", product, c)]

    check(backend, program, [a, b, ends, c], [by_depth(a, b, ends) + c], targets=[3])


@on_gpu_backends
@pytest.mark.parametrize("along_k", [False, long(True)], ids=["in place", "copied"])
def test_a_span_of_k_reads_no_other_span(backend, monkeypatch, along_k):
    force(monkeypatch, GemmConfig(64, warpgroups=1, pingpong=not along_k, cluster_n=2))
    ends = integers(3, 67, 67, 70, 199, 200)
    a, b = matrix(72, 200, transposed=True), matrix(136, 200, transposed=not along_k)
    a[:, 67:70] = b[:, 67:70] = torch.nan

    def program(a, b, ends):
        return [matmuls.matmul(a, transposed(b), groups=groups(GroupedBy.K, matmuls.starts_of(ends), ends, run=1))]

    check(backend, program, [a, b, ends], [by_depth(a, b, ends)], alone=not along_k)


@on_gpu_backends
@pytest.mark.parametrize("block", [128, 32])
def test_scaled_spans_of_k(backend, block):
    ends, a, b = integers(2, 2, 5) * block, operand(70, 5 * block), operand(40, 5 * block)
    a_scale, b_scale = scales(a, 1, block), scales(b, 1, block)

    def program(*x):
        return [scaled(*x[:4], (1, 1, block), groups(GroupedBy.K, matmuls.starts_of(x[4]), x[4], run=block))]

    expected = by_depth(dequantized(a, a_scale, 1, block), dequantized(b, b_scale, 1, block), ends)
    check(backend, program, [a, b, a_scale, b_scale, ends], [expected], alone=block == 128)


@pytest.mark.parametrize("backend", ["emulator", "cuda", "cpu", "aten"], indirect=True)
def test_spans_beyond_the_rows_are_clamped(backend):
    a, b, starts, ends = (
        operand(70, 32, dtype=E4M3),
        operand(3, 16, 32),
        integers(-9, 20, 40),
        integers(20, 10, 2**31 - 1),
    )
    inputs = backend.move_all([a, b, starts, ends])

    def program(a, b, starts, ends):
        return [matmuls.matmul(a, transposed(b), groups=groups(GroupedBy.M, starts, ends))]

    expected = by_spans(a, b, starts.clamp(min=0), ends, torch.zeros(70, 16))
    close(executor(program, inputs, backend.name).run(inputs)[0], expected, scale=8)


@pytest.mark.parametrize("backend", ["emulator", "cuda", "cpu", "aten"], indirect=True)
def test_membership_by_itself(backend):
    inputs = backend.move_all([integers(1, 3, 3, 3, 8), integers(3, 3, 3, 6, 9)])
    work = executor(lambda *x: [matmuls.membership(*x, (constant(10, DataType.Index),))], inputs, backend.name)
    assert work.run(inputs)[0].tolist() == [-1, 0, 0, 3, 3, 3, -1, -1, 4, -1]


@pytest.mark.parametrize("backend", ["emulator", "cuda", "aten"], indirect=True)
@pytest.mark.parametrize("run", [128, 16])
def test_packed_groups(backend, monkeypatch, run):
    force(monkeypatch, GemmConfig(32, warpgroups=1, cluster_n=2))
    ends, a, b = integers(2, 2, 3, 6) * run, operand(150, 6 * run), operand(72, 6 * run)
    spans = list(zip([0, *ends.tolist()], ends.tolist()))
    packed = [
        torch.cat([x[:, start:end].float().flatten() for start, end in spans]).view(x.shape).to(E4M3) for x in (a, b)
    ]

    def program(a, b, ends):
        bounds = matmuls.starts_of(ends), ends
        return [
            matmuls.matmul(a, transposed(b), groups=matmuls.Groups(Grouping(GroupedBy.K, run, packed=True), bounds))
        ]

    if backend.name == "aten":
        close(executor(program, [*packed, ends], "aten").run([*packed, ends])[0], by_depth(a, b, ends))
    else:
        check(backend, program, [*packed, ends], [by_depth(a, b, ends)], alone=run == 128)


@on_gpu_backends
@pytest.mark.parametrize(("size", "run"), [(64, 64), (32, 64), (64, 1), (4, 4)])
def test_pages_are_loaded_in_place_if_tma_allows(backend, size, run):
    pages, table, b = operand(9, size, 64), torch.randint(9, (3, 5), dtype=torch.int32), operand(3, 24, 64)
    starts, ends = integers(0, 0, run), integers(size * 5, 0, size * 3) // run * run

    def program(pages, table, b, starts, ends):
        shape = table.numel, *pages.shape[1:]
        found = ir.gather(pages, ir.broadcast(ir.reshape(table, shape[:1]), shape, [0]), 0)
        a = ir.reshape(found, (table.shape[0], table.shape[1] * size, pages.shape[2]))
        return [matmuls.matmul(a, transposed(b), groups=groups(GroupedBy.M, starts, ends, run=run), fast=True)]

    expected = by_spans(pages.float()[table].flatten(1, 2), b, starts, ends, torch.zeros(3, 5 * size, 24))
    check(backend, program, [pages, table, b, starts, ends], [expected], alone=run == 64)


def picked(count, rows):
    """Positions in a matrix of this many rows, with repeats and a few of -1, and a function that takes those rows."""
    positions = torch.randint(-1, rows, (count,), dtype=torch.int32)
    return positions, lambda x: x[positions].masked_fill(positions[:, None] < 0, 0)


@on_gpu_backends
@pytest.mark.parametrize(
    "config", [GemmConfig(64, cluster_m=2), long(GemmConfig(32, mma_tiles=2, warpgroups=1, pingpong=True))], ids=str
)
def test_rows_are_gathered_while_they_are_loaded(backend, monkeypatch, config):
    force(monkeypatch, config)
    starts, ends, (positions, take) = integers(0, 270, 270), integers(270, 270, 390), picked(400, 30)
    a, b = matrix(30, 136), matrix(72, 136, batch=(3,))

    def program(a, b, positions, starts, ends):
        rows = matmuls.gathered_rows(a, positions)
        return [matmuls.matmul(rows, transposed(b), groups=groups(GroupedBy.M, starts, ends, run=1))]

    check(backend, program, [a, b, positions, starts, ends], [by_spans(take(a), b, starts, ends, torch.zeros(400, 72))])


@on_gpu_backends
@pytest.mark.parametrize(
    ("sides", "config"),
    [("b", GemmConfig(80, cluster_n=2)), long("ab", GemmConfig(64, warpgroups=1, swap_ab=True))],
    ids=["b", "both"],
)
def test_spans_of_k_are_gathered_while_they_are_loaded(backend, monkeypatch, sides, config):
    force(monkeypatch, config)
    ends, (positions, take) = integers(3, 3, 140, 204, 210), picked(220, 30)
    a, b = matrix(30, 136), matrix(30, 88)

    def program(a, b, positions, ends):
        a, b = matmuls.gathered_rows(a, positions) if "a" in sides else a, matmuls.gathered_rows(b, positions)
        return [matmuls.matmul(transposed(a), b, groups=groups(GroupedBy.K, matmuls.starts_of(ends), ends, run=1))]

    check(
        backend, program, [a if "a" in sides else take(a), b, positions, ends], [by_depth(take(a).T, take(b).T, ends)]
    )


@pytest.mark.long
@on_gpu_backends
def test_rows_that_are_no_whole_vectors_are_gathered_first(backend):
    ends, (positions, take), a, b = integers(70, 90), picked(90, 30), matrix(30, 36), matrix(16, 36, batch=(2,))

    def program(a, b, positions, ends):
        rows = matmuls.gathered_rows(a, positions)
        return [matmuls.matmul(rows, transposed(b), groups=groups(GroupedBy.M, matmuls.starts_of(ends), ends, run=1))]

    expected = by_spans(take(a), b, integers(0, 70), ends, torch.zeros(90, 16))
    check(backend, program, [a, b, positions, ends], [expected], alone=False)
