import itertools

import pytest
import torch
from support import target_gpu

import fusion.gemm as deep_gemm
from fusion.gemm.utils import align

everywhere = pytest.mark.parametrize("backend", ["cpu", "emulator", "cuda"], indirect=True)
in_kernels = pytest.mark.parametrize("backend", ["emulator", "cuda"], indirect=True)
op_by_op = pytest.mark.parametrize("backend", ["aten", "cuda"], indirect=True)

M, N = 72, 40
KS = (256, 0, 128)
NT, TN = deep_gemm.k_grouped_fp8_gemm_nt_contiguous, deep_gemm.k_grouped_fp8_gemm_tn_contiguous
BF16_TN = deep_gemm.k_grouped_bf16_gemm_tn_contiguous


def operands(place, function, ks, gk=128, packed=False):
    """`a`, `b`, and each group's matmul in FP64. NaNs pad each group to the alignment."""
    alignment = deep_gemm.get_mk_alignment_for_contiguous_layout()

    def stacked(parts):
        padded = (
            torch.nn.functional.pad(x.float(), (0, align(k, alignment) - k), value=torch.nan) for x, k in zip(parts, ks)
        )
        return torch.cat([x.T for x in padded]).to(parts[0].dtype)

    def operand(width):
        if function is BF16_TN:
            parts = [place.operand(width, k) for k in ks]
            return stacked(parts), [x.double() for x in parts]
        pairs, values = zip(*(place.scaled(width, k, block=(1, gk), packed=packed) for k in ks))
        data, scales = zip(*pairs)
        if function is NT:
            return (torch.cat([x.flatten() for x in data]), torch.cat(scales, 1)), values
        return (stacked(data), torch.cat([x.T for x in scales])), values

    (a, xs), (b, ys) = operand(M), operand(N)
    return a, b, torch.stack([x @ y.T for x, y in zip(xs, ys)])


def output(place, ks=KS):
    return place.output(len(ks), M, N, margin=0)


each_function = pytest.mark.parametrize("function", [NT, TN, BF16_TN], ids=["nt", "tn", "bf16"])


@everywhere
@each_function
def test_accumulation_and_new_sizes_compile_nothing(place, function):
    counts = []
    # The second total is in another size class, for which only Hopper happens to choose the same tiles.
    for ks in (KS, (0, 128, 384 if target_gpu().has_wgmma else 256)):
        (a, b, products), d = operands(place, function, ks), output(place).normal_()
        expected = d + products
        place.call(function, a, b, d, list(ks), place.indices(ks), d)
        place.expect_sum(d, expected, max(ks))
        counts.append(place.builds())
    assert len(set(counts)) == 1


@op_by_op
@each_function
@pytest.mark.parametrize("ks", [KS, (128,), (0, 0)], ids=str)
def test_c_may_be_separate_or_missing(place, function, ks):
    (a, b, products), c = operands(place, function, ks), output(place, ks).normal_()
    for addend, expected in ((None, products), (c, c + products)):
        d = output(place, ks)
        place.call(function, a, b, d, ks=ks, ks_tensor=place.indices(ks), c=addend, matmuls=any(ks))
        place.expect_sum(d, expected, max(ks))


def check_alignment(place, function, alignment, gk, holds_ends, packed=False):
    deep_gemm.set_mk_alignment_for_contiguous_layout(alignment)
    real = [130, 0, 7, 256]
    padded = [align(k, alignment) for k in real]
    ends = [end - room + k for end, room, k in zip(itertools.accumulate(padded), padded, real)]
    a, b, products = operands(place, function, real if holds_ends else padded, gk, packed)
    options = {"use_psum_layout": holds_ends} | ({} if function is BF16_TN else {"recipe": (1, 1, gk)})
    for ks in (padded, None, []) if holds_ends else (padded,):
        d = output(place, real)
        place.call(function, a, b, d, ks, place.indices(ends if holds_ends else padded), **options)
        place.expect_sum(d, products, 256)


@op_by_op
@pytest.mark.parametrize("holds_ends", [False, True])
@pytest.mark.parametrize("alignment", [1, 32, 128, 160])
def test_blocks_restart_in_each_group(place, alignment, holds_ends):
    check_alignment(place, BF16_TN, alignment, None, holds_ends)
    for gk, packed in itertools.product((32, 128), (False, True)):
        check_alignment(place, TN, alignment, gk, holds_ends, packed)


@in_kernels
def test_groups_that_start_inside_a_block(place):
    check_alignment(place, TN, 32, 128, holds_ends=True)


@in_kernels
@pytest.mark.parametrize(("function", "gk"), [(BF16_TN, None), (TN, 128)], ids=["bf16", "fp8"])
def test_groups_that_end_inside_a_block(place, function, gk):
    check_alignment(place, function, 128, gk, holds_ends=True)


@in_kernels
def test_flat_operands_are_not_copied(place):
    a, b, _ = operands(place, NT, KS)
    with deep_gemm.backend("cuda"):
        report = deep_gemm.explain(NT, a, b, output(place), KS, place.indices(KS), c=None)
    assert [x.scheduler for x in report.kernels if "e4m3" in x.source] == ["matmul"]


@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
@each_function
def test_a_cuda_graph_replays_with_other_sizes(place, function):
    (a, b, _), d, layout = operands(place, function, KS), output(place), place.indices(KS)
    replay = place.replays(function, a, b, d, KS, layout)
    *others, products = operands(place, function, (0, 128, 256))
    for old, new in zip((a, b), others) if function is BF16_TN else zip(a + b, others[0] + others[1]):
        old.copy_(new)
    layout.copy_(place.indices((0, 128, 256)))
    replay()
    place.expect_sum(d, products, 256)


@op_by_op
def test_bad_calls(place):
    (a, b, _), d, layout = operands(place, TN, KS), output(place), place.indices(KS)
    place.refuses("ks_cpu is None, but it must be a list of the sizes of the 3 groups", TN, a, b, d, None, layout)
    place.refuses("ks_cpu holds 192, but each size must be 0 or a multiple of 128", TN, a, b, d, [192, 192, 0], layout)
    place.refuses("ks_cpu adds up to 256, .* 384", TN, a, b, d, [128, 128, 0], layout)
    place.refuses("grouped_layout is of type NoneType", TN, a, b, d, KS)
    place.refuses("grouped_layout has dtype torch.int64", TN, a, b, d, KS, layout.long())
    place.refuses("ks_cpu is given under its older name too", TN, a, b, d, KS, layout, ks=KS)
    place.refuses("d has dtype torch.bfloat16, but it must be torch.float32$", TN, a, b, d.bfloat16(), KS, layout)
    place.refuses(r"it must be \(1, 1, 32\) or \(1, 1, 128\)", TN, a, b, d, KS, layout, recipe=(1, 128, 128))
    place.refuses(r"sfa has shape \[3, 72\], .* and that sum is 12", TN, a, b, d, KS, layout, recipe=(1, 1, 32))
    place.refuses(r"sfb has shape \[40, 3\], but it must be \[the sum", TN, a, (b[0], b[1].T), d, KS, layout)
    place.refuses("b has dtype torch.int8", TN, a, (b[0].view(torch.int8), b[1]), d, KS, layout)
    a, b, _ = operands(place, NT, KS)
    place.refuses("use_psum_layout must be False", NT, a, b, d, KS, layout, use_psum_layout=True)
    place.refuses(r"a has shape \[27647\], but it must be flat, \[72 \* 384\]", NT, (a[0][1:], a[1]), b, d, KS, layout)
    place.refuses("sfb has dtype torch.int32", NT, a, (b[0], b[1].int()), d, KS, layout)
