"""Random PyTorch programs give eager's results through `torch.compile`. `tests/long` has many more."""

import contextlib
from dataclasses import replace

import pytest
import torch
from compiled_attention import evaluated_regions
from frontend.dynamo.fuzzer import checking
from frontend.dynamo.fuzzer.programs import Program, Statement, draw_program
from support import Backend, long

SEEDS = {"cpu": range(5), "emulator": range(10, 12), "cuda": range(14, 34)}


@pytest.mark.parametrize("backend", SEEDS, indirect=True)
def test_random_programs(backend):
    assert checking.fuzz(backend, SEEDS[backend.name]) > 0.7


@pytest.mark.parametrize(
    ("backend", "seeds"),
    [("emulator", range(2)), ("cuda", range(12)), long("emulator", range(2, 30))],
    indirect=["backend"],
)
def test_random_programs_with_attention(backend, seeds):
    with evaluated_regions() if backend.name == "emulator" else contextlib.nullcontext():
        assert checking.fuzz(backend, seeds, attends=True) > 0.5


def program_of(*lines, **settings):
    statements = tuple(Statement(f"v{number}", line) for number, line in enumerate(lines))
    calls = ({"n": 9, "shift": 2},)
    return Program(0, ("(n + 3, 8)",), ("memory[0][shift : shift + n]",), calls, statements, **settings)


def check_in_place_of_the_compiler(monkeypatch, program, impostor):
    monkeypatch.setattr(checking, "_compiled", lambda *_: impostor.function())
    return checking.check(Backend("cpu"), program)


@pytest.mark.parametrize(
    ("right", "wrong", "complaint"),
    [
        ("x0.tanh()", "x0.tanh() * 1.001", "is off by"),
        ("x0.tanh().argmax(1)", "x0.tanh().argmin(1)", "is off by"),
        ("x0.amax(1)", "x0.amax(1).detach() + x0[:, 0] * 0", r"gradients\[0\].*is off by"),
        ("x0 * 2", "x0.double() * 2", "is a torch.float64"),
        ("x0.t() * 2", "x0.t().contiguous() * 2", "has the strides"),
        ("x0[1]", "x0[1].clone()", "share memory"),
        ("x0 * 2", "x0.mul_(2).clone()", r"memory\[0\].*is off by"),
    ],
)
def test_the_check_can_fail(monkeypatch, right, wrong, complaint):
    with pytest.raises(AssertionError, match=complaint):
        check_in_place_of_the_compiler(monkeypatch, program_of(right, trains=True), program_of(wrong))


def test_any_choice_is_right_at_a_tie_that_rounding_decides(monkeypatch):
    ones = "x0.softmax(1).sum(1)"
    compared = check_in_place_of_the_compiler(
        monkeypatch, program_of(ones, "v0.argmax()"), program_of(ones, "v0.argmin()")
    )
    assert not any(compared)


def test_a_failure_prints_a_script_that_runs(monkeypatch, capsys):
    monkeypatch.setattr(checking, "check", lambda *_: 1 / 0)
    with pytest.raises(AssertionError, match="Seed 3 fails on aten") as failure:
        checking.fuzz(Backend("aten"), [3])
    exec(str(failure.value), {"__name__": __name__})
    assert "tensor(" in capsys.readouterr().out


def test_a_seed_always_draws_one_program():
    first = draw_program(5)
    torch.manual_seed(99)
    assert draw_program(5) == first != replace(draw_program(6), seed=5)
