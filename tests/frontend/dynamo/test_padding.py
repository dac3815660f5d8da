import pytest
import torch
from support import long
from torch.utils._python_dispatch import TorchDispatchMode

import fusion  # noqa: F401 - it registers the back end
from fusion.frontend.dynamo.passes import padding
from fusion.frontend.dynamo.reporting import watching

pytestmark = pytest.mark.parametrize("backend", ["emulator", "cuda"], indirect=True)


class Matmuls(TorchDispatchMode):
    """Notes the operands of each matmul that a compiled function makes."""

    def __init__(self):
        super().__init__()
        self.operands = []

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.overloadpacket.__name__ in ("mm", "addmm", "bmm", "baddbmm"):
            self.operands += args[-2:]
        return op(*args, **kwargs or {})

    @property
    def are_aligned(self):
        return all(stride == 1 or stride % 8 == 0 for each in self.operands for stride in each.stride())


def compiled(function, backend):
    options = {"backend": backend.name, "strict": True, "matmul": "aten"}
    return torch.compile(function, backend="fusion", options=options, fullgraph=True)


def small_integers(backend, *shape):
    """Their matmuls are exact, whatever the order of the additions."""
    return torch.randint(-1, 2, shape).to(backend.device, torch.bfloat16).requires_grad_()


def results(function, operands):
    output = function(*operands)
    return output, *torch.autograd.grad(output, operands, torch.ones_like(output).tril())


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (torch.nn.functional.linear, [(2, 12, 16), (37, 16), (37,)]),
        (lambda a, b, c: torch.addmm(c, a.t(), b, alpha=2, beta=3), [(13, 21), (13, 19), (21, 1)]),
        (lambda a, b, c: c.baddbmm(a, b.mT, alpha=2), [(3, 11, 21), (3, 13, 21), (3, 1, 13)]),
        (lambda a, b: a @ b.mT, [(3, 11, 21), (3, 13, 21)]),
    ],
)
def test_padded_matmuls_have_eagers_values_and_strides(backend, monkeypatch, function, shapes):
    monkeypatch.setattr(padding, "LAUNCH_BYTES", -float("inf"))
    operands = [small_integers(backend, *shape) for shape in shapes]
    ours = compiled(function, backend)
    torch.testing.assert_close(results(ours, operands), results(function, operands), rtol=0, atol=0, check_stride=True)
    with Matmuls() as matmuls:
        results(ours, operands)
    assert len(matmuls.operands) == 6
    assert matmuls.are_aligned


@pytest.mark.parametrize("columns", [3073, *map(long, [3074, 3127, 3135, 3180])])
def test_a_misaligned_result_and_its_gradient_are_not_copied(backend, monkeypatch, columns):
    monkeypatch.setattr(padding, "LAUNCH_BYTES", -float("inf"))
    function, operands = torch.nn.functional.linear, [small_integers(backend, *x) for x in ((2, 64, 8), (columns, 8))]
    gradient = small_integers(backend, 2, 64, columns).detach() * (torch.rand(columns) < 0.5).to(backend.device)
    with watching() as graphs:
        outputs = [each(*operands) for each in (compiled(function, backend), function)]
        ours, eager = ((x, *torch.autograd.grad(x, operands, gradient)) for x in outputs)
    torch.testing.assert_close(ours, eager, rtol=0, atol=0, check_stride=True)
    assert all(x.numel.value < gradient.numel() for _, graph in graphs for each in graph.regions for x in each.results)


@pytest.mark.parametrize(
    ("tokens", "dtype", "padded"),
    [(8192, torch.bfloat16, True), (4, torch.bfloat16, False), (8192, torch.float32, False)],
)
def test_a_vocabulary_is_padded_only_where_that_pays(backend, tokens, dtype, padded):
    with torch._subclasses.FakeTensorMode():
        operands = torch.empty(tokens, 768, dtype=dtype), torch.empty(50257, 768, dtype=dtype)
        graph = torch.fx.experimental.proxy_tensor.make_fx(lambda x, w: (x @ w.t()).float())(*operands).graph
    padding.pad_matmuls(graph)
    (matmul,) = graph.find_nodes(op="call_function", target=torch.ops.aten.mm.default)
    assert matmul.meta["val"].shape == (tokens, 50304 if padded else 50257)
