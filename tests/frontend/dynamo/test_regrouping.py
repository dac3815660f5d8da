"""Sums of products, skinny siblings and constant factors: what they become, and that the results are right."""

import sys

import pytest
import torch
import torch.nn.functional as F
from frontend.dynamo.against_eager import agree, compiled, copies, gradients, on_kernel_backends, strides
from torch.fx.experimental.proxy_tensor import make_fx

import fusion
from fusion.frontend.dynamo.matmuls import regroup_matmuls
from fusion.frontend.dynamo.nodes import is_plain_matmul, op_name
from fusion.frontend.dynamo.options import Options
from fusion.frontend.dynamo.passes.cleanup import clean_up
from fusion.frontend.dynamo.tracing.decompositions import decompositions

M, K, N, RANK = 72, 80, 96, 8


def operands(*shapes, dtype=torch.bfloat16, trained=False):
    return [(torch.randn(shape) / shape[-1] ** 0.25).to(dtype).requires_grad_(trained) for shape in shapes]


def lora(x, w, a, b, bias=None):
    return F.linear(x, w, bias) + F.linear(F.linear(x, a), b) * 0.75


def adapted_gate(x, w, a, b, v, c, d):
    return F.silu(lora(x, w, a, b)) * lora(x, v, c, d)


def rotated(x, w, a, b, bias, sin):
    first, second = lora(x, w, a, b, bias).unflatten(-1, (-1, 32)).chunk(2, -1)
    return torch.cat([first - second * sin, second + first * sin], -1)


ADAPTER = [(N, K), (RANK, K), (N, RANK)]


def assert_as_accurate_as_eager(ours, function, given):
    def results(function, arguments):
        output = function(*arguments)
        return output, *gradients([output], [x for x in arguments if x.requires_grad])

    exact = results(function, [x.detach().double().requires_grad_(x.requires_grad) for x in given])
    for actual, eager, wanted in zip(results(ours, given), results(function, given), exact, strict=True):
        assert (actual.dtype, strides(actual)) == (eager.dtype, strides(eager))
        assert (actual - wanted).norm() <= 1.25 * (eager - wanted).norm()


@on_kernel_backends
def test_an_adapter_and_its_rotation_are_one_gemm(backend):
    given = copies(operands((2, M, K), *ADAPTER, (N,), (M, 1, 16)), backend.device)
    assert_as_accurate_as_eager(compiled(backend, rotated, matmul="fusion"), rotated, given)
    kernels = fusion.explain(rotated, *given, backend=backend.name, matmul="fusion").kernels
    assert [each.scheduler for each in kernels][-2:] == ["gemv", "matmul"]
    assert kernels[-1].flops == 2 * 2 * M * N * (K + RANK)


@on_kernel_backends
@pytest.mark.parametrize("matmul", [pytest.param("fusion", marks=pytest.mark.long), "auto"])
def test_adapters_train_as_accurately_as_in_eager(backend, matmul, monkeypatch):
    monkeypatch.setattr("fusion.frontend.dynamo.matmuls.LEAST_ELEMENTS", 1)
    given = copies(operands((2, M, K), *ADAPTER, *ADAPTER, trained=True), backend.device)
    for frozen in (given[1], given[4]):
        frozen.requires_grad_(False)
    assert_as_accurate_as_eager(compiled(backend, adapted_gate, matmul=matmul), adapted_gate, given)


@pytest.mark.long
@on_kernel_backends
@pytest.mark.parametrize("transposed", ["", "a", "b", "ab"])
def test_terms_of_any_length_and_layout_add_up_under_dynamic_shapes(backend, transposed):
    def total(*matrices):
        return sum((a @ b for a, b in zip(matrices[2::2], matrices[3::2], strict=True)), matrices[0] @ matrices[1])

    ours = compiled(backend, total, matmul="fusion")
    for rows in (200, 136):
        given = operands(*(shape for k in (72, 200, 24) for shape in ((rows, k), (k, 136))))
        given = [x.t().contiguous().t() if "ab"[n % 2] in transposed else x for n, x in enumerate(given)]
        assert_as_accurate_as_eager(ours, total, copies(given, backend.device))


@on_kernel_backends
def test_the_library_adds_up_terms_that_tma_cannot_address(backend):
    def total(x, w, y, v):
        return x @ w + y @ v

    x, w, v, memory = operands((M, K), (K, N), (K, N), (M * K + 1,))
    given = x, w, memory[1:].view(M, K), v
    agree(backend, compiled(backend, total, matmul="fusion"), total, *given)
    (call,) = fusion.explain(total, *given, backend=backend.name, matmul="fusion").fallbacks
    assert call.op == "matmul_sum" and "TMA cannot address" in call.reason


def matmuls(function, *shapes, dtype=torch.bfloat16, matmul="fusion"):
    """The matmuls of the regrouped graph, each with its number of operands. Its results are checked on the way."""
    given = operands(*shapes, dtype=dtype)
    module = make_fx(lambda *arguments: function(*arguments), decompositions(), tracing_mode="fake")(*given)
    clean_up(module.graph)
    regroup_matmuls(module.graph, Options("cuda", matmul=matmul))
    module.graph.lint()
    module.recompile()
    ours, eager = copies(given, "cpu"), copies(given, "cpu")
    torch.testing.assert_close((module(*ours), ours), (function(*eager), eager), rtol=0.03, atol=0.1, check_stride=True)
    return [(op_name(x).split(".")[-2:][0], len(x.args)) for x in module.graph.nodes if is_plain_matmul(x)]


def shared_term(x, w, v):
    y = x @ w
    return y, y + x @ v


def written_between(x, w, v):
    y = x @ w
    x.mul_(2)
    return y + x @ v


MM = "mm", 2


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x, w, v: x @ w + x @ v, [("matmul_sum", 4)]),
        (lambda x, w, v: (x + x @ w) + F.linear(x, v.t(), w[0]), [("matmul_sum", 5)]),
        (lambda x, w, v: (x @ w).float() + (x @ v).float(), [("matmul_sum", 4)]),
        (lambda x, w, v: x @ w + x @ v.t(), [MM, MM]),
        (lambda x, w, v: x @ w - x @ v, [MM, MM]),
        (lambda x, w, v: x @ w + 2 * (x @ v), [MM, MM]),
        (lambda x, w, v: (x @ w + x @ v) > 100, [MM, MM]),
        (lambda x, w, v: x @ w + x.sort().values @ v, [MM, MM]),
        (lambda x, w, v: (x @ w, x * 3 @ v), [MM, ("addmm", 3)]),
        (lambda x, w, v: (x @ w, (y := x * 3) @ v, y), [MM, MM]),
        (lambda x, w, v: (x @ w, (x * 3).view(torch.half) @ v.half() > 0), [MM, MM]),
        (shared_term, [MM, MM]),
        (written_between, [MM, MM]),
    ],
)
def test_which_matmuls_are_regrouped(function, expected):
    assert matmuls(function, *[(K, K)] * 3) == expected


def test_each_step_of_a_running_total_is_joined_where_it_stands():
    """The gradient of an encoder's result is such a total, to which each layer of a decoder adds two products."""

    def running_total(x, w, v):
        total = x
        for _ in range(3):
            x = x.flip(0).sort().values / 8
            total = total + x @ w + x @ v
        return total

    assert matmuls(running_total, *[(K, K)] * 3) == [("matmul_sum", 4)] * 3


@pytest.mark.long
def test_a_sum_may_be_longer_than_the_stack_is_deep():
    def long_sum(x, w, v):
        return sum([x * 0] * (sys.getrecursionlimit() + 1), x) + x @ w + x @ v

    assert matmuls(long_sum, *[(K, K)] * 3) == [("matmul_sum", 4)]


def test_a_factor_moves_to_an_operand_only_in_bf16():
    assert matmuls(lora, (M, K), *ADAPTER) == [MM, ("matmul_sum", 4)]
    assert matmuls(lora, (M, K), *ADAPTER, dtype=torch.float16) == [MM] * 3


def test_small_matmuls_are_left_alone():
    assert matmuls(lora, (M, K), *ADAPTER, matmul="auto") == [MM] * 3


def test_skinny_siblings_read_their_operand_once():
    assert matmuls(adapted_gate, (M, K), *ADAPTER, *ADAPTER) == [MM, ("matmul_sum", 4), ("matmul_sum", 4)]
    assert matmuls(lambda x, g, h: (g.t() @ x, (x @ h).t() @ x), (M, K), (M, RANK), (K, RANK)) == [MM, MM]
    assert matmuls(lambda x, a: x @ (x.t() @ (x @ a)), (M, K), (K, RANK)) == [MM] * 3


def test_the_casts_of_small_weights_share_a_launch():
    def layers(x, *weights):
        for w in weights:
            x = x @ w.bfloat16()
        return x

    given = *operands((M, K)), *operands(*[(K, K)] * 4, dtype=torch.float32)
    assert len(fusion.explain(layers, *given, backend="cuda").kernels) == 1
