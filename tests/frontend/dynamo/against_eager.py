"""Runs a function through `torch.compile` and in eager, and compares all that a caller could see."""

import contextlib

import pytest
import torch
from torch.utils._pytree import tree_leaves

import fusion

on_kernel_backends = pytest.mark.parametrize("backend", ["emulator", "cuda"], indirect=True)
on_all_backends = pytest.mark.parametrize("backend", ["aten", "cpu", "emulator", "cuda"], indirect=True)


def compiled(backend, function, *, fullgraph=True, matmul="auto", **settings):
    options = {"backend": backend.name, "strict": True, "matmul": matmul}
    return torch.compile(function, backend="fusion", options=options, fullgraph=fullgraph, **settings)


def explained(backend, function, *arguments):
    return fusion.explain(function, *copies(arguments, backend.device), backend=backend.name)


def check(backend, function, *arguments, **settings):
    """Returns what the compiled function does."""
    return agree(backend, compiled(backend, function, **settings), function, *arguments)


def agree(backend, ours, eager, *arguments):
    """Compares the results, the arguments afterwards, which of all those share memory, and the gradients."""
    given, reference = copies(arguments, backend.device), copies(arguments, backend.device)
    results = ours(*given)
    actual, expected = tree_leaves((results, given)), tree_leaves((eager(*reference), reference))
    for pair in zip(actual, expected, strict=True):
        same(*pair)
    assert sharing(actual) == sharing(expected)
    for pair in zip(gradients(actual, given), gradients(expected, reference), strict=True):
        torch.testing.assert_close(*pair, **tolerance(pair[1]))
    return results


def same(actual, expected):
    if not isinstance(expected, torch.Tensor):
        assert type(actual) is type(expected) and actual == pytest.approx(expected)
        return
    torch.testing.assert_close(actual, expected, equal_nan=True, **tolerance(expected))
    assert actual.requires_grad == expected.requires_grad
    if expected.layout is torch.strided:
        assert strides(actual) == strides(expected)


def tolerance(x):
    steps = {torch.float32: 2e-5, torch.bfloat16: 2e-2, torch.float16: 3e-3}
    return dict.fromkeys(("rtol", "atol"), steps[x.dtype]) if x is not None and x.dtype in steps else {}


def strides(x):
    """Those that place an element. For the others, eager's kernels and torch's own tracing disagree."""
    return [stride for size, stride in zip(x.shape, x.stride()) if size > 1 and x.numel()]


def sharing(values):
    """For each tensor, the first that has its memory, and how far from that one it starts."""
    tensors = [x for x in values if isinstance(x, torch.Tensor) and x.layout is torch.strided and x.numel()]
    memory = [x.untyped_storage().data_ptr() for x in tensors]
    return [(first := memory.index(each), x.data_ptr() - tensors[first].data_ptr()) for x, each in zip(tensors, memory)]


def gradients(values, arguments):
    leaves = [x for x in arguments if isinstance(x, torch.Tensor) and x.requires_grad]
    results = [x for x in values if isinstance(x, torch.Tensor) and x.grad_fn is not None]
    if not (leaves and results):
        return []
    generator = torch.Generator().manual_seed(1)
    weights = [torch.randn(x.shape, generator=generator).to(x) for x in results]
    return torch.autograd.grad(results, leaves, weights, allow_unused=True)


def copies(arguments, device):
    """With the same layouts and flags. Those that share memory still do, and one that is given twice still is."""
    storages, made = {}, {}

    def copy(x):
        storage = x.untyped_storage()
        storage = storages.setdefault(storage.data_ptr(), storage.clone().to(device=device))
        with torch.inference_mode(x.is_inference()):
            y = torch.empty(0, dtype=x.dtype, device=device).set_(storage, x.storage_offset(), x.shape, x.stride())
            y = y.conj() if x.is_conj() else torch._neg_view(y) if x.is_neg() else y
        is_parameter = isinstance(x, torch.nn.Parameter)
        return torch.nn.Parameter(y) if is_parameter else y.requires_grad_() if x.requires_grad else y

    return [made.setdefault(id(x), copy(x)) if isinstance(x, torch.Tensor) else x for x in arguments]


@contextlib.contextmanager
def usual_kernels():
    """Turns deterministic algorithms off, as torch's deterministic scatters refuse 0-d tensors on a GPU."""
    before = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(False)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before[0], warn_only=before[1])


def trained(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, requires_grad=True)
