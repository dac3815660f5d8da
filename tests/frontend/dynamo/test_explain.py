"""`fusion.explain` of PyTorch functions and modules."""

import copy
from dataclasses import astuple

import pytest
import torch
import torch.nn.functional as F
from frontend.dynamo.against_eager import compiled, explained, on_kernel_backends, trained

import fusion
from fusion.backends.emulator.kernel import EmulatedKernel

NO_TF32 = "tensor cores would round FP32, and torch does not allow TF32"


@torch.library.custom_op("explain_tests::halve", mutates_args=["x"])
def halve(x: torch.Tensor) -> None:
    x /= 2


def mlp(x, weight):
    for _ in range(3):
        x = F.gelu(x @ weight)
    return x.softmax(-1)


def test_it_describes_a_gpu_for_cpu_tensors():
    report = fusion.explain(lambda x, *, dim: (x * 2).softmax(dim), torch.randn(64, 256), dim=1, arch="sm_90")
    (kernel,) = report.kernels
    assert (report.backend, report.fallbacks) == ("cuda", ()) and "H100" in report.device
    assert (kernel.scheduler, kernel.bytes_moved) == ("inner", 2 * 64 * 256 * 4)
    assert "KERNEL(" in kernel.source


@on_kernel_backends
def test_it_names_each_fallback_and_says_why(backend):
    def mixture(x, pixels):
        y = (x @ x).t().sort().values.exp()
        halve(y)
        return torch.linalg.matrix_exp(y), pixels.float()

    report = explained(backend, mixture, torch.randn(4, 4), torch.ones(3, dtype=torch.uint16))
    assert [(each.op, each.reason) for each in report.fallbacks] == [
        ("aten.mm.default", NO_TF32),
        ("aten.sort.default", "sorting runs in ATen"),
        ("explain_tests.halve.default", "it is a custom op"),
        ("aten.linalg_matrix_exp.default", "no kernel is generated for this op"),
        ("aten._to_copy.default", "kernels do not compute with torch.uint16"),
    ]


def test_with_no_kernels_it_says_that_aten_runs_all():
    report = fusion.explain(lambda x: x.exp(), torch.randn(4), backend="aten")
    assert not report.kernels and ("exp", "the aten back end runs op by op") in map(astuple, report.fallbacks)


@on_kernel_backends
def test_it_leaves_arguments_buffers_and_the_generator_as_they_were(backend):
    class Counting(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = torch.nn.BatchNorm1d(4)

        def forward(self, x, nested):
            nested["steps"][0].add_(1)
            torch._dynamo.graph_break()
            outside_the_graph(nested["steps"][1], self.norm.running_var)
            return F.dropout(self.norm(x.mul_(2)), 0.5)

    outside_the_graph = torch.compiler.disable(lambda *tensors: [each.add_(1) for each in tensors])
    module, x = Counting().to(backend.device), torch.randn(8, 4, device=backend.device)
    nested = {"steps": [torch.zeros(2, device=backend.device) for _ in range(2)]}
    pending = (x * module.norm.weight).sum()
    before = copy.deepcopy((module.state_dict(), x, nested))
    torch.manual_seed(1)
    assert fusion.explain(module, x, nested, backend=backend.name).kernels
    drawn = torch.rand(4, device=backend.device)
    torch.manual_seed(1)
    assert torch.equal(drawn, torch.rand(4, device=backend.device))
    torch.testing.assert_close((module.state_dict(), x, nested), before, rtol=0, atol=0)
    pending.backward()


def test_it_runs_no_kernel(monkeypatch):
    monkeypatch.delattr(EmulatedKernel, "launch")
    assert fusion.explain(mlp, trained(4, 8), trained(8, 8), backend="emulator").kernels


@on_kernel_backends
def test_it_covers_graph_breaks_and_backward_passes(backend):
    def branching(x):
        y = x.erf()
        return y.lgamma() if y.sum() > 0 else y.sinh()

    report = explained(backend, branching, torch.rand(8, requires_grad=True))
    titles = [line for line in report.plan if not line.startswith(" ")]
    assert titles == ["forward graph 0:", "backward graph 1:", "forward graph 2:", "backward graph 3:"]
    assert "erf(" in report.graph and "lgamma(" in report.graph and "sinh(" not in report.graph
    assert [each.op for each in report.fallbacks] == ["aten.digamma.default"]


@on_kernel_backends
def test_it_reads_well(backend):
    lines = str(explained(backend, mlp, torch.randn(4, 8), torch.randn(8, 8))).splitlines()
    assert lines[0].startswith(f"Back end {backend.name} on ") and lines[0].endswith(": 3 kernels, 3 fallbacks")
    steps = [
        line.strip() for line in lines if line.startswith("    ") and line.split()[0] in ("region", "aten.mm.default")
    ]
    assert steps[1::2] == ["region 0:", "region 0 again", "region 1:"] and steps[::2] == ["aten.mm.default"] * 3
    assert lines[-2:] == ["Fallbacks", f"  aten.mm.default: {NO_TF32} (3 times)"]


@on_kernel_backends
def test_it_builds_the_kernels_that_a_call_then_uses(backend):
    def unusual(x):
        return (x.cosh() * 1.2345).sum(1)

    x = torch.randn(5, 33, device=backend.device)
    assert explained(backend, unusual, x) == explained(backend, unusual, x)
    before = fusion.stats()
    compiled(backend, unusual)(x)
    assert (fusion.stats().compiled, fusion.stats().disk_hits) == (before.compiled, before.disk_hits)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="an older Dynamo has one count for all back ends")
def test_it_does_not_use_up_dynamos_limit_on_recompiles():
    def double(x):
        return x * 2

    with torch._dynamo.config.patch(recompile_limit=2):
        for size in (2, 3, 4):
            assert fusion.explain(double, torch.ones(size), backend="aten").fallbacks
        assert torch.compile(double, backend="fusion", fullgraph=True)(torch.ones(2)).tolist() == [2, 2]


def test_an_error_in_the_function_reaches_the_caller_and_writes_are_undone():
    def failing(x):
        x.add_(1)
        if x.sum() > 0:
            raise ValueError("too large")

    with pytest.raises(ValueError, match="too large"):
        fusion.explain(failing, x := torch.zeros(3))
    assert not x.any()
