"""Attention is rewritten into one op, which must not change what writes, modes and transforms do to a program."""

import math

import pytest
import torch
import torch.nn.functional as F
from compiled_attention import Traced, heads, moved, on_gpu_kernels
from support import long
from torch.autograd import forward_ad
from torch.nn.functional import scaled_dot_product_attention as sdpa

pytestmark = on_gpu_kernels


def qkv():
    return heads(), heads(), heads()


def plain(q, k, v):
    return (q @ k.mT / 4).softmax(-1) @ v


def has_a_term_without_gradients(q, k, v):
    scores = q @ k.mT / 4
    with torch.no_grad():
        term = 3 * scores.tanh()
    return (scores + term).softmax(-1) @ v


def has_weights_without_gradients(q, k, v):
    with torch.no_grad():
        weights = (q @ k.mT / 4).softmax(-1)
    return weights @ v.detach() + v


def scales_a_widened_query_in_place(q, k, v):
    wide = q.to(torch.promote_types(q.dtype, torch.float32), copy=True)
    wide.mul_(0.25)
    return (wide @ k.to(wide.dtype).mT).softmax(-1).to(v.dtype) @ v


def writes_a_bias_by_foreach(q, k, v):
    other, bias = q.detach().clone(), k.detach()[:, :, None, :, 0].clone()
    scores = q @ k.mT / 4 + bias
    torch._foreach_mul_([other, bias], 3.0)
    return scores.softmax(-1) @ v


def is_inside_vmap(q, k, v):
    return torch.vmap(lambda x: x * plain(q, k, v))(v[0, 0, :3, 0])


def has_a_tangent(q, k, v):
    q, k, v = (x.detach().contiguous() for x in (q, k, v))
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(plain(forward_ad.make_dual(q, v), k, v)).tangent


@pytest.mark.parametrize(
    "attend",
    [
        has_a_term_without_gradients,
        long(has_weights_without_gradients),
        scales_a_widened_query_in_place,
        long(writes_a_bias_by_foreach),
        long(is_inside_vmap),
        long(has_a_tangent),
    ],
)
def test_what_one_op_cannot_stand_for_stays_as_it_is(gpu, attend):
    Traced(gpu, attend, matmul="auto").check(*qkv(), layers=0, tolerance=5)


def test_masks_keys_and_values_may_be_written_after_a_layer_that_trains(gpu):
    def attend(q, k, v, visible, added):
        k, v, added = k[:, :1] * 1, v[:, :1] * 1, added.clone()
        for _ in range(2):
            keys, values = (x.repeat_interleave(2, 1) for x in (k, v))
            q = sdpa(q, keys, values, visible) + (q @ keys.mT / 4 + added).softmax(-1) @ values
            visible[:, 3:9], added[:, 12:] = False, -math.inf
            k.mul_(0.5)
            v.neg_()
        return q

    Traced(gpu, attend).check(*qkv(), torch.ones(24, 24).bool().tril(), torch.randn(24, 24).bfloat16(), layers=4)


@pytest.mark.parametrize("attend", [plain, lambda *x: sdpa(*x).transpose(1, 2).contiguous().flatten(2)])
def test_the_caller_may_write_a_result_that_eager_does_not_save(gpu, attend):
    arguments, gradients = moved((x.contiguous() for x in qkv()), gpu.device), []
    for function, given in (Traced(gpu, attend), arguments), (attend, moved(arguments, wide=True)):
        gradients.append(torch.autograd.grad(function(*given).mul_(3).square().sum(), given))
    assert all((ours - exact).norm() < 0.02 * exact.norm() for ours, exact in zip(*gradients))


def test_activations_may_work_in_place(gpu):
    def attend(q, k, v):
        scores = q @ k.mT / 4
        F.leaky_relu(scores, 0.5, True)
        return F.leaky_relu_(scores * 2, 0.4).softmax(-1) @ v

    Traced(gpu, attend).check(*qkv())
