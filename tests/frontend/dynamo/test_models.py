import copy

import pytest
import torch
from models import MODELS, llama, text
from support import is_present, long

import fusion

on_gpu_kernels = pytest.mark.parametrize("backend", ["emulator", "cuda"], indirect=True)
LIBRARY_OPS = ("mm", "addmm", "bmm", "convolution", "convolution_backward")


@pytest.fixture(autouse=True)
def plain_fp32(monkeypatch):
    """TF32 would hide small faults."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def on(backend, model, batch):
    return model.to(backend.device), {name: x.to(backend.device) for name, x in batch.items()}


def compiled(model, backend, **settings):
    return torch.compile(model, backend="fusion", options={"backend": backend, "strict": True}, **settings)


def step(model, function, batch):
    """The logits, the loss, each gradient and each buffer."""
    model.zero_grad()
    output = function(**batch)
    output.loss.backward()
    gradients = {f"{name}.grad": each.grad for name, each in model.named_parameters()}
    return {"logits": output.logits, "loss": output.loss, **gradients, **dict(model.named_buffers())}


def expect_same(actual, expected):
    assert actual.keys() == expected.keys()
    largest = max(each.abs().max().item() for name, each in expected.items() if name.endswith(".grad"))
    for name, each in expected.items():
        # The gradient of a key's bias is zero but for rounding errors, which are those of the other gradients.
        scale = max(each.abs().max().item(), largest / 100)
        torch.testing.assert_close(actual[name], each, rtol=0, atol=1e-4 * scale, check_stride=True, msg=name)


QUICK = {"cpu": ("vit",), "emulator": ("llama",), "cuda": MODELS}


@pytest.mark.parametrize(
    ("backend", "name"),
    [(each, name) if name in quick else long(each, name) for each, quick in QUICK.items() for name in MODELS],
    indirect=["backend"],
)
def test_a_model_trains_as_in_eager_and_only_library_ops_fall_back(backend, name):
    model, batch = on(backend, *MODELS[name]())
    eager = copy.deepcopy(model)
    expect_same(step(model, compiled(model, backend.name), batch), step(eager, eager, batch))

    report = fusion.explain(model, backend="cpu" if backend.name == "cpu" else "cuda", **batch)
    assert report.kernels
    names = {each.op.split(".")[1] for each in report.fallbacks}
    assert not {each for each in names if each not in LIBRARY_OPS and "attention" not in each}


@on_gpu_kernels
@pytest.mark.parametrize("name", [long("gpt2"), "vit"])
def test_autocast_is_as_close_to_fp32_as_eager_is(backend, name):
    model, batch = on(backend, *MODELS[name]())

    def results(function, enabled=True):
        def call(**batch):
            with torch.autocast(backend.device.type, torch.bfloat16, enabled):
                return function(**batch)

        found = step(model, call, batch)
        return found["logits"], torch.cat([each.flatten() for name, each in found.items() if name.endswith(".grad")])

    for exact, eager, ours in zip(results(model, False), results(model), results(compiled(model, backend.name))):
        assert ours.dtype == eager.dtype
        assert (ours - exact).norm() < 1.25 * (eager - exact).norm()


@pytest.mark.long
@on_gpu_kernels
def test_fifty_lengths_compile_at_most_four_times_the_kernels_of_one(backend, monkeypatch):
    """Only planning decides what is compiled, so the kernels are counted and not run."""
    from fusion.runtime import executor, planner

    planned = set()
    make_plan = planner.make_plan

    def note(*arguments, **options):
        plan = make_plan(*arguments, **options)
        planned.update(launch.code for launch in plan.launches)
        return plan

    monkeypatch.setattr(planner, "make_plan", note)
    monkeypatch.setattr(executor.Builds, "start", lambda *_: None)
    monkeypatch.setattr(
        executor.Executor,
        "_backend_launcher",
        lambda self, call, *_: (self._planner.plan(call, call.codegen()[0]), self._aten_launcher(call))[1],
    )
    model, _ = on(backend, *llama(layers=1))
    model.set_attn_implementation("eager")  # So that rows of every length are reduced.
    function, counts = compiled(model, backend.name, dynamic=True), []
    for length in torch.logspace(0, 1, 50, base=2048 / 17).mul(17).round().int().tolist():
        step(model, function, on(backend, model, text(2, length))[1])
        counts.append(len(planned))
    assert 10 < counts[0] < counts[-1] <= 4 * counts[0]


@on_gpu_kernels
def test_repeated_layers_are_planned_once(backend, monkeypatch):
    from fusion.runtime import planner

    def programs(layers):
        built = []
        with monkeypatch.context() as patch:
            build = planner.build_program
            patch.setattr(
                planner, "build_program", lambda *given, **named: built.append(None) or build(*given, **named)
            )
            model, batch = on(backend, *llama(layers))
            fusion.explain(model, backend=backend.name, **batch)
        return len(built)

    assert 0 < programs(3) == programs(4)


@on_gpu_kernels
def test_llama_trains_through_nvfuser(backend):
    if backend.name != "cuda" or not is_present("nvfuser"):
        pytest.skip("it needs a GPU and nvfuser_direct")
    model, batch = on(backend, *llama())
    eager = copy.deepcopy(model)
    function, losses = compiled(model, "nvfuser"), []
    for _ in range(3):
        actual = step(model, function, batch)
        expect_same(actual, step(eager, eager, batch))
        losses.append(actual["loss"].item())
        for each in (model, eager):
            torch.optim.SGD(each.parameters(), lr=0.1).step()
    assert losses[2] < losses[1] < losses[0]
    assert fusion.explain(model, backend="nvfuser", **batch).backend == "nvfuser"
