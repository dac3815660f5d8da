"""Runs random programs through `torch.compile`, and compares all that a caller could see with eager."""

import warnings
from dataclasses import replace
from unittest import mock

import torch
from frontend.dynamo.against_eager import sharing, strides, usual_kernels
from frontend.dynamo.fuzzer.oracle import expectations
from frontend.dynamo.fuzzer.programs import draw_program, is_valid, run

import fusion  # noqa: F401
from fusion.frontend.dynamo.attention import recording
from fusion.frontend.dynamo.ops import indexing


def fuzz(backend, seeds, *, attends=False):
    """Returns the share of tensors whose values were compared, as no tie was near. Failures show their programs."""
    compared, failures = [], []
    if torch.cuda.is_available():  # Dynamo would start CUDA as it first compiles, which a checkpoint forbids.
        torch.cuda.init()
    for program in (draw_program(seed, attends=attends) for seed in seeds):
        try:
            compared += check(backend, program)
        except Exception as error:
            script = shrunk(backend, program, type(error)).script(backend.name)
            cause = f"{type(error).__name__}: {error}".replace("\n", "\n# ")
            failures.append(f"# Seed {program.seed} fails on {backend.name}, with {cause}\n\n{script}")
    if failures:
        raise AssertionError("\n".join(failures))
    return sum(compared) / len(compared)


def shrunk(backend, program, kind):
    """Leaves out each statement that the program fails without, with an error of the same kind."""
    for position in reversed(range(len(program.statements))):
        if is_valid(smaller := program.without(position), program.calls):
            try:
                check(backend, smaller)
            except Exception as error:
                program = smaller if type(error) is kind else program
    return program


def check(backend, program):
    """Raises unless each call agrees with eager. Returns, for each tensor, whether its values were compared."""
    torch.compiler.reset()
    program = replace(program, cuda_graphs=program.cuda_graphs and backend.name == "cuda")
    ours, draws_of, compared = _compiled(backend, program, program.function()), _recorder(backend, program), []
    with (
        warnings.catch_warnings(),
        mock.patch.object(indexing, "is_deterministic", return_value=False),
        mock.patch.object(recording, "is_deterministic", return_value=False),
        torch._functorch.config.patch(activation_memory_budget=program.memory_budget),
    ):
        warnings.simplefilter("ignore")
        for call in program.calls:
            with usual_kernels():
                eager = run(program, program.function(), call, backend.device)
            expected = expectations(program, call, draws_of(call))
            for _ in range(3 if program.cuda_graphs else 1):  # A warm-up, a recording and a replay.
                torch.compiler.cudagraph_mark_step_begin()
                _compare(program, call, run(program, ours, call, backend.device), eager, expected)
            compared += [each.tolerance < torch.inf for tensors in expected.values() for each in tensors]
    return compared


def _compiled(backend, program, function):
    options = {"backend": backend.name, "strict": True, "cuda_graphs": program.cuda_graphs}
    return torch.compile(function, backend="fusion", options=options, dynamic=program.dynamic)


def _recorder(backend, program):
    """Our random numbers are not eager's, so the reference takes those of the program at its plainest.

    That has no gradients, checkpoints or CUDA graphs, none of which may change a draw.
    """
    plainest, draws = replace(program, trains=False, reentrant=None, cuda_graphs=False), []

    def draw(x):
        draws.append(x)
        return x

    record = _compiled(backend, plainest, plainest.function(plain=True, draw=draw))

    def draws_of(call):
        draws.clear()
        if "draw(" in plainest.source(plain=True):
            run(plainest, record, call, backend.device)
        return draws

    return draws_of


def _compare(program, call, actual, eager, expected):
    labels = {"results": program.results, "memory": range(len(eager.memory)), "gradients": range(len(eager.memory))}
    for kind, references in expected.items():
        for label, x, like, reference in zip(labels[kind], getattr(actual, kind), getattr(eager, kind), references):
            where = f"{kind}[{label}] of the call {call}"
            assert (x.shape, x.dtype) == (like.shape, like.dtype), f"{where} is a {x.dtype} of {x.shape}"
            assert strides(x) == strides(like), f"{where} has the strides {x.stride()}, not {like.stride()}"
            assert x.requires_grad == like.requires_grad, f"{where} has requires_grad={x.requires_grad}"
            values = x.detach().cpu().double()
            assert (values.abs() < 2**62).all(), f"{where} is not finite, or is the index of nothing"
            error = (values - reference.value.double()).abs()
            tolerance = 0 if str(label).startswith("holds") else reference.tolerance
            assert (error <= tolerance).all(), f"{where} is off by {error.max():.3g}, with {tolerance:.3g} allowed"
    ours, theirs = (sharing([*each.memory, *each.results]) for each in (actual, eager))
    assert ours == theirs, f"memory and results of the call {call} share memory as {ours}, not as {theirs}"
