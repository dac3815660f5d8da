"""A graph's launcher serves a whole class of sizes, and leaves to the regions whatever tracing did not foresee."""

import math

import pytest
import torch
import torch.nn.functional as F
from frontend.dynamo.against_eager import agree, compiled, trained, usual_kernels
from torch.utils._python_dispatch import TorchDispatchMode

import fusion
from fusion.frontend.dynamo.running.launching import GraphRunner
from fusion.ir import DataType, Graph, Output
from fusion.ir.primitives import placeholder
from fusion.ir.scalar import ONE, as_index, symbol
from fusion.runtime import Executor

on_fast_backends = pytest.mark.parametrize("backend", ["cpu", "cuda"], indirect=True)
on_gpu_backends = pytest.mark.parametrize("backend", ["emulator", "cuda"], indirect=True)

RESULTS = {
    "as traced": lambda x: x,
    "transposed": lambda x: x.t().contiguous().t(),
    "misaligned": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
    "negated": lambda x: torch._neg_view(-x),
    "nested": lambda x: torch.nested.nested_tensor(list(x)),
    "shorter": lambda x: x[1:],
    "narrower": torch.Tensor.half,
}
behaviour = ["as traced"]


@torch.library.custom_op("test_launcher::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return RESULTS[behaviour[0]](x * 2)


twice.register_fake(torch.empty_like)


@pytest.fixture
def handovers(monkeypatch):
    """The step at which each call has left its launcher."""
    steps, finish = [], GraphRunner._finish
    monkeypatch.setattr(GraphRunner, "_finish", lambda *given: steps.append(given[1]) or finish(*given))
    yield steps
    behaviour[0] = "as traced"


def of_length(x, dim=0):
    torch._dynamo.mark_dynamic(x, dim)
    return x


def planned_for(lengths, call):
    """The lengths at which something had to be planned."""
    found = []
    for length in lengths:
        before = fusion.stats().planned
        call(length)
        found += [length] * (fusion.stats().planned > before)
    return found


@on_fast_backends
def test_a_new_size_is_planned_only_if_it_is_in_a_new_class(backend, handovers):
    def function(x, weight):
        return (x.t() @ weight).t().softmax(0) * len(x), (x.sum(0) / x.shape[1]).tanh()

    def call(length):
        x = of_length(torch.randn(8, length, device=backend.device), 1)
        torch.testing.assert_close(ours(x, weight), function(x, weight))

    ours, weight = compiled(backend, function), torch.randn(8, 4, device=backend.device)
    assert planned_for([20, 17, 32, 33, 21, 64, 50, 18], call) == [20, 33]
    assert not handovers


@on_fast_backends
def test_a_view_whose_alignment_depends_on_a_size(backend):
    def function(x):
        return torch.sort(x).values[1] * 2

    ours = compiled(backend, function)
    for length in (20, 24, 21, 22, 25, 23, 28):
        x = of_length(torch.randn(2, length, device=backend.device), 1)
        torch.testing.assert_close(ours(x), function(x))


SIZED = {
    "slices": lambda x: (x[:, 1:] * x[:, :-1], x[:, ::3].sum(1), x[:, -5:].exp(), x[:, x.shape[1] // 2 :] + 1),
    "blocks": lambda x: F.pad(x, (0, -x.shape[1] % 4)).view(3, -1, 4).amax(-1),
    "joins": lambda x: torch.cat([x, x.flip(1), x[:, :1]], 1).cumsum(1),
    "search": lambda x: torch.searchsorted(x[0].sort().values, x[1:] / 2),
    "square": lambda x: (x.t() @ x).tril()[1:].softmax(-1) @ x.t(),
    "windows": lambda x: F.avg_pool1d(F.pad(x, (1, 1))[None], 3, 2) / x.shape[1] ** 0.5,
    "writes": lambda x: x[1].mul_(x[2].roll(1)).sum(),
}


@pytest.mark.long
@on_fast_backends
@pytest.mark.parametrize("name", SIZED)
def test_every_size_gets_the_right_plan_whichever_came_first(backend, name):
    ours = compiled(backend, SIZED[name])
    with usual_kernels():
        for length in torch.randperm(36).add(6).tolist():
            x = torch.randn(3, length, device=backend.device)
            torch.testing.assert_close((ours(y := of_length(x.clone(), 1)), y), (SIZED[name](x), x))


@pytest.mark.long
@on_gpu_backends
def test_attention_follows_the_size_within_its_class(backend):
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    def call(length):
        given = [of_length(trained(1, 1, length, 64, dtype=torch.half).to(backend.device), 2) for _ in range(3)]
        results = (function(*given) for function in (ours, attend))
        found = [(y, torch.autograd.grad(y, given, given[0].detach())) for y in results]
        torch.testing.assert_close(*found, atol=0.02, rtol=0.02)

    ours = compiled(backend, attend, matmul="fusion")
    assert planned_for([140, 192, 129, 193], call) == [140, 193]


@on_gpu_backends
def test_tensor_maps_and_job_tables_follow_the_size(backend):
    def function(x, weight, a, b):
        return (x @ weight).relu(), a + 1, b + 1

    def call(length):
        x, a, b = (of_length(torch.randn(n, 64).to(weight)) for n in (length, length + 1, 2 * length))
        torch.testing.assert_close(ours(x, weight, a, b), function(x, weight, a, b), atol=0.1, rtol=0.02)

    ours = compiled(backend, function, matmul="fusion")
    weight = torch.randn(64, 64, device=backend.device, dtype=torch.bfloat16)
    assert planned_for([200, 250, 190, 200], call) == [200]


def around_a_custom_op(x, weight):
    rows = x.t()[1:]
    y = twice((rows @ weight).sin())
    return (y.t()[2:] @ rows).cos(), y[1:] + rows[1:, :4], rows


@on_fast_backends
@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.long)])
def test_a_library_may_return_any_layout_on_any_call(backend, handovers, dynamic):
    ours = compiled(backend, around_a_custom_op, dynamic=dynamic)
    for behaviour[0] in ("as traced", "transposed", "as traced", "misaligned", "negated", "as traced"):
        arguments = backend.move_all([torch.randn(8, 6), torch.randn(8, 4)])
        torch.testing.assert_close(ours(*arguments), around_a_custom_op(*arguments))
    assert len(handovers) == 3 and all(handovers)


@on_fast_backends
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize(
    ("result", "message"),
    [("shorter", "size 3 in dim 0"), ("narrower", "dtype torch.float16"), ("nested", "is nested")],
)
def test_no_kernel_reads_a_result_that_is_not_what_was_promised(backend, handovers, result, message):
    ours, x = compiled(backend, lambda x: twice(x) + 1), torch.randn(4, 8, device=backend.device)
    ours(x)
    behaviour[0] = result
    with pytest.raises(RuntimeError, match=message):
        ours(x)


@on_fast_backends
def test_arguments_and_saved_tensors_may_change_their_layouts(backend, handovers):
    def function(x, weight):
        return (x.sin() @ weight.t()).square()

    ours, weight = compiled(backend, function), trained(4, 8)
    agree(backend, ours, function, trained(6, 8), weight)
    assert not handovers
    agree(backend, ours, function, RESULTS["misaligned"](torch.randn(6, 8)).requires_grad_(), weight)
    assert handovers == [0, 0]
    with torch.autograd.graph.saved_tensors_hooks(RESULTS["transposed"], lambda x: x):
        agree(backend, ours, function, trained(6, 8), weight)
    assert handovers == [0, 0, 0]


@on_fast_backends
def test_a_gradient_may_be_zeros_that_have_no_memory(backend):
    """Autograd gives such zeros for `sgn`, and slices them for `cat`."""
    ours, x = compiled(backend, torch.sin), torch.randn(4, 8, device=backend.device, requires_grad=True)
    for after in (torch.exp, torch.sgn, lambda y: torch.cat([x, y]).sgn(), torch.exp):
        torch.testing.assert_close(*(torch.autograd.grad(after(f(x)).sum(), x) for f in (ours, torch.sin)))


@on_fast_backends
def test_a_size_may_be_computed_in_floating_point(backend):
    def function(x):
        return x[: int(len(x) * 0.7)].sin(), x.new_ones(math.ceil(torch.sym_sqrt(len(x)))) * x[0]

    ours = compiled(backend, function)
    for length in (20, 23, 27):
        x = of_length(torch.randn(length, device=backend.device))
        torch.testing.assert_close(ours(x), function(x))


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        self.names.append(op._opname)
        return op(*arguments, **options or {})


@on_fast_backends
def test_views_between_kernels_and_matmuls_are_no_calls_of_aten(backend):
    def function(x, weight):
        return torch.nn.functional.linear(x.sin(), weight[1:]).transpose(0, 1).cos()

    ours = compiled(backend, function, matmul="aten")
    x, weight = torch.randn(2, 3, 8, device=backend.device), torch.randn(5, 8, device=backend.device)
    torch.testing.assert_close(ours(x, weight), function(x, weight))
    with Calls() as calls:
        ours(x, weight)
    assert [name for name in calls.names if name != "empty_strided"] == ["mm"]


kept = []


@torch.library.custom_op("test_launcher::keep", mutates_args=())
def keep(x: torch.Tensor) -> torch.Tensor:
    kept.append(x)
    return x.sum()


keep.register_fake(lambda x: x.new_empty(()))


@on_fast_backends
def test_a_dead_buffer_is_used_again_and_a_live_one_keeps_its_values(backend, monkeypatch):
    def function(x, weight):
        early = (x.sin() @ weight).sin()
        total, x = keep(shown := (early @ weight).sin()), shown @ weight
        viewed = x.t()[1:]
        for _ in range(4):
            x = x.sin() @ weight
        return early.t(), total, viewed @ x

    def counting(*layout):
        made.append(layout)
        return torch.empty_strided(*layout[:2], dtype=layout[2], device=backend.device)

    made, arguments = [], backend.move_all([torch.randn(8, 8), torch.randn(8, 8) / 4])
    monkeypatch.setattr("fusion.runtime.launcher.allocator", lambda device: counting)
    with usual_kernels():
        torch.testing.assert_close(compiled(backend, function, matmul="aten")(*arguments), function(*arguments))
    torch.testing.assert_close(*kept[-2:])
    assert len(made) == 2  # The kernels' five other results lie where a dead tensor did.


def test_a_plan_with_32_bit_indices_serves_no_size_that_could_overflow_them():
    def fixed_sizes(rows):
        return executor.plan([torch.ones(1).expand(rows, 1), torch.ones(3 << 14)]).size_range.fixed

    column = placeholder((symbol("rows", low=0), ONE), DataType.Float)
    row = placeholder((as_index(3 << 14),), DataType.Float)
    executor = Executor(Graph((column, row), (Output(column * row),)), "emulator", few_kernels=True)
    assert [bool(fixed_sizes(rows)) for rows in (20_000, 40_000, 50_000)] == [False, True, False]
