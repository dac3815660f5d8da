import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from compiled_attention import Traced, on_gpu_kernels
from torch.nested._internal import sdpa as jagged_sdpa
from torch.nn.attention import SDPBackend
from torch.nn.attention.varlen import varlen_attn

pytestmark = on_gpu_kernels


def packed(tokens, live):
    """The tokens after the last sequence hold NaN."""
    x = torch.randn(tokens, 2, 16).bfloat16()
    x[live:] = math.nan
    return x.requires_grad_()


def offsets_of(*lengths):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)


def one_by_one(q, k, v, query_offsets, key_offsets, window=(-1, -1)):
    outputs = []
    for rows, columns in zip(*(itertools.pairwise(x.tolist()) for x in (query_offsets, key_offsets))):
        query, key, value = (x[slice(*span)].transpose(0, 1) for x, span in zip((q, k, v), (rows, columns, columns)))
        ahead = torch.arange(-key.size(1), 0) - torch.arange(-query.size(1), 0)[:, None]
        visible = ((ahead >= -window[0]) | (window[0] < 0)) & ((ahead <= window[1]) | (window[1] < 0))
        scores = (query @ key.mT / 4).where(visible.to(q.device), -math.inf)
        outputs.append((torch._safe_softmax(scores, -1) @ value).transpose(0, 1))
    return F.pad(torch.cat(outputs), (0, 0, 0, 0, 0, len(q) - query_offsets[-1]))


@pytest.mark.parametrize("window", [(-1, -1), (140, 0)])
def test_packed_sequences_see_only_themselves(gpu, window):
    def attend(*arguments):
        return varlen_attn(*arguments, 300, 300, window_size=window)

    queries, keys = offsets_of(3, 0, 270, 20, 7), offsets_of(9, 4, 290, 0, 5)
    arguments = packed(310, 300), packed(312, 308), packed(312, 308), queries, keys
    traced = Traced(gpu, attend).check(*arguments, reference=lambda *x: one_by_one(*x, window))
    assert traced.largest_stored < 310 * 40 and not traced.fallbacks


def test_jagged_tensors(gpu, monkeypatch):
    if gpu.device.type == "cpu":  # Dynamo can trace only the path that torch takes on a GPU.
        monkeypatch.setattr(jagged_sdpa, "_select_sdp_backend", lambda *_: SDPBackend.FLASH_ATTENTION)

    def attend(q, k, v, offsets):
        nested = (torch.nested.nested_tensor_from_jagged(x, offsets, min_seqlen=5, max_seqlen=30) for x in (q, k, v))
        output = F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in nested), is_causal=True)
        return output.transpose(1, 2).values()

    arguments = *(packed(44, 44) for _ in range(3)), offsets_of(5, 30, 9).long()
    Traced(gpu, attend).check(*arguments, reference=lambda *x: one_by_one(*x, x[-1], (-1, 0)))


def test_mismatched_operands_raise(gpu):
    arguments = gpu.move_all([packed(9, 9), packed(9, 9), packed(8, 8), offsets_of(9), offsets_of(9)])
    with pytest.raises(RuntimeError, match="do not match"):
        Traced(gpu, lambda *x: varlen_attn(*x, 9, 9))(*arguments)
