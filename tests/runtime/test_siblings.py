"""Sibling GEMMs in one launch: their results against FP64, and when they share it."""

import pytest
import torch
import torch.nn.functional as F
from frontend.dynamo.against_eager import agree, compiled, copies, gradients, strides
from lowering.programs.matmuls import BF16, define, matrix, narrow
from support import SIBLINGS, close, long

import fusion
from fusion import ops
from fusion.runtime import Executor

pytestmark = [SIBLINGS, pytest.mark.parametrize("backend", ["emulator", "cuda"], indirect=True)]


def jobs(report):
    """For each launch of GEMMs, how many it runs."""
    return [kernel.jobs for kernel in report.kernels if kernel.scheduler == "matmul"]


def three_epilogues(x, first, second, third, bias, residual, factor):
    added = narrow(ops.add(ops.linear(x, second), residual))
    return [narrow(ops.relu(ops.linear(x, first, bias))), added, ops.mul(ops.matmul(x, third), factor)]


def three_epilogues_reference(x, first, second, third, bias, residual, factor):
    added = (x @ second.T).to(BF16).double() + residual
    return [(x @ first.T + bias).relu(), added, (x @ third).to(BF16).double() * factor]


def run_three_epilogues(backend, m, widths, k, **options):
    """The options are an executor's, which can limit the SMs so that each block computes several tiles."""
    first, second, third = widths
    tensors = [matrix(m, k), matrix(first, k), matrix(second, k), matrix(k, third), matrix(1, first)[0]]
    tensors += [matrix(m, second)]
    with fusion.FusionDefinition(backend=backend.name) as fd:
        for output in three_epilogues(*(fd.from_pytorch(x, static_sizes=True) for x in tensors), fd.define_scalar()):
            fd.add_output(output)
    executor = Executor(fd.fusion._recording.graph(), backend.name, **options)
    inputs = backend.move_all([*tensors, 0.5])
    results = executor.run(inputs, backend.device)
    for actual, wanted in zip(results, three_epilogues_reference(*(x.double() for x in tensors), 0.5), strict=True):
        close(actual, wanted, scale=8)
    return executor.explain(inputs)


@pytest.mark.parametrize(
    ("m", "widths", "k", "sm_count"),
    [
        (203, (264, 72, 40), 72, 7),
        long(17, (128, 64, 64), 256, None),
        long(77, (24, 520, 136), 200, None),
        long(650, (512, 128, 128), 320, 12),
        long(333, (256, 256, 256), 1024, 30),
    ],
)
def test_each_sibling_has_its_own_width_layout_and_epilogue(backend, m, widths, k, sm_count):
    report = run_three_epilogues(backend, m, widths, k, sm_count=sm_count)
    (kernel,) = report.kernels
    assert (kernel.jobs, kernel.flops, report.fallbacks) == (3, 2 * m * sum(widths) * k, ())
    assert kernel.grid[0] <= (sm_count or 132)


@pytest.mark.long
def test_few_rows_split_k_together_unless_the_bits_must_not_depend_on_the_batch(backend):
    sizes = 19, (128, 64, 64), 8192
    (kernel,) = run_three_epilogues(backend, *sizes).kernels
    assert kernel.schedule.count("split-K") == 3
    (kernel,) = run_three_epilogues(backend, *sizes, matmul="fusion", batch_invariant=True).kernels
    assert kernel.jobs == 3 and "split-K" not in kernel.schedule


@pytest.mark.long
def test_a_limit_on_sms_that_leaves_no_room_for_all_is_kept(backend):
    report = run_three_epilogues(backend, 70, (64, 64, 64), 64, sm_count=1, matmul="fusion")
    assert [kernel.grid for kernel in report.kernels] == [(1, 1, 1)] * 3


@pytest.mark.long
def test_a_matmul_that_needs_a_siblings_result_follows_the_launch(backend):
    def program(x, w, v, u):
        first = narrow(ops.relu(ops.linear(x, w)))
        centred = narrow(ops.sub(first, ops.max(first, [1], keepdim=True)))
        return [narrow(ops.add(ops.linear(x, v), centred)), narrow(ops.abs(ops.linear(x, u)))]

    inputs = [matrix(45, 64), *(matrix(200, 64) for _ in range(3))]
    fd, moved = define(program, inputs, backend.name), backend.move_all(inputs)
    first, second, third = ((inputs[0].double() @ w.double().T).to(BF16).double() for w in inputs[1:])
    centred = (first.relu() - first.relu().amax(1, keepdim=True)).to(BF16).double()
    for actual, wanted in zip(fd.execute(moved), [second + centred, third.abs()], strict=True):
        close(actual, wanted, scale=8)
    assert sorted(jobs(fd.explain(moved))) == [1, 2]


@pytest.mark.long
def test_sums_down_the_columns_are_finished_after_the_launch(backend):
    def program(x, w, v):
        results = [ops.abs(ops.cast(ops.linear(x, each), fusion.DataType.Float)) for each in (w, v)]
        return [*map(narrow, results), *(ops.sum(each, [0]) for each in results)]

    inputs = [matrix(150, 64), matrix(72, 64), matrix(136, 64)]
    fd, moved = define(program, inputs, backend.name), backend.move_all(inputs)
    results = [(inputs[0].double() @ w.double().T).to(BF16).double().abs() for w in inputs[1:]]
    for actual, wanted in zip(fd.execute(moved), [*results, *(x.sum(0) for x in results)], strict=True):
        close(actual, wanted, scale=8)
    assert [kernel.jobs for kernel in fd.explain(moved).kernels] == [2, 1, 1]


def rotated(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat((-second, first), -1) * sin


def projections(x, cos, sin, *weights, norms=False):
    """Grouped-query attention's Q, K and V. The weights are followed by the biases, if there are any."""
    pairs = zip(weights[:3], weights[3:] or [None] * 3, strict=True)
    q, k, v = (F.linear(x, *pair).unflatten(-1, (-1, cos.size(-1))).transpose(1, 2) for pair in pairs)
    q, k = (F.rms_norm(each, each.shape[-1:], eps=1e-6) if norms else each for each in (q, k))
    return rotated(q, cos, sin), rotated(k, cos, sin), v


def as_accurate_as_eager(ours, eager, exact):
    for result, own, wanted in zip(ours, eager, exact, strict=True):
        assert (result.dtype, strides(result)) == (own.dtype, strides(own))
        assert (result - wanted).norm() <= 1.5 * (own - wanted).norm()


def random(*shapes):
    return [(torch.randn(shape) / shape[-1] ** 0.25).to(BF16) for shape in shapes]


@pytest.mark.long
@pytest.mark.parametrize("norms", [False, True])
def test_q_k_and_v_share_a_launch_and_so_do_their_weights_gradients(backend, norms):
    def layer(*arguments):
        return projections(*arguments, norms=norms)

    def results(function, arguments):
        outputs = function(*arguments)
        return *outputs, *gradients(outputs, arguments)

    given = random((2, 37, 96), (37, 32), (37, 32), (128, 96), (64, 96), (64, 96), (128,), (64,), (64,))
    given = copies([x.requires_grad_(number not in (1, 2)) for number, x in enumerate(given)], backend.device)
    exact = results(layer, [x.detach().double().requires_grad_(x.requires_grad) for x in given])
    as_accurate_as_eager(results(compiled(backend, layer, matmul="fusion"), given), results(layer, given), exact)
    assert jobs(fusion.explain(layer, *given, backend=backend.name, matmul="fusion")).count(3) == 2


@pytest.mark.long
def test_one_launcher_serves_other_batches_and_lengths(backend):
    ours, weights = compiled(backend, projections), random((128, 64), (64, 64), (64, 64))
    for batch, length in ((3, 70), (4, 125), (3, 65), (2, 19), (5, 300)):
        given = copies([*random((batch, length, 64), (length, 32), (length, 32)), *weights], backend.device)
        for x, dim in ((given[0], 0), (given[0], 1), (given[1], 0), (given[2], 0)):
            torch._dynamo.mark_dynamic(x, dim)
        planned = fusion.stats().planned
        as_accurate_as_eager(ours(*given), projections(*given), projections(*(x.double() for x in given)))
        assert length not in (125, 65) or fusion.stats().planned == planned


@pytest.mark.long
def test_a_write_between_siblings_is_seen_by_the_later_one(backend):
    def function(x, w, v):
        first = F.linear(x, w).relu()
        x.mul_(2)
        return first, F.linear(x, v).relu()

    agree(backend, compiled(backend, function), function, *random((24, 32), (48, 32), (40, 32)))


@pytest.mark.long
@pytest.mark.parametrize("by_block", [False, True])
def test_fp8_siblings_keep_their_own_scales(backend, by_block):
    def function(x, scale, *others):
        return [torch._scaled_mm(x, w, scale, own, out_dtype=BF16) for w, own in zip(others[::2], others[1::2])]

    def operand(rows, shared_by):
        """The matrix, its scales, and their product."""
        x = (torch.randint(-4, 5, (rows, 512)) / 4).to(torch.float8_e4m3fn)
        scale = 2.0 ** torch.randint(-2, 2, (4, rows // shared_by) if by_block else (1, rows)).T
        wide = scale.repeat_interleave(rows // len(scale), 0).repeat_interleave(512 // scale.size(1), 1)
        return x, scale, x.double() * wide

    (x, scale, exact), weights = operand(72, 1), [operand(n, 128) for n in (256, 128, 128)]
    others = [each for w, own, _ in weights for each in (w.T, own.contiguous().T)]
    given = backend.move_all([x, scale.T.contiguous().T, *others])
    for actual, (_, _, weight) in zip(compiled(backend, function)(*given), weights, strict=True):
        close(actual, exact @ weight.T, scale=64)
    assert jobs(fusion.explain(function, *given, backend=backend.name)) == [3]


@pytest.mark.long
def test_sums_of_products_are_siblings(backend):
    def function(x, low_rank, w, v, b, c):
        return (F.linear(x, w) + F.linear(low_rank, b)).relu(), (F.linear(x, v) + F.linear(low_rank, c)).tanh()

    given = copies(random((50, 128), (50, 16), (192, 128), (72, 128), (192, 16), (72, 16)), backend.device)
    ours = compiled(backend, function, matmul="fusion")
    as_accurate_as_eager(ours(*given), function(*given), function(*(x.double() for x in given)))
    assert jobs(fusion.explain(function, *given, backend=backend.name, matmul="fusion")) == [2]


@pytest.mark.long
def test_dropout_draws_the_same_numbers_in_a_shared_launch(backend):
    def function(x, w, v):
        return F.dropout(F.linear(x, w).exp(), 0.5), F.dropout(F.linear(x, v).exp(), 0.25)

    def masks(matmul):
        torch.manual_seed(0)
        return torch.cat(compiled(backend, function, matmul=matmul)(*given), 1) == 0

    given = copies(random((50, 64), (96, 64), (40, 64)), backend.device)
    assert masks("fusion").equal(dropped := masks("aten")) and 0.3 < dropped.float().mean() < 0.6
    assert jobs(fusion.explain(function, *given, backend=backend.name, matmul="fusion")) == [2]
