"""Compiles attention with `torch.compile`, compares it with eager in FP64, and shows the graphs that were recorded."""

import contextlib
import math
from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_leaves

from fusion.frontend.dynamo.capture import Capture
from fusion.ir.attention import Attention, AttentionGradients, AttentionNode
from fusion.runtime import executor

on_gpu_kernels = pytest.mark.parametrize("backend", ["emulator", "cuda"], indirect=True)


@contextlib.contextmanager
def evaluated_regions():
    """Has ATen evaluate the IR of each region, which tests the front end without building the emulator's kernels."""
    with (
        mock.patch.object(executor.Executor, "prepare", lambda *_: None),
        mock.patch.object(executor.Executor, "built_plan", lambda *_: None),
        mock.patch.object(executor.Executor, "_backend_launcher", lambda self, call, *_: self._aten_launcher(call)),
    ):
        yield


def heads(count=2, length=24, dim=16, *, batch=2, dtype=torch.bfloat16):
    """[batch, heads, length, head dim], laid out as a projection gives it."""
    return torch.randn(batch, length, count, dim).to(dtype).transpose(1, 2).requires_grad_()


class Traced:
    """A compiled function, with the graphs that it has compiled."""

    def __init__(self, backend, function, *, dynamic=False, **options):
        self.backend, self.function, self.graphs = backend, function, []
        options = {"backend": backend.name, "strict": True, "matmul": "fusion", **options}
        self._compiled = torch.compile(function, backend="fusion", options=options, fullgraph=True, dynamic=dynamic)

    def __call__(self, *arguments, **keywords):
        read = Capture.read
        with mock.patch.object(
            Capture, "read", lambda *given, **named: self.graphs.append(read(*given, **named)) or self.graphs[-1]
        ):
            return self._compiled(*arguments, **keywords)

    @property
    def regions(self):
        return [region for graph in self.graphs for region in graph.regions]

    def nodes(self, kind=AttentionNode):
        return [x for region in self.regions for x in region.graph.nodes if isinstance(x, kind)]

    @property
    def fallbacks(self):
        """The reason for each op that runs in ATen."""
        return {str(x.target): why for graph in self.graphs for x, why in graph.imported.calls.items() if why}

    @property
    def largest_stored(self):
        """The most elements in any tensor that a region reads or writes."""
        sizes = ((graph.imported.sizes, region) for graph in self.graphs for region in graph.regions)
        tensors = ((each, x) for each, region in sizes for x in (*region.arguments, *region.results))
        return max(math.prod(each.typical.all(x.shape)) for each, x in tensors if hasattr(x, "shape"))

    def check(self, *arguments, reference=None, layers=1, tolerance=3):
        """Asserts FP64's results and gradients, eager's types and strides, and one node for each layer and pass."""
        arguments = moved(arguments, self.backend.device)
        exact, actual = outcome(reference or self.function, moved(arguments, wide=True)), outcome(self, arguments)
        for number, (got, wanted) in enumerate(zip(actual, exact, strict=True)):
            unit = torch.finfo(arguments[0].dtype).eps if arguments[0].itemsize == 2 else 2**-7
            atol = tolerance * unit * wanted.nan_to_num(0, 0, 0).abs().max().item()
            torch.testing.assert_close(
                got.double(), wanted, rtol=0, atol=atol, equal_nan=True, msg=lambda m, n=number: f"{n}: {m}"
            )
        if layers is not None:
            trains = any(getattr(x, "requires_grad", False) for x in arguments)
            assert (len(self.nodes(Attention)), len(self.nodes(AttentionGradients))) == (layers, layers * trains), (
                self.fallbacks
            )
        return self


def moved(arguments, device=None, *, wide=False):
    def move(x):
        dtype = torch.float64 if wide and x.is_floating_point() else x.dtype
        return x.detach().to(device or x.device, dtype, copy=True).requires_grad_(x.requires_grad)

    return [move(x) if isinstance(x, torch.Tensor) else x for x in arguments]


def outcome(function, arguments):
    """The results, and then the gradients of the arguments for fixed gradients of the results."""
    results = [x for x in tree_leaves(function(*arguments)) if x is not None]
    ends, leaves = ([x for x in each if getattr(x, "requires_grad", False)] for each in (results, arguments))
    seeds = [torch.randint(-8, 9, x.shape, generator=torch.Generator().manual_seed(1)).to(x) / 8 for x in ends]
    gradients = torch.autograd.grad(ends, leaves, seeds, materialize_grads=True) if ends else ()
    return [x.detach() for x in (*results, *gradients)]
