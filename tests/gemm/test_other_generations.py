"""Calls that Hopper refuses, as no kernel can read their operands, give the right result on other generations."""

import pytest
import torch
from support import long

import fusion.gemm as deep_gemm

pytestmark = [
    pytest.mark.parametrize("backend", ["emulator", "cuda"], indirect=True),
    pytest.mark.parametrize("arch", ["sm_80"], indirect=True),
    pytest.mark.usefixtures("arch"),
]


@pytest.mark.parametrize(("start", "k"), [(0, 100), long(1, 64)])
def test_unaligned_rows(place, start, k):
    a, b = (place.operand(start + rows * k)[start:].view(rows, k) for rows in (20, 24))
    place.call(deep_gemm.bf16_gemm_nt, a, b, d := place.output(20, 24), matmuls=0)
    place.expect_sum(d, a.double() @ b.double().T, k)


def test_row_ids_in_runs_shorter_than_a_tile(place):
    deep_gemm.set_mk_alignment_for_contiguous_layout(32)
    a, b, d = place.operand(64, 64), place.operand(2, 24, 64), place.output(64, 24, dtype=torch.bfloat16)
    place.call(deep_gemm.m_grouped_bf16_gemm_nt_contiguous, a, b, d, place.indices([0] * 32 + [1] * 32), matmuls=0)
    place.expect_sum(d, (a.double().view(2, 32, 64) @ b.double().mT).flatten(0, 1), 64)


@pytest.mark.parametrize("k", [long(20), long(72)])
def test_a_sum_over_a_batch_of_ragged_k(place, k):
    a, b = (place.operand(64, rows, k).contiguous() for rows in (16, 24))
    deep_gemm.einsum("bmk,bnk->mn", a, b, d := place.output(16, 24, dtype=torch.bfloat16, margin=0))
    place.expect_sum(d, (a.double() @ b.double().mT).sum(0), 64 * k)
