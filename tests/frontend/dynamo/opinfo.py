"""PyTorch's own samples of each op, through `torch.compile` and in eager."""

import contextlib
import itertools
import random
import warnings
from dataclasses import dataclass
from unittest import mock

import pytest
import torch
from frontend.dynamo.against_eager import compiled, copies, strides, usual_kernels
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import fusion
from fusion.frontend.dynamo.ops import TABLE, indexing
from fusion.frontend.dynamo.ops.complex_ops import COMPLEX
from fusion.frontend.dynamo.passes.draws import PURE_FORMS
from fusion.frontend.dynamo.tracing.decompositions import decompositions

pytest.importorskip("expecttest", reason="torch's samples need it")
# The import would freeze the flags of `torch.backends` for all other tests.
with mock.patch.object(torch.backends, "disable_global_flags"):
    from torch.testing._internal.common_methods_invocations import op_db

OURS = {*TABLE, *COMPLEX, *PURE_FORMS}
OPS = {op.full_name: op for op in op_db}
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "int64": torch.int64, "complex64": torch.complex64}
TOLERANCES = {torch.float64: 1e-7, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
ACCEPTED = {
    "addcdiv": "Dynamo itself turns a call with `value` into a true division, which takes integers",
    "max_pool2d_with_indices_backward": "autograd never gives it the integers that it refuses",
}
"""The ops that take a sample which eager refuses, each with the reason."""


class Dispatched(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.ops.add(op)
        return op(*args, **(kwargs or {}))


@dataclass
class Sample:
    op: object
    number: int
    arguments: list
    structure: object
    trains: bool
    is_random: bool = False

    def __str__(self):
        shown = [f"<{x.dtype} {list(x.shape)} {x.stride()}>" if torch.is_tensor(x) else x for x in self.arguments]
        return f"sample {self.number} of {self.op.full_name}: {tree_unflatten(shown, self.structure)}"

    def in_eager(self, *, widen=False):
        with usual_kernels():
            return self.run(self.op.op, widen=widen)

    def run(self, function, *, widen=False):
        """The results, the arguments afterwards, and the gradients."""
        given = [copies([x], x.device)[0] if torch.is_tensor(x) else x for x in self.arguments]
        given = list(map(widened, given)) if widen else given
        args, kwargs = tree_unflatten(given, self.structure)
        torch.manual_seed(0)
        results = tree_leaves(function(*args, **kwargs))
        return results, given, gradients(results, given) if self.trains else []


def widened(x):
    if torch.is_tensor(x):
        return x.detach().to(widened(x.dtype)).requires_grad_(x.requires_grad) if is_inexact(x.dtype) else x
    return torch.promote_types(x, torch.float64) if isinstance(x, torch.dtype) and is_inexact(x) else x


def is_inexact(dtype):
    return dtype.is_floating_point or dtype.is_complex


def gradients(results, arguments):
    leaves = [x for x in arguments if torch.is_tensor(x) and x.requires_grad]
    results = [x for x in results if torch.is_tensor(x) and x.requires_grad]
    if not (leaves and results):
        return []
    generator = torch.Generator().manual_seed(1)
    weights = [
        torch.randn(x.shape, generator=generator, dtype=torch.complex64 if x.is_complex() else None).to(x)
        for x in results
    ]
    return list(torch.autograd.grad(results, leaves, weights, materialize_grads=True))


def samples(name, dtype, device, seed=0):
    """In a seeded order, those for which eager runs an op that has a row or a decomposition here. FP32 parts train."""
    op = OPS[name]
    if not op.supports_dtype(dtype, device.type) or name.startswith("jiterator"):
        return
    trains = (
        dtype.to_real() is torch.float32 and op.supports_autograd and dtype in op.supported_backward_dtypes(device.type)
    )
    trains &= not (dtype.is_complex and any(x in name for x in ("svd", "pca")))  # A loss would depend on free phases.
    with quietly():
        numbered = list(enumerate(op.sample_inputs(device.type, dtype, requires_grad=trains)))
    random.Random(f"{seed} {name} {dtype}").shuffle(numbered)
    for number, given in numbered:
        sample = Sample(op, number, *tree_flatten(((given.input, *given.args), given.kwargs)), trains)
        if all(x.layout is torch.strided for x in sample.arguments if torch.is_tensor(x)):
            try:
                with quietly(), torch.no_grad(), Dispatched() as seen:
                    op.op(given.input, *given.args, **given.kwargs) if not op.name.endswith("_") else seen.ops.add(None)
            except (IndexError, RuntimeError):  # On a GPU, eager itself refuses a few samples.
                continue
            sample.is_random = any(each and torch.Tag.nondeterministic_seeded in each.tags for each in seen.ops)
            if any(map(is_ours, seen.ops)):
                yield sample


def is_ours(op):
    """Upsampling has a stand-in, which takes its place before tracing."""
    return op is None or op.overloadpacket in OURS or op in decompositions() or "upsample" in op.__name__


def check(backend, sample, compile_function=compiled):
    """Raises unless the compiled op agrees with eager. Returns whether a generated kernel had a part in it."""
    function = sample.op.op
    torch.compiler.reset()
    ours, before = compile_function(backend, lambda *a, **k: function(*a, **k), fullgraph=False), fusion.stats()
    with quietly(), mock.patch.object(indexing, "is_deterministic", return_value=False):
        actual, expected = sample.run(ours), sample.in_eager()
        if sample.op.name == "topk":
            actual, expected = (without_ties(each, *sample.arguments[2:3]) for each in (actual, expected))
        compares_values = not (sample.is_random or is_arbitrary(sample.op))
        for kind, (values, references) in enumerate(zip(actual, expected, strict=True)):
            for position, (value, reference) in enumerate(zip(values, references, strict=True)):
                if not torch.is_tensor(reference):
                    assert value is reference or value == pytest.approx(reference, nan_ok=True)
                    continue
                assert (value.shape, value.dtype) == (reference.shape, reference.dtype)
                assert kind or strides(value) == strides(reference), f"strides {value.stride()} {reference.stride()}"
                if compares_values and not is_close(value, reference).all():
                    # Eager rounds between its steps, so FP64 has the last word on each element.
                    exact = sample.in_eager(widen=True)[kind][position].to(reference.dtype)
                    is_wrong = ~(is_close(value, reference) | is_close(value, exact))
                    if is_inexact(value.dtype):
                        error_of_eager = (reference - exact).abs()
                        is_wrong &= ~(error_of_eager.isfinite() & ((value - exact).abs() <= error_of_eager))
                    assert not is_wrong.any(), (
                        f"{('result', 'argument', 'gradient')[kind]} {position} has {value[is_wrong][:4].tolist()}, "
                        f"where eager has {reference[is_wrong][:4].tolist()} and FP64 {exact[is_wrong][:4].tolist()}"
                    )
    return fusion.stats() != before


def without_ties(outcome, dim=-1):
    """Eager picks any of several equal elements. So a topk's indices are replaced by the elements that they name."""
    (values, indices), given, gradients = outcome
    assert indices.dtype is torch.int64 and (indices.dim() == 0 or indices.sort(dim).values.diff(dim=dim).all())
    return [values, given[0].gather(dim, indices)], given, gradients


def refused_samples(name, device):
    """Torch's error inputs, and a sample in each type that the op does not list, as far as eager does refuse them."""
    op, found = OPS[name], []
    with quietly():
        if op.error_inputs_func is not None:
            found += [each.sample_input for each in op.error_inputs(device.type)]
        for dtype in () if name.startswith("jiterator") else (torch.bool, torch.int32, torch.float16):
            if not op.supports_dtype(dtype, device.type):
                with contextlib.suppress(Exception):  # Not every op's samples can be made in every type.
                    found += itertools.islice(op.sample_inputs(device.type, dtype), 1, 2)
    return [given for given in found if refuses(op.op, given)]


def refuses(function, given):
    try:
        with quietly():
            function(given.input, *given.args, **given.kwargs)
    except (AssertionError, AttributeError, IndexError, RuntimeError, TypeError, ValueError):
        return True
    return False


def wrongly_accepted(backend, name, limit=None):
    """For each sample that eager refuses, None if the compiled op does too, or else the sample."""
    function = OPS[name].op
    for given in refused_samples(name, backend.device)[:limit]:
        torch.compiler.reset()
        ours = compiled(backend, lambda *a, **k: function(*a, **k), fullgraph=False)
        yield None if refuses(ours, given) else given


def is_arbitrary(op):
    """Older versions of torch do not mark the ops whose results are uninitialised."""
    return getattr(op, "has_nondeterministic_output", "empty" in op.name or op.name.startswith("resize"))


def is_close(actual, expected):
    tolerance = TOLERANCES.get(expected.real.dtype)
    return actual == expected if tolerance is None else actual.isclose(expected, tolerance, tolerance, equal_nan=True)


@contextlib.contextmanager
def quietly():
    """The samples use many deprecated forms on purpose."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield
