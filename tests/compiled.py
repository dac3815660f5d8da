"""Compiles tables of expressions with `torch.compile`, and compares them with eager PyTorch."""

import contextlib
import math
from dataclasses import dataclass
from unittest import mock

import torch
from support import close
from torch.utils._pytree import tree_leaves

from fusion.frontend.dynamo.capture import Capture

GLOBALS = {"torch": torch, "F": torch.nn.functional, "aten": torch.ops.aten, "inf": math.inf, "nan": math.nan}


def table(text):
    """The expressions in a text, which has one or more to a line, with semicolons between."""
    return [case.strip() for line in text.splitlines() for case in line.split(";") if case.strip()]


@contextlib.contextmanager
def fallbacks():
    """Collects the ops left to ATen, each with the reason. Unlike `fusion.explain`, it needs no second trace."""
    found, read = {}, Capture.read

    def noting(*arguments, **options):
        graph = read(*arguments, **options)
        found.update({str(node.target): reason for node, reason in graph.imported.calls.items() if reason})
        return graph

    with mock.patch.object(Capture, "read", noting):
        yield found


def compiled(function, backend, *, dynamic=False, fullgraph=True):
    torch.compiler.reset()
    options = {"backend": backend.name, "strict": True}
    return torch.compile(function, backend="fusion", options=options, fullgraph=fullgraph, dynamic=dynamic)


def copy_of(x, device, dtype=None):
    """A tensor with the same strides and offset, in memory of its own."""
    memory = torch.empty(0, dtype=x.dtype).set_(x.untyped_storage()).to(device, dtype, copy=True)
    return memory.as_strided(x.shape, x.stride(), x.storage_offset()).detach()


@dataclass
class Cases:
    """Expressions over named tensors, as one function. Each has copies of its own, and so gradients of its own."""

    expressions: list[str]
    backward: bool = False

    def names(self, inputs):
        codes = (compile(expression, expression, "eval") for expression in self.expressions)
        return [[name for name in code.co_names if name in inputs] for code in codes]

    def function(self, inputs, device):
        pairs = list(zip(self.expressions, self.names(inputs)))
        calls = (f"(lambda {', '.join(names)}: ({case}))(*given[{at}])" for at, (case, names) in enumerate(pairs))
        return eval(f"lambda given: [{', '.join(calls)}]", {**GLOBALS, "device": device})

    def run(self, function, inputs, device, *, exactly=False):
        """The results of each expression by name, and then the gradients of its inputs."""

        def argument(x):
            if not isinstance(x, torch.Tensor):
                return x
            is_float = x.is_floating_point()
            return copy_of(x, device, torch.float64 if exactly and is_float else None).requires_grad_(
                self.backward and is_float
            )

        names = self.names(inputs)
        given = [[argument(inputs[name]) for name in each] for each in names]
        results = [{f"result {at}": x for at, x in enumerate(tree_leaves(each))} for each in function(given)]
        if self.backward:
            ends = [x for each in results for x in each.values() if x.requires_grad]
            leaves = [
                (found, name, x)
                for found, *pair in zip(results, names, given)
                for name, x in zip(*pair)
                if isinstance(x, torch.Tensor) and x.requires_grad
            ]
            seeds = list(map(_seed, ends))
            gradients = torch.autograd.grad(ends, [x for *_, x in leaves], seeds, allow_unused=True)
            for (found, name, x), gradient in zip(leaves, gradients):
                found[f"gradient of {name}"] = torch.zeros_like(x) if gradient is None else gradient
        return results

    def differences(self, function, inputs, device):
        actual = self.run(function, inputs, device)
        eager = self.run(self.function(inputs, device), inputs, device)
        for expression, got, wanted in zip(self.expressions, actual, eager, strict=True):
            alone = Cases([expression], self.backward)
            for name in wanted:
                try:
                    _same_form(got[name], wanted[name], strides=name.startswith("result"))
                    try:
                        close(got[name], wanted[name])
                    except AssertionError:
                        if not wanted[name].is_floating_point():
                            raise
                        (exact,) = alone.run(alone.function(inputs, device), inputs, device, exactly=True)
                        _as_accurate(got[name], wanted[name], exact[name])
                except AssertionError as error:
                    yield f"{expression}: {name}: {' '.join(str(error).split())}"


def _seed(x):
    """Random eighths, which every float type holds, laid out as the result is."""
    eighths = torch.randint(-16, 17, x.shape, generator=torch.Generator().manual_seed(x.numel())) / 8
    return torch.empty_like(x).copy_(eighths)


def _same_form(got, wanted, *, strides):
    assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), (
        f"{got.dtype}{list(got.shape)} is not {wanted.dtype}{list(wanted.shape)}"
    )
    if strides and got.numel():
        pairs = zip(got.shape, got.stride(), wanted.stride())
        assert all(size == 1 or a == b for size, a, b in pairs), f"strides {got.stride()} are not {wanted.stride()}"


def _as_accurate(got, eager, exact):
    """Where the two round differently, FP64 judges: our worst error may be twice eager's, and a few roundings."""
    got, eager, exact, unit = got.double(), eager.double(), exact.double(), torch.finfo(got.dtype).eps
    special = ~eager.isfinite()
    torch.testing.assert_close(got[special], eager[special], equal_nan=True)
    kept = ~special & exact.isfinite()
    if kept.any():
        ours, theirs = ((each - exact)[kept].abs() for each in (got, eager))
        size = exact[kept].abs()
        allowed = 2 * theirs.max() + (2 if unit > 1e-4 else 32) * unit * (size + size.median())
        assert (ours <= allowed).all(), f"off by {ours.max():.3g}, and eager by {theirs.max():.3g}"
    torch.testing.assert_close(got[~special & ~kept], eager[~special & ~kept])


def accepted(backend, expressions, inputs):
    """Those of the expressions that eager runs, both on the CPU and on the back end's device. Most must."""

    def runs(expression):
        cases = Cases([expression])
        try:
            for device in {torch.device("cpu"), backend.device}:
                cases.run(cases.function(inputs, device), inputs, device)
        except (RuntimeError, TypeError, IndexError):
            return False
        return True

    kept = list(filter(runs, expressions))
    assert 2 * len(kept) > len(expressions)
    return kept


def check(backend, expressions, inputs, *later_inputs, backward=False, falls_back=()):
    """Asserts eager's values, types, shapes and strides, and that ATen ran just the ops that are said to fall back.

    With later inputs, shapes are dynamic, and the one graph must serve them all.
    """
    cases = Cases(list(expressions), backward)
    function = compiled(cases.function(inputs, backend.device), backend, dynamic=bool(later_inputs))
    with fallbacks() as found:
        wrong = list(cases.differences(function, inputs, backend.device))
        with torch.compiler.set_stance("fail_on_recompile"):
            wrong += [line for each in later_inputs for line in cases.differences(function, each, backend.device)]
    assert not wrong, "\n".join(wrong)
    assert set(found) == set(falls_back), found
