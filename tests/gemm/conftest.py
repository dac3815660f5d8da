import pytest
import torch
from support import close

import fusion.gemm as deep_gemm

GUARD = -77.0


class Place:
    """Makes tensors for one back end, and calls functions on it."""

    def __init__(self, backend):
        self.backend, self.device = backend, backend.device
        on_hopper = backend.name == "cuda" and torch.cuda.get_device_capability() == (9, 0)
        self.has_kernels = backend.name == "emulator" or on_hopper
        self._buffers = []

    def operand(self, *shape, dtype=torch.bfloat16):
        """Normal values, in rows that NaNs pad to a multiple of 16 bytes."""
        step = 16 // dtype.itemsize
        padded = torch.full((*shape[:-1], -(-shape[-1] // step) * step), torch.nan)
        padded[..., : shape[-1]].normal_()
        return padded.to(self.device, dtype)[..., : shape[-1]]

    def output(self, *shape, dtype=torch.float32, margin=8):
        """NaNs, with guards before and after each row and all around. A margin of 0 makes it contiguous."""
        buffer = torch.full((shape[0] + 16, *shape[1:-1], *[shape[-1] + 2 * margin] * (len(shape) > 1)), GUARD)
        buffer = buffer.to(self.device, dtype)
        inside = buffer[8:-8] if len(shape) == 1 else buffer[8:-8, ..., margin : margin + shape[-1]]
        self._buffers.append((buffer, inside))
        return inside.fill_(torch.nan)

    def call(self, function, *args, matmuls=1, **kwargs):
        """Where there are kernels, `matmuls` of them must do the multiplying, with nothing left to ATen."""
        if self.has_kernels and matmuls:
            with deep_gemm.backend("cuda"):  # NVRTC must accept what the emulator runs.
                report = deep_gemm.explain(function, *args, **kwargs)
            assert not report.fallbacks, report
            assert [kernel.scheduler for kernel in report.kernels].count("matmul") == matmuls, report
        assert function(*args, **kwargs) is None
        for buffer, inside in self._buffers:
            outside = buffer.clone()
            outside.as_strided(inside.shape, inside.stride(), inside.storage_offset()).fill_(GUARD)
            assert (outside == GUARD).all(), "something was written outside an output"

    def expect_sum(self, actual, expected, terms):
        close(actual, expected, scale=max(terms, 1) ** 0.5)

    def refuses(self, message, function, *args, **kwargs):
        tensors = [x for x in args if isinstance(x, torch.Tensor) and x.layout is torch.strided and not x.is_meta]
        before = [x.clone() for x in tensors]
        with pytest.raises(RuntimeError, match=message):
            function(*args, **kwargs)
        for x, old in zip(tensors, before):
            torch.testing.assert_close(x.double(), old.double(), rtol=0, atol=0, equal_nan=True)


@pytest.fixture
def place(backend):
    with deep_gemm.backend(backend.name):
        yield Place(backend)
    deep_gemm.set_num_sms(0)
    deep_gemm.set_tc_util(0)
