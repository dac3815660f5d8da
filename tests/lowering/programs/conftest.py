import pytest
import torch
from lowering.programs.matmuls import define, working_kernels
from support import close, nvrtc_arch


@pytest.fixture
def tf32():
    before, torch.backends.cuda.matmul.fp32_precision = torch.backends.cuda.matmul.fp32_precision, "tf32"
    yield
    torch.backends.cuda.matmul.fp32_precision = before


@pytest.fixture
def check(backend):
    """Runs a case against FP64, as one matmul kernel that neither spills nor serialises, and gives that kernel."""
    from fusion.backends.cuda import nvrtc

    def run(case, inputs, kernels=("matmul",), **options):
        fd, moved = define(case.program, inputs, backend.name, **options), backend.move_all(inputs)
        report = fd.explain(moved)
        found = working_kernels(report)
        assert (tuple(each.scheduler for each in found), report.fallbacks) == (kernels, ()), str(report)
        kernel = found[kernels.index("matmul")]
        usage = nvrtc.resource_usage(kernel.source, nvrtc_arch())
        assert (usage.spill_bytes, usage.serializes_wgmma) == (0, False), kernel.schedule
        expected = case.reference(*(x.double() if x.is_floating_point() else x for x in inputs))
        for actual, wanted in zip(fd.execute(moved), expected, strict=True):
            close(actual, wanted, scale=8)
        return kernel

    return run
