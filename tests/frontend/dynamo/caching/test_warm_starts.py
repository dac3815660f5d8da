"""A restart is `torch.compiler.reset` here, after which only the disk knows a graph."""

import contextlib
import copy
import functools
import stat
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from compiled_attention import heads, on_gpu_kernels
from support import close, long
from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import fusion
from fusion.frontend.dynamo.internals import in_a_new_thread
from fusion.runtime import fingerprints

on_own_kernels = pytest.mark.parametrize("backend", ["cpu", "cuda"], indirect=True)


class Start:
    """A function that is compiled as in a new process. It counts what has been traced and planned since."""

    def __init__(self, function, backend="aten", *, dynamic=False, **options):
        torch.compiler.reset()
        options = {"backend": backend, "strict": True, **options}
        self.eager, self._before = function, fusion.stats()
        self.compiled = torch.compile(function, backend="fusion", options=options, fullgraph=True, dynamic=dynamic)

    @property
    def traced(self):
        return fusion.stats().traced - self._before.traced

    @property
    def planned(self):
        return fusion.stats().planned - self._before.planned

    def check(self, *arguments):
        """Compares the result and the gradients with eager's."""
        found = []
        for function in (self.compiled, self.eager):
            result = function(*arguments)
            leaves = [x for x in arguments if torch.is_tensor(x) and x.requires_grad and result.requires_grad]
            found.append([result, *(torch.autograd.grad(result.square().sum(), leaves) if leaves else ())])
        for actual, expected in zip(*found, strict=True):
            assert actual.dtype == expected.dtype
            close(actual, expected)
        return self


def layer(x, weight):
    return (x @ weight).tanh() * torch.tensor([2.0], device=x.device)


def operands(device="cpu", rows=4):
    return torch.randn(rows, 8, device=device, requires_grad=True), torch.randn(8, 8, device=device, requires_grad=True)


@on_own_kernels
@pytest.mark.parametrize("dynamic", [False, long(True)])
def test_a_restart_traces_and_plans_nothing(backend, dynamic):
    for is_cold in (True, False):
        start = Start(layer, backend.name, dynamic=dynamic).check(*operands(backend.device))
        with torch.no_grad():
            start.check(*operands(backend.device, rows=5))
        assert (start.traced, bool(start.planned)) == (2 * is_cold, is_cold)


@on_own_kernels
def test_a_loaded_graph_plans_sizes_that_it_has_not_met(backend):
    def wave(x):
        return x.sin() + 1

    x = torch.randn(40, device=backend.device)
    Start(wave, backend.name, dynamic=True).check(x[:20].clone())
    start = Start(wave, backend.name, dynamic=True).check(x[:30].clone())
    assert (start.traced, start.planned) == (0, 1)
    start = Start(wave, backend.name, dynamic=True).check(x[:30].clone()).check(x[:20].clone())
    assert (start.traced, start.planned) == (0, 0)


def test_a_graph_with_a_result_in_huge_pages_is_stored():
    a, b = torch.randn(1024, 2), torch.randn(2, 1024)
    assert [Start(lambda a, b: a @ b).check(a, b).traced for _ in range(2)] == [1, 0]


def test_a_loaded_graph_brings_the_guards_that_tracing_added():
    def shift(x):
        return x + 1

    def run(start, size):
        x = torch.randn(size)
        close(start.compiled(x), x + 1 if size > 5 else x - 7)

    def branch_on_size(module):
        """Makes tracing, and not Dynamo, meet a test of the size, as a decomposition may."""
        (call,) = (node for node in module.graph.nodes if node.op == "call_function")
        call.target = lambda x, _: x + 1 if x.size(0) > 5 else x - 7
        module.recompile()

    with mock.patch("fusion.frontend.dynamo.capture.replace_functions", branch_on_size):
        run(Start(shift, dynamic=True), 8)
        run(start := Start(shift, dynamic=True), 9)
        assert start.traced == 0
        run(start, 3)
        assert start.traced == 1
        run(start := Start(shift, dynamic=True), 4)
        for size in (7, 2):
            run(start := Start(shift, dynamic=True), size)
            assert start.traced == 0


def test_what_dynamo_knows_of_sizes_is_in_the_key():
    above_four, above_five = (lambda x: x * 2 if len(x) > 4 else x), (lambda x: x * 2 if len(x) > 5 else x)
    cases = (above_four, 9), (above_four, 7), (above_five, 9)
    assert [Start(function, dynamic=True).check(torch.randn(size)).traced for function, size in cases] == [1, 0, 1]


def test_what_dynamo_knows_of_a_float_is_tied_to_its_argument():
    def first_is_tested(x, a, b):
        return (x * a + b) * (2 if a > 0 else 3)

    def second_is_tested(x, b, a):
        return (x * b + a) * (2 if a > 0 else 3)

    functions = first_is_tested, first_is_tested, second_is_tested
    assert [Start(each, dynamic=True).check(torch.randn(4), 2.0, 3.0).traced for each in functions] == [1, 0, 1]


def test_a_number_that_varies_is_still_checked_against_what_eager_refuses():
    def fill(x, value):
        return x.masked_fill(x > 0, value)

    x = torch.randn(4).half()
    Start(fill, dynamic=True).check(x, 5)
    start = Start(fill, dynamic=True).check(x, 6)
    assert start.traced == 0
    with pytest.raises(RuntimeError, match="overflow"):
        start.compiled(x, 10**6)


@contextlib.contextmanager
def setting(get, put, value):
    before = get()
    put(value)
    try:
        yield
    finally:
        put(before)


MATMUL = torch.backends.cuda.matmul
SETTINGS = {
    "autocast": lambda: torch.autocast("cpu", torch.bfloat16),
    "the type that autocast would take": lambda: torch.autocast("cpu", torch.float16, enabled=False),
    "compiled autograd": lambda: torch._dynamo.config.patch(compiled_autograd=True),
    "no gradients": torch.no_grad,
    "TF32": lambda: setting(
        lambda: MATMUL.fp32_precision, functools.partial(setattr, MATMUL, "fp32_precision"), "tf32"
    ),
    "determinism": lambda: setting(torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode, 0),
    "default type": lambda: setting(torch.get_default_dtype, torch.set_default_dtype, torch.float64),
    "attention's kernels": lambda: sdpa_kernel(SDPBackend.MATH),
    "memory budget": lambda: torch._functorch.config.patch(activation_memory_budget=0.5),
    "tag": lambda: torch.compiler.config.patch(cache_key_tag="other"),
    "compiler": lambda: mock.patch.dict("os.environ", CXX="c++ -O1"),
    "version": lambda: mock.patch.object(fingerprints, "software", lambda: "fusion 0.0"),
    "device": lambda: mock.patch("fusion.frontend.dynamo.caching.keys.hardware", lambda _: "another CPU"),
}


def test_each_setting_and_option_is_in_the_key():
    def product(x, weight):
        return x @ weight + torch.ones(1)

    x, weight = (each.detach() for each in operands())
    Start(product).check(x, weight)
    for name, changed in SETTINGS.items():
        with changed():
            assert Start(product).check(x, weight).traced == 1, name
    for options in ({"matmul": "aten"}, {"cuda_graphs": True}, {"strict": False}):
        assert Start(product, **options).check(x, weight).traced == 1, options
    assert Start(product).check(x, weight).traced == 0


def test_the_program_and_its_arguments_are_in_the_key():
    def times(factor):
        return lambda x, y: (x * factor + y).atan2(-y.abs())

    x, y = torch.randn(3, 3), torch.zeros(3, 3)
    cases = [(factor, x, y) for factor in (1, 1.0, 2, 0.0, -0.0)]
    cases += [(1, other, y) for other in (x.t(), x.double(), x[:1], x.clone().requires_grad_(), y[:])]
    assert [Start(times(factor)).check(*given).traced for factor, *given in cases] == [1] * len(cases)


def test_an_edit_to_a_backward_function_is_a_miss():
    def scaling_gradients(factor):
        class Scale(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                return x + 1

            @staticmethod
            def backward(ctx, gradient):
                return gradient * factor

        return lambda x: Scale.apply(x)

    x = torch.randn(3, requires_grad=True)
    assert [Start(scaling_gradients(factor)).check(x).traced for factor in (2, 3, 2)] == [1, 1, 0]


def test_a_graph_from_the_cache_logs_its_reports(monkeypatch, capsys):
    Start(layer).check(*operands())
    monkeypatch.setenv("FUSION_EXPLAIN", "1")
    assert [Start(layer).check(*operands()).traced for _ in range(2)] == [1, 0]
    reports = capsys.readouterr().err.split("fusion: the ")[1:]
    assert reports[:2] == reports[2:] and "forward graph:" in reports[0] and "backward graph:" in reports[1]


@pytest.mark.long
@on_own_kernels
def test_bodies_come_from_the_cache(backend):
    region = torch.compiler.nested_compile_region(lambda x, w: (x @ w).tanh())

    def function(x, w):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (region(region(x, w), w),))

    given = operands(backend.device)
    starts = [Start(function, backend.name).check(*given).traced for _ in range(2)]
    assert starts == [1, 0]


def test_code_that_dynamo_does_not_see_bypasses_the_cache(monkeypatch, capsys):
    monkeypatch.setenv("FUSION_EXPLAIN", "1")
    factor = 2

    @torch.compiler.allow_in_graph
    def hidden(x):
        return x * factor

    def policy(*_, **__):
        return factor == 2

    def selective(x):
        return checkpoint(torch.sin, x, use_reentrant=False, context_fn=contexts)

    contexts = functools.partial(create_selective_checkpoint_contexts, policy)
    with torch.library._scoped_library("warm_starts", "DEF") as library:
        library.define("scale(Tensor x) -> Tensor")
        library.impl("scale", lambda x: x * factor, "CompositeImplicitAutograd")
        x = torch.randn(3, requires_grad=True)
        for factor in (2, 3):  # noqa: B007 - the functions read it
            for function in (lambda x: hidden(x), lambda x: torch.ops.warm_starts.scale(x), selective):
                assert Start(function).check(x).traced == 1
    assert "a graph is not cached, as it depends on hidden" in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore:(?s).*Overriding a previously registered kernel")
def test_a_replaced_kernel_of_atens_bypasses_the_cache():
    def function(x):
        return torch.frac(x) + 1

    Start(function).check(torch.randn(3))
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("frac", lambda x: x - x.trunc(), "AutogradCPU")
        assert Start(function).check(torch.randn(3)).traced == 1


def test_a_replaced_function_that_torchs_own_calls_bypasses_the_cache(monkeypatch):
    def function(x):
        return F.local_response_norm(x, 2)

    x = torch.randn(1, 3, 2)
    assert [Start(function).check(x).traced for _ in range(2)] == [1, 0]
    monkeypatch.setattr(F, "avg_pool2d", lambda x, size, stride: F.max_pool2d(x, size, stride))
    assert Start(function).check(x).traced == 1


def test_another_thread_keeps_torchs_own_cache_during_a_compile():
    def save_in_another_thread(_):
        in_a_new_thread(lambda: AOTAutogradCache.save("key", "Inductor's entry", remote=False))

    compiling = mock.patch("fusion.frontend.dynamo.capture.replace_functions", save_in_another_thread)
    with mock.patch.object(AOTAutogradCache, "save") as save, compiling:
        Start(lambda x: x + 1).check(torch.randn(3))
    save.assert_called_once_with("key", "Inductor's entry", remote=False)


@pytest.mark.parametrize("switch", [("enable_autograd_cache", False), ("force_disable_caches", True)])
@pytest.mark.filterwarnings("ignore:dynamo_pgo force disabled")
def test_torchs_switches_turn_the_cache_off(cache, switch):
    config = torch._functorch.config if switch[0] == "enable_autograd_cache" else torch.compiler.config
    with config.patch(*switch):
        Start(lambda x: x + 1).check(torch.randn(3))
    assert not cache.exists()


@on_own_kernels
def test_a_damaged_or_shared_entry_is_a_miss(backend, cache):
    def wave(x):
        return x.sin() + 1

    x = torch.randn(20, device=backend.device)
    Start(wave, backend.name).check(x)
    assert {stat.S_IMODE(path.stat().st_mode) for path in (cache, *cache.iterdir())} == {0o700, 0o600}
    for damage in (lambda path: path.write_bytes(path.read_bytes()[:-1] + b"?"), lambda path: path.chmod(0o666)):
        for path in cache.iterdir():
            damage(path)
        start = Start(wave, backend.name).check(x)
        assert start.traced == 1 and start.planned
    assert Start(wave, backend.name).check(x).traced == 0


def test_a_loaded_graph_writes_in_place_and_still_looks_for_overlap_and_bad_data():
    def update(x, y, at):
        return x.add_(y)[at]

    for traced in (1, 0):
        start, x, y = Start(update), torch.ones(4), torch.arange(4.0)
        assert start.compiled(x, y, torch.tensor([3])).tolist() == [4] and x.tolist() == [1, 2, 3, 4]
        with pytest.raises(IndexError):
            start.compiled(x, y, torch.tensor([4]))
        assert x.tolist() == [1, 3, 5, 7]
        with pytest.warns(RuntimeWarning, match="overlaps another"):
            assert start.compiled(x, x[:], torch.tensor([0])).tolist() == [2]
        assert start.traced == traced


def test_a_loaded_optimiser_step_updates_its_own_parameters():
    for traced in (1, 0):
        ours = torch.nn.Linear(3, 2)
        models = ours, copy.deepcopy(ours)
        optimisers = [torch.optim.SGD(each.parameters(), 0.1, momentum=0.9, foreach=True) for each in models]
        torch.compiler.reset()
        before = fusion.stats().traced
        compiled = torch.compile(optimisers[0].step, backend="fusion", options={"backend": "aten"})
        for model, optimiser, step in zip(models, optimisers, (compiled, optimisers[1].step)):
            model(torch.ones(3)).square().sum().backward()
            optimiser.step()
            step()
        torch.testing.assert_close(*(each.state_dict() for each in models))
        assert fusion.stats().traced - before == traced


def test_a_loaded_graph_draws_the_same_numbers():
    def noisy(x):
        return checkpoint(F.dropout, x, use_reentrant=False)

    x, found = torch.ones(64, requires_grad=True), []
    for traced in (1, 0):
        start = Start(noisy)
        torch.manual_seed(1)
        found.append([start.compiled(x), start.compiled(x)])
        assert start.traced == traced
        assert torch.autograd.grad(found[-1][0].sum(), x)[0].equal(found[-1][0])
    torch.testing.assert_close(*found)
    assert not torch.equal(*found[0])


@on_gpu_kernels
@pytest.mark.long
def test_loaded_attention_keeps_its_score_function(backend):
    def attention(cap):
        def attend(q, k, v):
            scores = (q @ k.transpose(-1, -2) / cap).tanh() * cap
            return scores.softmax(-1) @ v

        return attend

    given = [backend.move(heads().detach()).requires_grad_() for _ in range(3)]
    results = {}
    for cap, traced in ((2.0, 1), (5.0, 1), (2.0, 0)):
        start = Start(attention(cap), backend.name, matmul="fusion")
        result = start.compiled(*given)
        found = result, torch.autograd.grad(result.sum(), given[2])
        assert (start.traced, bool(start.planned)) == (traced, bool(traced))
        torch.testing.assert_close(found, results.setdefault(cap, found), atol=0, rtol=0)


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_loaded_subgraphs_run():
    def program(x):
        attended = flex_attention(x, x, x, lambda score, b, h, q, k: score + (q - k))
        return torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), [attended])

    x = torch.rand(1, 1, 8, 16)
    assert [Start(program).check(x).check(-x).traced for _ in range(2)] == [1, 0]


@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
def test_a_loaded_graph_records_cuda_graphs(backend):
    original = torch.cuda.CUDAGraph.replay
    for traced in (1, 0):
        start = Start(layer, "cuda", cuda_graphs=True)
        with mock.patch.object(torch.cuda.CUDAGraph, "replay", autospec=True, side_effect=original) as replay:
            for _ in range(4):
                start.check(*operands("cuda"))
        assert start.traced == traced and replay.call_count >= 4


@pytest.mark.parametrize("dynamic", [long(False), True])
def test_a_loaded_graph_takes_any_pattern_of_gradients(dynamic):
    def branches(x, weight):
        return x.sin().sum(), x.cos(), x @ weight

    def gradients(function, used):
        results = function(*given)
        return torch.autograd.grad(sum(results[each].square().sum() for each in used), given, allow_unused=True)

    for is_cold in (True, False):
        start, given = Start(branches, dynamic=dynamic), operands()
        for used in [[0], [1]] if is_cold else [[1], [0], [1, 2], [0, 1, 2]]:
            torch.testing.assert_close(gradients(start.compiled, used), gradients(branches, used))
        assert start.traced == is_cold


def test_a_returned_view_of_a_batched_matmul_survives_a_restart():
    def function(x, weight):
        y = x @ weight
        return y, y.view(8, 8)

    x, weight = torch.randn(2, 4, 8), torch.randn(8, 8, requires_grad=True)
    for is_cold in (True, False):
        y, rows = (start := Start(function)).compiled(x, weight)
        assert start.traced == is_cold and rows._base is y
        close(rows, x.view(8, 8) @ weight)
        close(*torch.autograd.grad(rows.sum(), weight), x.view(8, 8).T @ torch.ones(8, 8))
