"""FP4 tensors, and the block-quantise ops."""

import pytest
import torch
from quantized import (
    E4M3,
    awkward,
    block_amax,
    from_e2m1,
    identical,
    power_above,
    spread,
    swizzled_place,
    to_e2m1,
    to_e4m3,
    to_nvfp4,
)

from fusion import DataType, FusionDefinition, ops

FP4, PAIRS = DataType.Float4_e2m1fn, torch.float4_e2m1fn_x2

everywhere = pytest.mark.parametrize("backend", ["aten", "cpu", "emulator", "cuda"], indirect=True)
on_a_gpu_and_in_aten = pytest.mark.parametrize("backend", ["aten", "emulator", "cuda"], indirect=True)


def run(backend, build, *inputs, kernels=None):
    """The outputs are left where they are, as a copy would lose the padding of their storage."""
    inputs = backend.move_all(inputs)
    with backend.define() as fd:
        for output in build(*map(fd.from_pytorch, inputs)):
            fd.add_output(output)
    if kernels and backend.name in ("emulator", "cuda"):
        assert len(fd.explain(inputs, backend="cuda").kernels) == kernels
    return backend.execute(fd, inputs)


def as_bytes(x):
    return x.view(torch.uint8).cpu()


def storage(x):
    return torch.empty(0, dtype=torch.uint8, device=x.device).set_(x.untyped_storage()).cpu()


@everywhere
def test_casts_to_and_from_fp4(backend):
    ties = torch.arange(-28, 28) / 4
    x = torch.cat([torch.stack([ties.nextafter(ties + step) for step in (0, 1, -1)]), awkward(5, 56, torch.float32)])
    pairs = torch.arange(256, dtype=torch.uint8).view(8, 32)

    def build(x, columns):
        narrow = ops.cast(x, FP4)
        assert narrow.dtype() is columns.dtype() is FP4
        return narrow, ops.cast(narrow, DataType.Half), ops.cast(columns, DataType.BFloat16), ops.set(columns)

    packed, rounded, widened, copied = run(backend, build, x, pairs.view(PAIRS).T)
    assert packed.dtype == copied.dtype == PAIRS
    identical(as_bytes(packed), to_e2m1(x))
    identical(rounded, from_e2m1(to_e2m1(x)).half())
    identical(widened, from_e2m1(pairs).T.bfloat16())
    identical(as_bytes(copied), pairs.T)
    assert widened.T.is_contiguous() and copied.T.is_contiguous()


@on_a_gpu_and_in_aten
def test_fp4_sizes_count_elements(backend):
    """A slice may start inside a byte, and an in-place write packs as its target does."""
    with backend.define() as fd:
        x, target = fd.define_tensor([3, 8], dtype=FP4), fd.define_tensor([-1, 4], dtype=DataType.Float4_e2m1fn_x2)
        assert str(x) == "Float4_e2m1fn[3, 8]" and str(target.size(1)) == "Index(8)"
        fd.add_output(ops.pad(ops.slice(x, [0, 1], [3, 8]), [0, 1]), target)
    given = torch.randint(256, (2, 3, 4), dtype=torch.uint8)
    x, target = backend.move_all([each.clone().view(PAIRS) for each in given])
    assert backend.execute(fd, [x, target]) == []
    identical(from_e2m1(as_bytes(target)), torch.nn.functional.pad(from_e2m1(given[0])[:, 1:], (0, 1)))
    with pytest.raises(RuntimeError, match=r"input 0 has dtype torch\.uint8, but torch\.float4_e2m1fn_x2 was declared"):
        fd.execute([x.view(torch.uint8), target])


@everywhere
def test_nvfp4(backend):
    x, factor = awkward(10, 96), torch.tensor(3.0)
    q, s = run(backend, ops.nv_block_quantize, x.view(2, 5, 96), factor, kernels=1)
    values, scales = to_nvfp4(x, factor)
    identical(as_bytes(q), values.view(2, 5, -1))
    identical(s, scales.view(2, 5, -1))
    assert q.dtype == PAIRS and not values[0].any()


@everywhere
def test_mxfp8(backend):
    x = awkward(9, 96, torch.float32)
    x[4, :64] = 448 * 2.0**-127 * torch.tensor([1, 1.01]).repeat_interleave(32)
    q, s = run(backend, lambda x: ops.nv_block_quantize(x, None, False, 32, DataType.Float8_e4m3fn), x, kernels=1)
    amax = block_amax(x, 1, 32)
    scales = power_above(amax / 448, least=-127).where(~amax.isnan(), torch.nan)
    assert s.dtype == torch.float8_e8m0fnu and as_bytes(s)[4, :2].tolist() == [0, 1]
    identical(s.float(), scales)
    identical(q, to_e4m3(x / spread(scales, 1, 32, x.shape)))


@on_a_gpu_and_in_aten
def test_swizzled_scales_have_padded_storage(backend):
    x = awkward(130, 80).nan_to_num(1)
    _, s = run(backend, lambda x: ops.nv_block_quantize(x, swizzle_block_scales=True), x)
    expected = torch.zeros(256 * 8, dtype=torch.uint8)
    expected[swizzled_place(torch.arange(130)[:, None], torch.arange(5), 5)] = as_bytes(to_nvfp4(x, 1)[1])
    assert s.shape == (130, 5) and s.dtype == E4M3
    identical(storage(s), expected)


@on_a_gpu_and_in_aten
def test_grouped_scales(backend):
    """The second group is empty."""
    x, offsets = awkward(140, 48).nan_to_num(1), torch.tensor([[0, 130, 130], [0, 256, 256]], dtype=torch.int32)
    q, s = run(backend, ops.nv_grouped_block_quantize, x, *offsets)
    values, scales = to_nvfp4(x, 1)
    rows = torch.cat([torch.arange(130), torch.arange(256, 266)])
    expected = torch.zeros(640 * 4, dtype=torch.uint8)
    expected[swizzled_place(rows[:, None], torch.arange(3), 3)] = as_bytes(scales)
    identical(as_bytes(q), values)
    assert s.shape == (140, 3)
    identical(storage(s), expected)


def test_what_is_refused():
    mx = {"block_size": 32, "dtype": DataType.Float8_e4m3fn}
    with FusionDefinition() as fd:
        x, ragged, factor = fd.define_tensor([4, 64]), fd.define_tensor([3, 7]), fd.define_tensor([])
        narrow, offsets = ops.cast(x, FP4), fd.define_tensor([2], dtype=DataType.Int32)
        for message, record in {
            "block_size must be 16 for Float4_e2m1fn, but is 32": lambda: ops.nv_block_quantize(x, block_size=32),
            "dtype must be Float4_e2m1fn or Float8_e4m3fn": lambda: ops.nv_block_quantize(x, dtype=DataType.Half),
            "size 7, which is no multiple of 16": lambda: ops.nv_block_quantize(ragged),
            "must be Float, Half or BFloat16": lambda: ops.nv_block_quantize(narrow),
            "global_scale must be a 0-d Float": lambda: ops.nv_block_quantize(x, x),
            "has a global scale": lambda: ops.nv_block_quantize(x, factor, **mx),
            "has swizzled scales": lambda: ops.nv_block_quantize(x, None, True, **mx),
            "swizzled scales are a matrix": lambda: ops.nv_block_quantize(ops.reshape(x, [256]), None, True),
            "must be a vector of integers": lambda: ops.preprocess_grouped_matmul_input_sf(x, offsets, x),
            "dim 1 has the odd size 3": lambda: fd.define_tensor([4, 3], dtype=FP4),
            "dim 1 has the odd size 7": lambda: fd.add_output(ops.cast(ragged, FP4)),
            "no cast from Float4_e2m1fn to Int": lambda: ops.cast(narrow, DataType.Int),
            "only to Float4_e2m1fn": lambda: ops.cast(x, DataType.Float4_e2m1fn_x2),
            "only an input, a cast or a quantisation": lambda: ops.full([2], 0.0, FP4),
            "which only the scaled matmuls take": lambda: ops.linear(narrow, narrow),
            "the only scalar that fills": lambda: ops.pad(narrow, [1, 1], fd.define_scalar(0.3)),
        }.items():
            with pytest.raises(RuntimeError, match=message):
                record()


def test_a_run_time_length_must_hold_whole_blocks():
    with FusionDefinition(backend="aten") as fd:
        fd.add_output(ops.nv_block_quantize(fd.define_tensor([-1]))[0])
    with pytest.raises(RuntimeError, match="nv_block_quantize: the last dim has size 24, which is no multiple of 16"):
        fd.execute([torch.ones(24)])
