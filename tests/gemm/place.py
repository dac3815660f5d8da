"""Operands, poisoned outputs and checks for the functions of `fusion.gemm`."""

import pytest
import torch
from quantized import E2M1_VALUES, exponent_words
from support import close, target_gpu

import fusion
import fusion.gemm as deep_gemm

GUARD = -72.0


def spread(scales, block, shape):
    return scales.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)[..., : shape[-2], : shape[-1]]


class Place:
    """Makes tensors for one back end, and calls functions on it."""

    def __init__(self, backend):
        self.backend, self.device = backend, backend.device
        self.has_kernels = backend.name in ("emulator", "cuda")
        self._buffers = []

    @property
    def insists_on_kernels(self):
        return self.has_kernels and target_gpu().has_wgmma

    def operand(self, *shape, dtype=torch.bfloat16):
        """Normal values, in rows that NaNs pad to a multiple of 16 bytes."""
        step = 16 // dtype.itemsize
        padded = torch.full((*shape[:-1], -(-shape[-1] // step) * step), torch.nan)
        padded[..., : shape[-1]].normal_()
        return padded.to(self.device, dtype)[..., : shape[-1]]

    def scaled(self, *shape, block=(1, 128), dtype=torch.float8_e4m3fn, packed=False, is_transposed=False):
        """A pair `(data, scales)` with blocks in the last two dims, and the FP64 values that it stands for.

        The data is from the FP4 grid, whose sums tensor cores get exactly. `is_transposed` stores it by columns.
        """
        codes = torch.randint(16, shape)
        scales = 4 ** torch.rand(*shape[:-2], *(-(-size // side) for size, side in zip(shape[-2:], block))) / 8
        scales = 2 ** scales.log2().round() if packed else scales
        values = E2M1_VALUES[codes].double() * spread(scales, block, shape)
        if packed:
            scales = exponent_words(spread(scales, (block[0], 1), (shape[-2], scales.size(-1))), fill=255)
        codes = codes.mT if is_transposed else codes
        if dtype is torch.int8:
            data = (codes[..., 0::2] + 16 * codes[..., 1::2]).to(self.device, dtype).contiguous()
        else:
            data = self.operand(*codes.shape, dtype=dtype).copy_(E2M1_VALUES[codes])
        return (data.mT if is_transposed else data, scales.to(self.device)), values.to(self.device)

    def indices(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def output(self, *shape, dtype=torch.float32, margin=8):
        """NaNs, with guards before and after each row and all around. A margin of 0 makes it contiguous."""
        buffer = torch.full((shape[0] + 16, *shape[1:-1], *[shape[-1] + 2 * margin] * (len(shape) > 1)), GUARD)
        buffer = buffer.to(self.device, dtype)
        inside = buffer[8:-8] if len(shape) == 1 else buffer[8:-8, ..., margin : margin + shape[-1]]
        self._buffers.append((buffer, inside))
        return inside.fill_(torch.nan)

    def call(self, function, *args, matmuls=1, **kwargs):
        """Where there are kernels, `matmuls` GEMMs must do the multiplying, with nothing left to ATen."""
        if self.has_kernels and matmuls:
            with deep_gemm.backend("cuda"):  # NVRTC must accept what the emulator runs.
                report = deep_gemm.explain(function, *args, **kwargs)
            assert not report.fallbacks, report
            assert sum(kernel.jobs for kernel in report.kernels if kernel.scheduler == "matmul") == matmuls, report
            has_bf16_copy = any("allocate bfloat16" in line for line in report.plan)
            assert not (has_bf16_copy and "fp8" in function.__name__), report
        result = function(*args, **kwargs)
        assert (result is None) == ("logits" not in function.__name__)
        self.expect_guards()
        return result

    def expect_guards(self):
        for buffer, inside in self._buffers:
            outside = buffer.float().clone()
            outside.as_strided(inside.shape, inside.stride(), inside.storage_offset()).fill_(GUARD)
            assert (outside == GUARD).all(), "something was written outside an output"

    def expect_sum(self, actual, expected, terms):
        close(actual, expected, scale=max(terms, 1) ** 0.5)

    def expect_quantized(self, pair, expected, terms=0):
        """The scales follow the formula, and each value is within half a step of E4M3, beside the error of a sum."""
        data, scales = (x.double() for x in pair)
        padded = torch.nn.functional.pad(expected, (0, -expected.size(-1) % 128))
        amax = padded.unflatten(-1, (-1, 128)).abs().amax(-1)
        summed, each = 4e-6 * terms**0.5, spread(scales, (1, 128), data.shape)
        torch.testing.assert_close(scales, amax.clamp(min=1e-4) / 448, rtol=1e-4, atol=summed / 448)
        assert ((data * each - expected).abs() <= 0.0626 * expected.abs() + 2e-3 * each + summed).all()

    def builds(self):
        return fusion.stats().compiled + fusion.stats().disk_hits

    def replays(self, function, *args, **kwargs):
        """A function that replays the call from a CUDA graph, and gives what it returned."""
        function(*args, **kwargs)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = function(*args, **kwargs)
        return lambda: (graph.replay(), result)[1]

    def refuses(self, message, function, *args, **kwargs):
        given = [x for each in args for x in (each if isinstance(each, tuple) else (each,))]
        tensors = [x for x in given if isinstance(x, torch.Tensor) and x.layout is torch.strided and not x.is_meta]
        before = [x.clone() for x in tensors]
        with pytest.raises(RuntimeError, match=message):
            function(*args, **kwargs)
        for x, old in zip(tensors, before):
            torch.testing.assert_close(x.double(), old.double(), rtol=0, atol=0, equal_nan=True)
