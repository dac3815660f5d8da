"""`scaled_mm`, `grouped_mm` and `cutlass_nvfp4_grouped_mm`."""

import functools

import pytest
import torch
from scaled import CUT, ENDS, dequantized, fp8, grouped, grouped_operands, nvfp4, offsets, scales, swizzled
from support import close

from fusion import DataType, FusionDefinition
from fusion.frontend.builder import ops

everywhere = pytest.mark.parametrize("backend", ["aten", "replay", "emulator", "cuda", "nvfuser"], indirect=True)
without_nvfuser = pytest.mark.parametrize("backend", ["aten", "emulator", "cuda"], indirect=True)

M, N, K = 40, 144, 272
E4M3, E5M2, E8M0 = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu


def record(fd, program, inputs, static_sizes=False):
    with fd:
        result = program(*(fd.from_pytorch(x, static_sizes) for x in inputs))
        fd.add_output(result[0] if isinstance(result, tuple) else result)
    return fd


def check(backend, program, inputs, expected, *, others=0, static_sizes=False):
    """With a ReLU after it, which must be in the product's kernel. `others` counts the kernels before that."""
    fd = record(backend.define(), lambda *handles: ops.relu(program(*handles)), backend.move_all(inputs), static_sizes)
    if backend.name in ("emulator", "cuda"):
        report = fd.explain(backend.move_all(inputs))
        *before, last = (each.scheduler for each in report.kernels)
        assert (last, "matmul" in before, report.fallbacks) == ("matmul", False, ()), str(report)
        assert len(before) <= others, str(report)
    (result,) = fd.execute(backend.move_all(inputs))
    close(result, expected.relu(), scale=expected.abs().max().item())
    return fd


def scaled_mm(*handles):
    result, block_scales, gamma = ops.scaled_mm(*handles, dtype=DataType.Float)
    assert block_scales is gamma is None
    return result


def grouped_mm(a, b, left, right, ends):
    return ops.grouped_mm(a, b, ends, left, right, dtype=DataType.Float)[0]


@everywhere
@pytest.mark.parametrize("shapes", [((), (1,)), ((M, 1), (1, N))], ids=["tensor", "row"])
def test_scales_for_all_of_k(backend, shapes):
    a, b, left, right = fp8(M, K, dtype=E5M2), fp8(N, K).T, *(scales(*shape) for shape in shapes)
    alpha, bias = torch.tensor(1.5), torch.randn(N, dtype=torch.bfloat16)
    check(backend, scaled_mm, [a, b, left, right, alpha, bias], a.double() @ b.double() * left * right * 1.5 + bias)


def block_scaled(height, width, m=M):
    a, b, left, right = fp8(m, K), fp8(N, K).T, scales(-(-m // height), 3), scales(3, -(-N // width))
    return [a, b, left, right], dequantized(a, left, height, 128) @ dequantized(b, right, 128, width)


@everywhere
def test_block_scales(backend):
    check(backend, scaled_mm, *block_scaled(1, 128), static_sizes=True)


@without_nvfuser
def test_sizes_at_run_time_tell_the_blocks(backend):
    fd = check(backend, scaled_mm, *block_scaled(1, 128, m=136), others=2)
    inputs, expected = block_scaled(128, 1, m=136)
    close(fd.execute(backend.move_all(inputs))[0], expected.relu(), scale=expected.max().item())


@without_nvfuser
def test_mxfp8(backend):
    a, b = fp8(M, 160), fp8(N, 160)
    left, right = ((2.0 ** torch.randint(-3, 3, (rows, 5))).to(E8M0) for rows in (M, N))
    expected = dequantized(a, left, 1, 32) @ dequantized(b, right, 1, 32).T
    check(backend, scaled_mm, [a, b.T, swizzled(left), swizzled(right)], expected, others=2)


@without_nvfuser
def test_nvfp4(backend):
    (a, left, a_values), (b, right, b_values) = nvfp4(M, 96), nvfp4(N, 96)
    inputs = [a, b.T, swizzled(left), swizzled(right), torch.tensor(0.3)]
    check(backend, scaled_mm, inputs, a_values @ b_values.T * inputs[-1], others=2)


def test_mxfp4():
    (a, left, a_values), (b, right, b_values) = (nvfp4(rows, 96, block=32, dtype=E8M0) for rows in (M, N))
    inputs = [a, b.T, swizzled(left), swizzled(right)]
    close(record(FusionDefinition(backend="aten"), scaled_mm, inputs).execute(inputs)[0], a_values @ b_values.T)


@everywhere
@pytest.mark.parametrize("cut", "mnk")
def test_groups_with_scales(backend, cut):
    a, b, left, right = grouped_operands(cut)
    if cut != "k":
        (left if cut == "m" else right.T)[ENDS[-1] :] = torch.nan
    inputs, expected = [a, b, left, right, offsets()], grouped(a, b, offsets(), left, right)
    fd = check(backend, grouped_mm, inputs, expected, others=4 * (cut == "k"))
    inputs[-1] = offsets((0, 64, 64, 65))
    close(fd.execute(backend.move_all(inputs))[0], grouped(a, b, inputs[-1], left, right).relu())


@pytest.mark.parametrize(
    ("backend", "cut"),
    [*((name, cut) for name in ("aten", "cuda") for cut in "mnk"), ("cpu", "m"), ("emulator", "m")],
    indirect=["backend"],
)
def test_groups_without_scales(backend, cut):
    a, b, *_ = grouped_operands(cut, lambda *shape: fp8(*shape, dtype=torch.bfloat16))
    fd = record(backend.define(), ops.grouped_mm, [a, b, offsets()])
    (result,) = backend.run(fd, [a, b, offsets()])
    assert result.dtype is torch.bfloat16
    close(result, grouped(a, b, offsets()))


def nvfp4_groups():
    starts, ends = [0, *ENDS[:-1]], offsets()
    (a, left, a_values), (b, right, b_values) = nvfp4(CUT, 32), nvfp4(len(ENDS), 24, 32)
    parts = [swizzled(left[start:end]) for start, end in zip(starts, ENDS)]
    alpha, sizes = scales(len(ENDS)), offsets([[end - start, 24, 32] for start, end in zip(starts, ENDS)])
    inputs = [a, b.mT, torch.cat(parts), torch.stack([*map(swizzled, right)]), alpha, sizes]
    expected = grouped(a_values, b_values.mT * alpha[:, None, None], ends)
    return [*inputs, offsets(starts), offsets((0, 128, 128, 256))], left, expected


@without_nvfuser
def test_nvfp4_groups(backend):
    inputs, _, expected = nvfp4_groups()
    check(backend, lambda *x: ops.cutlass_nvfp4_grouped_mm(*x, DataType.Float), inputs, expected, others=3)


def test_scales_may_be_swizzled_in_the_same_definition():
    def program(a, b, left, right, alpha, sizes, starts, scale_starts):
        left = ops.preprocess_grouped_matmul_input_sf(left, starts, scale_starts)
        return ops.cutlass_nvfp4_grouped_mm(a, b, left, right, alpha, sizes, starts, scale_starts)

    inputs, inputs[2], expected = nvfp4_groups()
    close(record(FusionDefinition(backend="aten"), program, inputs).execute(inputs)[0], expected)


def test_aten_runs_them_if_asked():
    a, b, left, right = grouped_operands("m")
    inputs = [a, b, left, right, offsets()]
    report = record(FusionDefinition(matmul="aten"), grouped_mm, inputs).explain(inputs, backend="cuda")
    assert [each.reason for each in report.fallbacks] == ['it runs in ATen, as matmul="aten" was asked for']


def test_fp32_groups_are_rounded_only_if_torch_allows_it(request):
    inputs = [*grouped_operands("m", torch.randn)[:2], offsets()]
    fd = record(FusionDefinition(), ops.grouped_mm, inputs)
    assert "TF32" in fd.explain(inputs, backend="cuda").fallbacks[0].reason
    settings = torch.backends.cuda.matmul
    request.addfinalizer(functools.partial(setattr, settings, "fp32_precision", settings.fp32_precision))
    settings.fp32_precision = "tf32"
    assert not fd.explain(inputs, backend="cuda").fallbacks


A, B, ONE, ENDS_4 = fp8(M, K), fp8(N, K).T, torch.tensor(1.0), offsets()
X, WEIGHTS = torch.ones(M, K), torch.ones(4, K, N)
EXPERTS = [A, fp8(4, N, K).mT, ENDS_4, scales(M, 1), scales(4, 1, N)]
NVFP4 = nvfp4_groups()[0]


def with_option(op, **option):
    return lambda *handles: op(*handles, **option)


ERRORS = [
    (ops.scaled_mm, [X, B, ONE, ONE], "mat1 must be Float8_e4m3fn or .*, but is Float"),
    (ops.scaled_mm, [NVFP4[0], B, ONE, ONE], "mat2 must be Float4_e2m1fn"),
    (ops.scaled_mm, [A[None], B, ONE, ONE], "mat1 must have rank 2, but has rank 3"),
    (ops.scaled_mm, [A, B[:16], ONE, ONE], "input 1 has size 16 in dim 0"),
    (ops.scaled_mm, [A, B, ONE, ONE.half()], "scale2 must be Float, but is Half"),
    (ops.scaled_mm, [A, B, scales(M), ONE], "scale1 has size 40 in dim 0, but it must be 1"),
    (ops.scaled_mm, [A, B, scales(M, 1), scales(1, 9)], "scale2 has size 9 in dim 1, but it must be 144"),
    (ops.scaled_mm, [A, B, scales(M, 2), scales(3, 2)], "scale1 has size 2 along K, but K = 272 has 3 blocks"),
    (ops.scaled_mm, [A, B, scales(M, 3), scales(3, 5)], "scale2 has 5 scales for 144 rows or columns"),
    (ops.scaled_mm, [A, B, *[scales(M, 9).to(E8M0)] * 2], "scale1 is 40 x 9, but swizzled .* padded to 128 x 12"),
    (ops.scaled_mm, [A, B, ONE, ONE, scales(2)], "alpha has size 2 in dim 0"),
    (ops.scaled_mm, [A, B, ONE, ONE, ONE, scales(M)], "bias has size 40 in dim 0, but it must be 144"),
    (ops.scaled_mm, [A, B, ONE, ONE, ONE, scales(N), ONE], "beta is not supported"),
    (with_option(ops.scaled_mm, dtype=DataType.Int), [A, B, ONE, ONE], "dtype must be .*, but is Int"),
    (with_option(ops.scaled_mm, output_gamma=True), [A, B, ONE, ONE], "output_gamma is not supported"),
    (with_option(ops.grouped_mm, output_block_scale_size=16), EXPERTS, "output_block_scale_size must be 0"),
    (ops.grouped_mm, [WEIGHTS.mT, WEIGHTS, ENDS_4], "both 3-d"),
    (ops.grouped_mm, [X, WEIGHTS.half(), ENDS_4], "mat2 must be Float, but is Half"),
    (ops.grouped_mm, [X, WEIGHTS, ENDS_4.long()], "offsets must be Int32, but is Int"),
    (ops.grouped_mm, [X, WEIGHTS, ENDS_4[:3]], "input 2 has size 3 in dim 0"),
    (ops.grouped_mm, EXPERTS[:3], "mat1 must be BFloat16 or Half or Float"),
    (ops.grouped_mm, EXPERTS[:4], "scale1 and scale2 must be given together"),
    (ops.grouped_mm, [*EXPERTS[:4], scales(1, N)], "scale2 must have rank 3, but has rank 2"),
    (ops.grouped_mm, [*EXPERTS[:4], scales(4, 2, N)], "scale2 has size 2 in dim 1, but it must be 1"),
    (ops.cutlass_nvfp4_grouped_mm, [A, *NVFP4[1:]], "mat1 must be Float4_e2m1fn"),
    (ops.cutlass_nvfp4_grouped_mm, [*NVFP4[:4], scales(3), *NVFP4[5:]], "alpha has size 3 in dim 0, but it must be 4"),
    (ops.cutlass_nvfp4_grouped_mm, [*NVFP4[:2], NVFP4[2][:200], *NVFP4[3:]], "scale1 is 200 x 4"),
]


@pytest.mark.parametrize(("op", "inputs", "message"), ERRORS, ids=[message for *_, message in ERRORS])
def test_errors(op, inputs, message):
    with pytest.raises(RuntimeError, match=message):
        record(FusionDefinition(backend="aten"), op, inputs).execute(inputs)


def test_grouped_mm_refuses_alpha_when_run():
    fd = record(FusionDefinition(), ops.grouped_mm, [*EXPERTS, ONE])
    with pytest.raises(RuntimeError, match="grouped_mm: alpha is not supported"):
        fd.execute([*EXPERTS, ONE])


@pytest.mark.parametrize(
    ("backend", "cut"), [*(("aten", cut) for cut in "mnk"), ("cpu", "m"), ("emulator", "m")], indirect=["backend"]
)
def test_offsets_that_describe_no_groups_are_refused(backend, cut):
    a, b, *_ = grouped_operands(cut, lambda *shape: fp8(*shape, dtype=torch.bfloat16))
    fd = record(backend.define(), ops.grouped_mm, [a, b, offsets()])
    for ends in ((50, 20, 90, 96), (-1, 5, 75, 90), (5, 5, 75, CUT + 1), (5, 5, 96, 0)):
        with pytest.raises(RuntimeError, match="offsets of groups must not be negative, decrease, or exceed"):
            fd.execute([a, b, offsets(ends)])


@pytest.mark.parametrize("starts", [(0, 5, 4, 75), (85, 5, 5, 75), (0, 5, 5, 82)], ids=["overlap", "order", "beyond"])
def test_nvfp4_groups_must_follow_each_other(starts):
    inputs = [*NVFP4[:6], offsets(starts), NVFP4[7]]
    with pytest.raises(RuntimeError, match="must give groups that come in order"):
        record(FusionDefinition(backend="aten"), ops.cutlass_nvfp4_grouped_mm, inputs).execute(inputs)


@pytest.mark.parametrize("backend", ["aten", "cpu"], indirect=True)
def test_regrouped_scales_are_never_dropped(backend):
    inputs = [scales(40, 4).to(E4M3), offsets((0, 30)), offsets((0, 128))]
    fd = record(backend.define(), ops.preprocess_grouped_matmul_input_sf, inputs)
    for starts, new_starts in (((30, 0), (0, 128)), ((0, 41), (0, 128)), ((0, 30), (0, 29)), ((0, 30), (0, 290))):
        with pytest.raises(RuntimeError, match="must leave each group its own room"):
            fd.execute([inputs[0], offsets(starts), offsets(new_starts)])
