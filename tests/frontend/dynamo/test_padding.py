import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fusion  # noqa: F401 - it registers the back end
from fusion.frontend.dynamo.passes import padding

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


@pytest.mark.parametrize(
    ("tokens", "dtype", "padded"),
    [(8192, torch.bfloat16, True), (4, torch.bfloat16, False), (8192, torch.float32, False)],
)
def test_a_vocabulary_is_padded_only_where_that_pays(backend, tokens, dtype, padded):
    with torch._subclasses.FakeTensorMode():
        operands = torch.empty(tokens, 768, dtype=dtype), torch.empty(50257, 768, dtype=dtype)
        graph = torch.fx.experimental.proxy_tensor.make_fx(lambda x, w: x @ w.t())(*operands).graph
    padding.pad_matmuls(graph)
    (matmul,) = graph.find_nodes(op="call_function", target=torch.ops.aten.mm.default)
    assert matmul.meta["val"].shape == (tokens, 50304 if padded else 50257)
