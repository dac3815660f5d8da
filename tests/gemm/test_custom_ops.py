import inspect

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import fusion
import fusion.gemm as deep_gemm
from fusion.gemm import custom_ops

pytestmark = pytest.mark.parametrize("backend", ["aten", "cuda"], indirect=True)

BF16, E4M3, FP32 = torch.bfloat16, torch.float8_e4m3fn, torch.float32


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def tensors(place, m=128):
    def zeros(*shape, dtype=BF16):
        return torch.zeros(shape, dtype=dtype, device=place.device)

    return {
        "x": place.operand(m, 128),
        "w": place.operand(2, 128, 128),
        "a": place.scaled(m, 128)[0],
        "b": place.scaled(2, 128, 128, block=(128, 128))[0],
        "ends": place.indices([5, 90]),
        "d": [zeros(m, 128) for _ in range(3)] + [zeros(m, 160)],
        "sums": [zeros(m, 128, dtype=FP32), zeros(128, 128, dtype=FP32), zeros(2, 128, 128, dtype=FP32)],
        "quantized": (zeros(m, 128, dtype=E4M3), zeros(m, 1, dtype=FP32)),
    }


def layer(x, w, a, b, ends, d, sums, quantized):
    first, rows = (b[0][0], b[1][0]), x.size(0)
    deep_gemm.bf16_gemm_nt(x, w[0], d[0], d[0])
    deep_gemm.fp8_gemm_nt(a, first, quantized, recipe=[1, 128, 128])
    deep_gemm.fp8_gemm_nt_skip_head_mid(quantized, first, d[3], (32, 16, 32))
    deep_gemm.set_mk_alignment_for_contiguous_layout(16)
    deep_gemm.m_grouped_fp8_gemm_nt_contiguous(a, b, d[1], ends, use_psum_layout=True, expected_m_for_psum_layout=rows)
    deep_gemm.k_grouped_bf16_gemm_tn_contiguous(x, d[0], sums[2], None, ends, sums[2], use_psum_layout=True)
    deep_gemm.set_mk_alignment_for_contiguous_layout(128)
    deep_gemm.einsum("bmk,bnk->mn", w, w, sums[1], c=sums[1])
    deep_gemm.tf32_hc_prenorm_gemm(x, w[1].float(), sums[0], squares := sums[0].new_empty(rows))
    deep_gemm.make_cublas_gemm(a, first, d[2], None)()
    logits = deep_gemm.fp8_mqa_logits(b[0][:, :8].contiguous(), (a[0], a[1][:, 0]), w[:, 0, :8].float(), ends - 5, ends)
    return logits, squares, deep_gemm.get_paged_mqa_logits_metadata(ends, 64, deep_gemm.get_num_sms())


def expect_as_eager(compiled, given):
    twin = tree_map_only(torch.Tensor, torch.clone, given)
    for actual, expected in zip(
        tree_leaves((compiled(**given), given)), tree_leaves((layer(**twin), twin)), strict=True
    ):
        assert actual.double().equal(expected.double()) and actual.stride() == expected.stride()
    assert all(x.float().any() for x in tree_leaves(given))


@pytest.mark.parametrize("compiler", ["fusion", "aot_eager", pytest.param("inductor", marks=pytest.mark.long)])
def test_calls_break_no_graph(place, compiler):
    expect_as_eager(torch.compile(layer, backend=compiler, fullgraph=True), tensors(place))


def test_sizes_may_be_dynamic(place):
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
    expect_as_eager(compiled, tensors(place, 112))
    with torch.compiler.set_stance("fail_on_recompile"):
        expect_as_eager(compiled, tensors(place, 144))


def test_a_bad_call_is_refused_and_a_parameter_is_a_plain_operand(place):
    compiled, given = torch.compile(deep_gemm.bf16_gemm_nt, backend="aot_eager", fullgraph=True), tensors(place)
    x, weight, d = given["x"], torch.nn.Parameter(given["w"][0]), given["d"][0]
    place.refuses("compiled_dims is 'x'", compiled, x, weight, d, compiled_dims="x")
    compiled(x, weight, d)
    place.expect_sum(d, x.double() @ weight.double().T, 128)
    assert not d.requires_grad


def test_each_function_of_tensors_is_an_op(place):
    functions = [x for name in deep_gemm.__all__ if inspect.isfunction(x := getattr(deep_gemm, name))]
    multiplying = {x.__name__ for x in functions if any(word in x.__name__ for word in ("gemm", "einsum", "logits"))}
    assert len(multiplying) > 25 and multiplying - {"make_cublas_gemm"} <= set(custom_ops._FUNCTIONS)


def test_fusions_back_end_inlines_calls_so_that_their_neighbours_fuse(place):
    def gated(x, weight, d):
        pair = deep_gemm.utils.per_token_cast_to_fp8(x * x.sigmoid(), use_ue8m0=False)
        deep_gemm.fp8_gemm_nt(pair, weight, y := torch.empty_like(d))
        d.copy_(y.relu() + d)

    x, weight, d = place.operand(40, 128), place.scaled(128, 128, block=(128, 128))[0], place.operand(40, 128)
    report = fusion.explain(gated, x, weight, d, backend="cuda")
    assert [kernel.scheduler for kernel in report.kernels] == ["inner", "matmul"] and not report.fallbacks
    gated(x, weight, expected := d.clone())
    torch.compile(gated, backend="fusion", options={"backend": place.backend.name})(x, weight, d)
    assert (d - expected).float().norm() < 0.02 * expected.float().norm()
