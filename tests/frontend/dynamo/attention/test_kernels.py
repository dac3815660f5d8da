"""The edge cases of attention that only its kernels can get wrong, so these tests build them on the emulator too."""

import math

import torch
from compiled_attention import Traced, heads, on_gpu_kernels
from torch.nn.functional import scaled_dot_product_attention as sdpa

from fusion.runtime import stored_plans


def masks(queries, keys):
    """A causal mask, the same with one more key hidden, and one of left padding, in which rows see no key."""
    causal = torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries)
    holed, padded = causal.clone(), causal.clone()
    holed[-1, 7], padded[:, : keys - queries + 9] = False, False
    return causal, holed, padded


@on_gpu_kernels
def test_a_mask_may_change_between_calls_and_replays(backend):
    traced = Traced(backend, lambda *x: sdpa(*x), cuda_graphs=backend.name == "cuda")
    q, k, v = (heads(1, length, batch=1).detach() for length in (130, 260, 260))
    v[:, :, 7] = 200  # So that hiding this one key shows.
    for mask in masks(130, 260) * (1 + (backend.name == "cuda")):
        traced.check(q, k, v, mask)


@on_gpu_kernels
def test_a_cache_is_not_read_beyond_its_live_length(backend):
    def decode(q, keys, values, lengths):
        return sdpa(q, keys, values, torch.arange(200, device=q.device) < lengths[:, None, None, None], enable_gqa=True)

    def with_zeros(q, keys, values, lengths):
        return decode(q, keys.nan_to_num(), values.nan_to_num(), lengths)

    lengths = torch.tensor([37, 150])
    is_dead = torch.arange(200)[:, None] >= lengths[:, None, None, None]
    caches = (heads(1, 200).detach().masked_fill(is_dead, math.nan) for _ in range(2))
    Traced(backend, decode).check(heads(2, 1).detach(), *caches, lengths, reference=with_zeros)


@on_gpu_kernels
def test_a_new_length_in_a_size_class_compiles_nothing(backend, monkeypatch):
    codes, compile_all = set(), stored_plans.compile_all
    monkeypatch.setattr(
        stored_plans, "compile_all", lambda jit, each: codes.update(new := [*each]) or compile_all(jit, new)
    )
    traced, counts = Traced(backend, lambda *x: sdpa(*x, is_causal=True), dynamic=True), []
    for length in 160, 203:
        traced.check(*(heads(1, length, batch=1).detach() for _ in range(3)))
        counts.append(len(codes))
    assert counts == [1, 1]
