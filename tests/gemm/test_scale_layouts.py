"""The layouts of scales, and the alignment of groups."""

import pytest
import torch
from quantized import exponent_words, identical

import fusion.gemm as deep_gemm
from fusion.gemm import utils

on_kernels = pytest.mark.parametrize("backend", ["emulator", "cuda"], indirect=True)
in_aten = pytest.mark.parametrize("backend", ["aten"], indirect=True)

pack_k_groups = deep_gemm.get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor
transform = deep_gemm.transform_sf_into_required_layout


def powers(*shape):
    return 2.0 ** torch.randint(-126, 128, shape)


def int32(*values):
    return torch.tensor(values, dtype=torch.int32)


def kernels(function, *args):
    with deep_gemm.backend("cuda"):
        return len(deep_gemm.explain(function, *args).kernels)


def test_sizes():
    assert [utils.ceil_div(x, 4) for x in (0, 1, 4, 5)] == [0, 1, 1, 2] and utils.align(129, 128) == 256
    assert [deep_gemm.get_tma_aligned_size(17, size) for size in (1, 2, 4, 16)] == [32, 24, 20, 17]
    with pytest.raises(RuntimeError, match="element_size is 3, but it must divide 16"):
        utils.get_tma_aligned_size(8, 3)


@pytest.fixture
def alignment_of_8():
    assert deep_gemm.get_mk_alignment_for_contiguous_layout() == 128
    deep_gemm.set_mk_alignment_for_contiguous_layout(8)
    yield
    utils.set_mk_alignment_for_contiguous_layout(128)


def test_a_bad_alignment_changes_nothing(alignment_of_8):
    for bad in (0, -128, 64.0, True):
        with pytest.raises(RuntimeError, match="the alignment must be a positive integer"):
            deep_gemm.set_mk_alignment_for_contiguous_layout(bad)
    assert utils.get_mk_alignment_for_contiguous_layout() == 8


@on_kernels
@pytest.mark.parametrize("shape", [(37, 6), (3, 10, 1)], ids=str)
def test_mn_major(place, shape):
    sf, height = place.backend.move(powers(*shape)), utils.align(shape[-2], 4)
    for function, expected in (
        (deep_gemm.get_mn_major_tma_aligned_tensor, sf.cpu()),
        (deep_gemm.get_mn_major_tma_aligned_packed_ue8m0_tensor, exponent_words(sf.cpu())),
    ):
        result = function(sf)
        identical(result, expected)
        assert result.stride() == (expected.size(-1) * height, 1, height)[-len(shape) :]
        assert kernels(function, sf) == 1
    mn_major = deep_gemm.get_mn_major_tma_aligned_tensor(sf)
    assert deep_gemm.get_mn_major_tma_aligned_tensor(mn_major) is mn_major


@on_kernels
def test_the_gaps_of_a_prefix_sum_layout_become_zero(place, alignment_of_8):
    sf, used = powers(40, 5), [*range(3), *range(8, 24), 24]
    expected = torch.zeros(40, 2, dtype=torch.int32)
    expected[used] = exponent_words(sf[used])
    inputs = place.backend.move_all([sf, int32(3, 8, 24, 25)])
    identical(deep_gemm.get_mn_major_tma_aligned_packed_ue8m0_tensor(*inputs), expected)


@on_kernels
def test_k_groups_are_packed_each_by_itself(place):
    def expected(sf, *counts):
        return torch.cat([exponent_words(part.T).T for part in sf.cpu().split(counts)])

    sf, ks = place.backend.move(powers(10, 8)), [640, 0, 128, 512]
    sizes, ends = place.backend.move_all([int32(*ks), int32(130, 192, 193, 384)])
    for result in (pack_k_groups(sf, sizes, ks, 128, 128), pack_k_groups(sf, ks_tensor=sizes, ks=ks)):
        identical(result, expected(sf, 5, 0, 1, 4))
        assert result.is_contiguous()
    identical(pack_k_groups(sf, ends, [192, 0, 64, 128], 32, 64, True), expected(sf, 5, 0, 1, 4))
    bounded = pack_k_groups(sf, ends, None, 32, 64, True)
    identical(bounded, torch.cat([expected(sf, 5, 0, 1, 4), torch.zeros(1, 8, dtype=torch.int32)]))


@in_aten
def test_both_signatures_of_the_transform(place):
    rows, blocks = torch.rand(2, 130, 3), torch.rand(2, 3, 2).mT
    for args, kwargs in (
        (((1, 128, 128), 2, True), {}),
        (((1, 128, 128), 2, True, False, None), {}),
        (((128, 1, 128),), {"num_groups": 2, "is_sfa": False}),
        (((1, 128), 2), {}),
        (((1, 128, 128), None, 2, True, False), {}),
        (((1, 128, 128), None), {"num_groups": 2, "is_sfa": True}),
        ((None, (1, 128), 2, False, False), {}),
        ((), {"recipe_ab": [1, 128], "num_groups": 2}),
    ):
        result = transform(rows, 130, 300, *args, **kwargs)
        assert result.equal(rows) and result.stride() == (396, 1, 132)
        assert transform(result, 130, 300, *args, **kwargs) is result
    assert transform(blocks, 130, 300, (1, 128, 128), 2, False) is blocks
    assert transform(rows[0], 130, 300, (1, 128, 128), None, None, True).equal(rows[0])


@in_aten
def test_bad_arguments(place):
    sf, sizes = torch.ones(4, 8), int32(256, 256)
    for message, function, *args in (
        ("it must be torch.float32", deep_gemm.get_mn_major_tma_aligned_tensor, sf.double()),
        (r"it must be \[G, M, K\]", deep_gemm.get_mn_major_tma_aligned_tensor, sf[None, None]),
        ("it must be torch.int32", deep_gemm.get_mn_major_tma_aligned_packed_ue8m0_tensor, sf, sizes.long()),
        ("sf has 4 rows, but for ks_cpu and gran_k it must have 3", pack_k_groups, sf, sizes, [256, 128]),
        ("it must list the 2 sizes", pack_k_groups, sf, sizes, None),
        ("it must have a multiple of 4", pack_k_groups, torch.ones(4, 6), sizes, [256, 256]),
        ("it must be contiguous", pack_k_groups, sf[:, :4], sizes, [256, 256]),
        ("it must have at most 128", pack_k_groups, sf, int32(*[0] * 129), None, 128, 128, True),
        ("is_sfa is None, but it must be given", transform, sf, 4, 1024, (1, 128, 128)),
        ("is_sfa is True, but it must be given with a recipe of three", transform, sf, 4, 1024, (1, 128), None, True),
        ("exactly one must be given", transform, sf, 4, 1024, (1, 1, 128), (1, 128)),
        (r"blocks of \(1, 32\)", transform, sf, 4, 256, (1, 32)),
        (r"it must be \[4, 9\]", transform, sf, 4, 1025, (1, 128)),
        (r"it must be \[2, 4, 8\]", transform, sf, 4, 1024, (1, 128), 2),
        ("it or its transpose must be contiguous", transform, sf[:, :4], 512, 512, (128, 128)),
    ):
        place.refuses(message, function, *args)
