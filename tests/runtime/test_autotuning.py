"""Measured tuning. A script decides each race, but the contenders do run."""

import contextlib
import itertools
import os
import sys
import time
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support import SIBLINGS, close, long
from torch.nn.attention import SDPBackend, sdpa_kernel
from tuning import challengers_win, defaults_win, determinism, scripted

import fusion
from fusion import DataType
from fusion.backends.registry import backend_for
from fusion.frontend.dynamo.attention import racing as attention_racing
from fusion.runtime import disk, progress
from fusion.runtime.autotuning import autotuner, contests, racing, scratch, verdicts
from fusion.runtime.autotuning.contests import DEFAULT
from fusion.runtime.autotuning.verdicts import LIBRARY
from fusion.scheduler.attention.choice import AttentionCall

BF16 = torch.bfloat16
on_real_devices = pytest.mark.parametrize("backend", ["cpu", "cuda"], indirect=True)
on_tensor_cores = pytest.mark.parametrize("backend", ["emulator", "cuda"], indirect=True)
slowly_on_tensor_cores = pytest.mark.parametrize("backend", [long("emulator"), "cuda"], indirect=True)


@pytest.fixture(autouse=True)
def no_verdicts_on_disk(request, monkeypatch):
    """Each test has verdicts of its own, but all share their kernels. Races are small, to compile few of those."""
    monkeypatch.setattr(verdicts, "environment", lambda: request.node.nodeid)
    monkeypatch.setattr(contests, "MOST_CANDIDATES", 3)
    autotuner._contest_at.cache_clear()
    torch.compiler.reset()


def define(backend, **options):
    """`x += softmax(x)`, and a product. A CPU has candidates for the first, and a Hopper GPU for the second."""
    with backend.define(matmul="fusion", **{"autotune": True, **options}) as fd:
        x = fd.define_tensor([-1, 512], contiguity=True, dtype=DataType.Float)
        a = fd.define_tensor([256, 256], contiguity=True, dtype=DataType.BFloat16)
        weights = fd.ops.exp(x)
        fd.add_output(fd.ops.add(x, fd.ops.div(weights, fd.ops.sum(weights, [1], keepdim=True))), alias_input=x)
        fd.add_output(fd.ops.matmul(a, a))
    return fd


def inputs_for(backend, rows=64):
    return backend.move_all([torch.randn(rows, 512), torch.randn(256, 256).to(BF16)])


def run_and_check(fd, inputs):
    x, a = (each.double() for each in inputs)
    close(fd.execute(inputs)[-1], a @ a)
    close(inputs[0], x + x.softmax(1))


def sources(fd, inputs):
    return [each.source for each in fd.explain(inputs).kernels]


def compiled(function, backend, **options):
    options = {"backend": backend.name, "strict": True, "autotune": True, **options}
    return torch.compile(function, backend="fusion", options=options, fullgraph=True)


def explained(function, backend, *arguments, **options):
    torch.compiler.reset()
    return fusion.explain(function, *backend.move_all(arguments), backend=backend.name, autotune=True, **options)


@contextlib.contextmanager
def no_races():
    before = fusion.stats().tuned
    yield
    assert fusion.stats().tuned == before


@on_real_devices
def test_the_winner_runs_and_no_race_touches_the_arguments_or_the_generator(backend):
    inputs, state = inputs_for(backend), torch.get_rng_state()
    with scripted(challengers_win) as ran:
        run_and_check(fd := define(backend), inputs)
        assert len(ran) > 1 and torch.get_rng_state().equal(state)
        assert "the winner takes 5.0 us, and the default 10.0 us" in str(fd.explain(inputs)).partition("Tuning")[2]
        untuned = define(backend, autotune=False)
        assert sources(fd, inputs) != sources(untuned, inputs) and not untuned.explain(inputs).tuning


@on_real_devices
@pytest.mark.parametrize("challenger", [[9.9], [2.0, 2.0, 12.0]], ids=["by a hair", "not in every round"])
def test_the_default_is_kept_unless_it_loses_by_more_than_the_noise(backend, challenger):
    inputs = inputs_for(backend)
    with scripted(lambda name: [10.0] if name == DEFAULT else challenger) as ran:
        assert sources(define(backend), inputs) == sources(define(backend, autotune=False), inputs) and ran


@on_real_devices
def test_a_verdict_comes_from_disk_unless_it_is_damaged(backend):
    inputs = inputs_for(backend)
    with scripted(challengers_win):
        winners, keys = sources(define(backend), inputs), list(verdicts._known)
    with scripted(defaults_win), no_races():
        assert sources(define(backend), inputs) == winners
    for key, contents in zip(keys, itertools.cycle([b"[1, 2]", b"\xff"])):
        disk.write_binary(key, contents)
    with scripted(defaults_win):
        assert sources(define(backend), inputs) == sources(define(backend, autotune=False), inputs)


@on_real_devices
def test_a_class_of_sizes_races_once(backend):
    with scripted(challengers_win):
        run_and_check(fd := define(backend), inputs_for(backend, 62))
        with no_races():
            run_and_check(fd, inputs_for(backend, 58))


def test_static_sizes_race_once_for_each_octave_though_they_share_a_source():
    races, defaults = [], set()
    with scripted(defaults_win) as ran:
        for rows in (128, 100, 2048):
            with fusion.FusionDefinition("cpu", autotune=True) as fd:
                fd.add_output(fd.ops.sum(fd.define_tensor([rows, 1024], contiguity=True), [1]))
            defaults.update(sources(fd, [torch.randn(rows, 1024)]))
            races.append(ran.count(DEFAULT))
    assert races == [1, 1, 2] and len(defaults) == 1


def test_another_number_of_threads_loads_neither_the_verdict_nor_the_plan():
    x, races, before = torch.randn(64, 512), [], torch.get_num_threads()
    with scripted(challengers_win) as ran, torch._functorch.config.patch(enable_autograd_cache=True):
        try:
            for threads in (1, 2, 1):
                torch.compiler.reset()
                torch.set_num_threads(threads)
                close(torch.compile(normalised, backend="fusion", mode="max-autotune")(x), normalised(x.double()))
                races.append(ran.count(DEFAULT))
        finally:
            torch.set_num_threads(before)
    assert races == [1, 2, 2]


@pytest.mark.parametrize("stage", ["allocating", "running"])
def test_a_race_that_the_cpus_allocator_refuses_is_unmeasurable(stage):
    def too_much(*_):
        return torch.empty(1 << 60, dtype=torch.uint8)

    with pytest.raises(racing.Unmeasurable, match="no memory to spare"):
        racing.race({DEFAULT: too_much}, too_much if stage == "allocating" else list, 1 << 30, torch.device("cpu"))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_that_is_forked_during_a_race_can_race():
    def fork():
        if not (child := os.fork()):
            os._exit(racing._racing.locked())
        assert os.waitpid(child, 0)[1] == 0

    racing.race({}, fork, 1 << 30, torch.device("cpu"))


@on_real_devices
@pytest.mark.parametrize("stage", ["kernels_with", "compile_all"])
def test_a_candidate_that_cannot_be_built_is_reported_and_loses(backend, stage, monkeypatch):
    inputs, compile_all = inputs_for(backend), contests.compile_all
    defaults = sources(define(backend, autotune=False), inputs)

    def only_defaults(jit, codes, *_):
        if stage == "kernels_with" or codes[0].source not in defaults:
            raise RuntimeError("too many registers")
        return compile_all(jit, codes)

    monkeypatch.setattr(contests, stage, only_defaults)
    with scripted(challengers_win), pytest.warns(RuntimeWarning, match="could not time .*: too many registers"):
        assert sources(define(backend), inputs) == defaults
        assert not any(map(disk.read_binary, verdicts._known))


@on_real_devices
@pytest.mark.parametrize(
    ("obstacle", "reason"),
    [
        (mock.patch.object(scratch, "randomized", side_effect=torch.OutOfMemoryError), "no memory to spare"),
        (mock.patch.object(verdicts, "is_capturing", return_value=True), "a CUDA graph is being captured"),
    ],
    ids=["memory", "capture"],
)
def test_a_race_that_cannot_be_run_warns_and_is_run_another_time(backend, obstacle, reason):
    inputs = inputs_for(backend)
    with scripted(challengers_win):
        with obstacle, pytest.warns(RuntimeWarning, match=f"untuned, as .*{reason}"):
            run_and_check(fd := define(backend), inputs)
            assert reason in str(fd.explain(inputs))
        assert "the winner takes" in str(define(backend).explain(inputs))


@on_real_devices
def test_deterministic_mode_keeps_the_order_of_sums_whatever_has_won(backend):
    inputs = inputs_for(backend)
    with scripted(challengers_win):
        winners = sources(fd := define(backend), inputs)
        with determinism(True):
            assert sources(fd, inputs) == sources(define(backend, autotune=False), inputs) != winners
            assert "must not decide the order of its sums" in str(fd.explain(inputs))


@on_real_devices
def test_work_that_checks_or_follows_data_is_not_run_on_scratch_data(backend):
    def function(table, positions):
        return table[positions - 1000].softmax(1)

    with scripted(challengers_win) as ran:
        report = explained(function, backend, torch.randn(64, 512), torch.arange(1000, 1064))
    assert not ran and "not tuned, as it checks data" in report.tuning[0]


@on_tensor_cores
def test_groups_masks_and_batch_invariant_sums_are_not_raced(backend):
    a, offsets = torch.randn(256, 128).to(BF16), torch.tensor([96, 256], dtype=torch.int32)
    with backend.define(autotune=True, batch_invariant=True) as fd:
        fd.add_output(fd.ops.sum(fd.define_tensor([-1, 128], contiguity=True, dtype=DataType.BFloat16), [1]))

    def function(a, offsets, mask):
        q = a.view(1, 2, 256, 64)
        return torch._grouped_mm(a, a.view(2, 128, 128).mT, offsets), F.scaled_dot_product_attention(q, q, q, mask)

    with scripted(challengers_win):
        assert "order of its sums" in fd.explain([a], backend="cuda").tuning[0]
        arguments = a, offsets, torch.rand(256, 256) < 0.5
        lines = fusion.explain(function, *arguments, backend="cuda", matmul="fusion", autotune=True).tuning
    for part in ("matmul: not tuned, as it checks data", "attention: not tuned, as data decides", "only described"):
        assert any(part in line for line in lines), lines


def normalised(x):
    return x.softmax(1)


def layers(x, weight):
    for _ in range(3):
        x = F.dropout((x @ weight).softmax(1), 0.5) * 10
    return x


@on_real_devices
def test_equal_layers_race_once_and_draw_the_same_numbers(backend):
    arguments = backend.move_all([torch.randn(128, 256).to(BF16), torch.randn(256, 256).to(BF16) / 16])
    results = []
    with scripted(challengers_win) as ran, torch.autocast(backend.device.type, enabled=backend.name == "cuda"):
        for autotune in (True, False):
            torch.manual_seed(1)
            results += [
                compiled(layers, backend, autotune=autotune)(*arguments) == 0,
                torch.rand(9, device=backend.device),
            ]
    assert 1 <= ran.count(DEFAULT) <= (1 if backend.name == "cpu" else 5)
    assert results[0].equal(results[2]) and results[1].equal(results[3])


@pytest.mark.parametrize(
    ("mode", "tunes"), [("max-autotune", True), ("max-autotune-no-cudagraphs", True), (None, False)]
)
def test_the_modes_that_tune(mode, tunes):
    x = torch.randn(64, 512)
    with scripted(challengers_win) as ran:
        close(torch.compile(lambda x: x.softmax(1), backend="fusion", mode=mode)(x), x.double().softmax(1))
    assert bool(ran) == tunes


def test_a_warm_start_carries_tuned_plans_but_no_provisional_ones():
    x, cpu = torch.randn(64, 520), mock.Mock()
    cpu.name = "cpu"

    def start(**options):
        """The races and the plans that a new process would need."""
        torch.compiler.reset()
        before = fusion.stats()
        with scripted(challengers_win), torch._functorch.config.patch(enable_autograd_cache=True):
            close(compiled(lambda x: x.softmax(1), cpu, **options)(x), x.double().softmax(1))
        return fusion.stats().tuned - before.tuned, fusion.stats().planned > before.planned

    with mock.patch.object(verdicts, "is_capturing", return_value=True), pytest.warns(RuntimeWarning, match="untuned"):
        assert start() == (0, True)
    assert start() == (1, True)
    assert start() == (0, False)
    assert start(autotune=False) == (0, True)


@slowly_on_tensor_cores
def test_a_warm_start_runs_the_race_against_cublas_that_could_not_be_run(backend, monkeypatch):
    monkeypatch.setattr(contests, "MOST_CANDIDATES", 1)
    arguments = backend.move_all([torch.randn(128, 256).to(BF16), torch.randn(64, 256).to(BF16)])

    def start():
        torch.compiler.reset()
        with scripted(challengers_win) as ran, torch._functorch.config.patch(enable_autograd_cache=True):
            compiled(lambda x, weight: F.linear(x, weight), backend)(*arguments)
        return ran

    with mock.patch.object(verdicts, "is_capturing", return_value=True), pytest.warns(RuntimeWarning, match="untuned"):
        assert not start()
    assert LIBRARY in start()


@slowly_on_tensor_cores
def test_a_plan_that_leaves_a_matmul_to_cublas_without_its_race_is_provisional(backend, monkeypatch):
    monkeypatch.setattr(contests, "MOST_CANDIDATES", 1)
    inputs = backend.move_all([torch.randn(128, 256).to(BF16), torch.randn(64, 256).to(BF16)])
    with backend.define(autotune=True) as fd:
        fd.add_output(fd.ops.linear(*(fd.from_pytorch(each, static_sizes=True) for each in inputs)))
    capturing = mock.patch.object(verdicts, "is_capturing", return_value=True)
    with scripted(challengers_win), capturing, pytest.warns(RuntimeWarning, match="untuned"):
        plan = fusion.FusionExecutorCache(fd.fusion)._plan(inputs)
    assert plan.is_provisional and not plan.launches


def test_dynamic_sizes_race_once_for_each_octave():
    function, races = torch.compile(lambda x: x.softmax(1), backend="fusion", mode="max-autotune", dynamic=True), []
    with scripted(challengers_win) as ran:
        for shape in ((60, 600), (40, 1000), (33, 513), (70, 300)):
            close(function(x := torch.randn(shape)), x.double().softmax(1))
            races.append(ran.count(DEFAULT))
    assert races == [1, 1, 1, 2]


def test_a_saved_function_carries_its_winners(tmp_path):
    x, path = torch.randn(64, 528), tmp_path / "function.bin"
    with scripted(challengers_win) as ran, torch._dynamo.config.patch(enable_aot_compile=True):
        function = torch.compile(normalised, backend="fusion", fullgraph=True, options={"autotune": True})
        function.aot_compile(((x,), {})).save_compiled_function(path)
    with scripted(defaults_win), mock.patch.dict(os.environ, FUSION_CACHE_DIR=str(tmp_path)), no_races():
        planned = fusion.stats().planned
        with path.open("rb") as file:
            close(torch.compiler.load_compiled_function(file)(x), normalised(x.double()))
    assert ran and fusion.stats().planned == planned


def test_a_race_shows_on_a_terminal(monkeypatch):
    terminal = mock.Mock()

    def once_shown(name):
        deadline = time.monotonic() + 60
        while "tuning: race 1 of 1" not in str(terminal.write.call_args_list):
            assert time.monotonic() < deadline
            time.sleep(0.01)
        return [1.0]

    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    monkeypatch.setattr(sys, "stderr", terminal)
    with scripted(once_shown) as ran:
        torch.compile(lambda x: x.softmax(1), backend="fusion", mode="max-autotune")(torch.randn(64, 512))
    assert ran


@slowly_on_tensor_cores
@pytest.mark.parametrize(
    ("function", "library_us", "has_kernel"),
    [
        (F.linear, 10.1, False),
        (F.linear, 20.0, True),
        (lambda *operands: F.linear(*operands).relu(), 9.9, True),
        (lambda *operands: F.linear(*operands).relu(), 0.1, False),
    ],
    ids=["bare, a tie", "bare, a win", "fused, a tie", "fused, a loss"],
)
def test_a_race_against_cublas_overrules_the_estimate_unless_it_is_a_tie(backend, function, library_us, has_kernel):
    arguments = [torch.randn(shape).to(BF16) for shape in ((256, 2048), (192, 2048), (192,))]
    with scripted(lambda name: [library_us if name == LIBRARY else 10.0]) as ran:
        report = explained(function, backend, *arguments)
        close(compiled(function, backend)(*backend.move_all(arguments)), function(*(x.double() for x in arguments)))
    assert ran.count(LIBRARY) == 1
    assert ("matmul" in [each.scheduler for each in report.kernels]) == has_kernel
    assert ("cuBLAS was timed at 0.1 us" in str(report)) == (library_us == 0.1)


@SIBLINGS
@on_tensor_cores
@pytest.mark.parametrize("is_fused", [True, False])
def test_matmuls_that_would_share_a_launch_are_not_raced_alone(backend, is_fused):
    inputs = backend.move_all([torch.randn(256, 512).to(BF16) for _ in range(4)])

    def launches(autotune):
        with backend.define(autotune=autotune) as fd:
            x, *weights = (fd.from_pytorch(each, static_sizes=True) for each in inputs)
            for product in (fd.ops.linear(x, each) for each in weights):
                fd.add_output(fd.ops.relu(product) if is_fused else product)
        return [each.summary for each in fusion.FusionExecutorCache(fd.fusion)._plan(inputs).launches]

    with scripted(challengers_win) as ran:
        assert launches(True) == launches(False) and len(launches(True)) == is_fused and not ran


@on_tensor_cores
def test_cublas_races_on_the_same_views_as_the_kernel(backend, monkeypatch):
    monkeypatch.setattr(contests, "MOST_CANDIDATES", 1)
    a, b = backend.move_all([torch.randn(2, 136, 128).to(BF16)[:, 8:], torch.randn(2, 192, 128).to(BF16).mT])
    with backend.define(autotune=True) as fd:
        fd.add_output(fd.ops.matmul(fd.from_pytorch(a), fd.from_pytorch(b)))
    with scripted(lambda name: [1.0 if name == LIBRARY else 10.0]), mock.patch("torch.bmm", wraps=torch.bmm) as bmm:
        (fallback,) = fd.explain([a, b]).fallbacks
    assert "cuBLAS was timed at 1.0 us, and our kernel at 10.0 us" in fallback.reason
    assert [(x.shape, x.stride()) for x in bmm.call_args.args] == [(x.shape, x.stride()) for x in (a, b)]


@slowly_on_tensor_cores
@pytest.mark.parametrize(("library_us", "trains"), [(1.0, False), (1.0, True), (10.0, False)])
def test_attention_goes_to_aten_if_that_wins(backend, library_us, trains):
    def function(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

    arguments = [torch.randn(1, heads, 128, 64).to(BF16).requires_grad_(trains) for heads in (4, 2, 2)]
    with scripted(lambda name: [library_us if name == LIBRARY else 10.0]):
        report = explained(
            function, backend, *(x.detach().to(backend.device).requires_grad_(trains) for x in arguments)
        )
    assert ("ATen's attention was timed at 1.0 us" in str(report)) == (library_us == 1)
    assert ("attention" in [each.scheduler for each in report.kernels]) == (library_us != 1)


@on_tensor_cores
def test_attention_races_again_when_aten_would_choose_another_kernel(backend):
    call, races = AttentionCall(DataType.BFloat16, 1, 2, 2, 128, 128, 64, 64, False, True), fusion.stats().tuned
    kernels, codegen = [SDPBackend.FLASH_ATTENTION, SDPBackend.MATH], backend_for(backend.name, backend.device, None)
    with scripted(defaults_win), mock.patch.object(attention_racing, "_race", return_value={}):
        for enabled, expected in ((kernels, 1), (kernels, 1), (kernels[::-1], 2), (kernels[:1], 3)):
            with sdpa_kernel(enabled, set_priority=True):
                attention_racing.raced_refusal(call, attention_racing.Sdpa(False, False), None, codegen, backend.device)
            assert fusion.stats().tuned == races + expected


def test_a_sample_is_the_time_of_one_call_and_calls_take_the_copies_in_turn(monkeypatch):
    copies = []
    monkeypatch.setattr(racing.time, "perf_counter", lambda: len(copies) * 99e-6)
    sample = racing.timer("", [lambda n=n: copies.append(n) for n in range(3)], torch.device("cpu"))
    assert sample() == pytest.approx(99)
    assert copies == [0, 1, 2] * 3


@on_real_devices
def test_a_real_race_times_every_contender(backend):
    inputs, on_gpu = inputs_for(backend), backend.name == "cuda"
    state = torch.cuda.get_rng_state() if on_gpu else None
    with determinism(False), torch.inference_mode():
        before, races = set(verdicts._known), fusion.stats().tuned
        run_and_check(define(backend), inputs)
    timings = [x for key, each in verdicts._known.items() if key not in before for x in each.timings.values()]
    assert fusion.stats().tuned > races and len(timings) > 1 and all(0 < x.low <= x.high for x in timings)
    assert not on_gpu or torch.cuda.get_rng_state().equal(state)


@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
def test_max_autotune_trains_in_cuda_graphs(backend):
    model = torch.nn.Sequential(torch.nn.Linear(512, 1024), torch.nn.GELU(), torch.nn.LayerNorm(1024))
    model, x = model.to(backend.device, BF16), torch.randn(2048, 512, dtype=BF16, device=backend.device)
    tuned, races = torch.compile(model, backend="fusion", mode="max-autotune"), fusion.stats().tuned

    def gradient(function):
        model.zero_grad()
        function(x).float().cos().sum().backward()
        return model[0].weight.grad.float()

    with determinism(False):
        expected = gradient(model)
        assert all((gradient(tuned) - expected).norm() < 0.05 * expected.norm() for _ in range(4))
    assert fusion.stats().tuned > races
