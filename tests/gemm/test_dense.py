import pytest
import torch

import fusion
import fusion.gemm as deep_gemm

everywhere = pytest.mark.parametrize("backend", ["cpu", "emulator", "cuda"], indirect=True)
on_each_device = pytest.mark.parametrize("backend", ["cpu", "cuda"], indirect=True)

BF16, FP32, E4M3 = torch.bfloat16, torch.float32, torch.float8_e4m3fn
LAYOUTS = ("nt", "nn", "tn", "tt")
M, N, K = 75, 40, 136


def operands(place, layout="nt", m=M, n=N, k=K, dtype=BF16):
    """`a`, `b`, and their matmul in FP64."""
    a = place.operand(*((m, k) if layout[0] == "n" else (k, m)), dtype=dtype)
    b = place.operand(*((k, n) if layout[1] == "n" else (n, k)), dtype=dtype)
    left, right = (x.double() if letter == "n" else x.double().T for x, letter in zip((a, b), layout))
    return a, b, left @ right


def bits(x):
    return x.view(torch.int32 if x.dtype is FP32 else torch.int16)


@everywhere
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout(place, layout):
    (a, b, product), d = operands(place, layout), place.output(M, N, dtype=BF16)
    place.call(getattr(deep_gemm, f"bf16_gemm_{layout}"), a, b, d)
    place.expect_sum(d, product, K)


@everywhere
def test_strides_decide_which_dim_is_major(place):
    (a, b, product), d = operands(place, "tn"), place.output(M, N, dtype=BF16)
    place.call(deep_gemm.bf16_gemm_nt, a.T, b.T, d, compiled_dims="mn")
    place.expect_sum(d, product, K)


@everywhere
@pytest.mark.parametrize(("m", "n", "k"), [(1, 37, 71), (9, 1, 1)])
def test_odd_sizes_and_an_output_at_any_address(place, m, n, k):
    (a, b, product), d = operands(place, "nt", m, n, k), place.output(m, n, dtype=BF16, margin=3)
    place.call(deep_gemm.bf16_gemm_nt, a, b, d)
    place.expect_sum(d, product, k)


@everywhere
@pytest.mark.parametrize("addend", ["d", "a view of d", "separate"])
def test_accumulation(place, addend):
    dtype = BF16 if addend == "separate" else FP32
    (a, b, product), d = operands(place), place.output(M, N, dtype=dtype)
    start = 32 * place.operand(M, N, dtype=dtype)
    c = start.clone() if addend == "separate" else d.copy_(start) if addend == "d" else d.copy_(start)[:]
    place.call(deep_gemm.bf16_gemm_nt, a, b, d, c)
    place.expect_sum(d, start + product, K)
    assert addend != "separate" or c.equal(start)


@everywhere
def test_direct_output_equals_accumulation_into_zeros(place):
    a, b, _ = operands(place)
    a[0], b[0] = -0.0, 1
    a[1], b[1] = -1e-30, 1e-30
    total, direct, narrow = place.output(M, N).zero_(), place.output(M, N), place.output(M, N, dtype=BF16)
    for outputs in ((total, total), (direct,), (narrow,)):
        place.call(deep_gemm.bf16_gemm_nt, a, b, *outputs)
    assert bits(direct).equal(bits(total)) and bits(narrow).equal(bits(total.bfloat16()))
    assert not direct[0, 0].signbit()


@everywhere
def test_an_output_may_overwrite_an_operand(place):
    a, b, product = operands(place, "nt", M, N, N)
    place.call(deep_gemm.bf16_gemm_nt, a, b, a, matmuls=0)
    place.expect_sum(a, product, N)


@everywhere
@pytest.mark.parametrize("function", [deep_gemm.bf16_gemm_nt, deep_gemm.cublaslt_gemm_nt])
def test_empty_sizes(place, function):
    for m, n in ((0, N), (M, 0)):
        place.call(function, *operands(place, "nt", m, n, K)[:2], place.output(m, n), matmuls=0)
    (a, b, _), d, c = operands(place, k=0), place.output(M, N), place.operand(M, N, dtype=FP32)
    c[0, 0] = -0.0
    place.call(function, a, b, d, matmuls=0)
    assert not bits(d).any()
    for addend in (c, d):
        place.call(function, a, b, d, addend, matmuls=0)
        assert bits(d).equal(bits(c))


@everywhere
@pytest.mark.parametrize(("layout", "varying"), [("nt", "m"), ("tn", "k")])
def test_a_size_that_is_not_compiled_in_compiles_nothing(place, layout, varying):
    counts = []
    for more in range(4):
        sizes = {"m": M, "n": N, "k": K}
        sizes[varying] += more
        (a, b, product), d = operands(place, layout, **sizes), place.output(sizes["m"], N, dtype=BF16)
        place.call(getattr(deep_gemm, f"bf16_gemm_{layout}"), a, b, d)
        place.expect_sum(d, product, K)
        counts.append(fusion.stats().compiled + fusion.stats().disk_hits)
    assert len(set(counts)) == 1


@everywhere
def test_parameters_are_plain_operands(place):
    for function in (deep_gemm.bf16_gemm_nt, deep_gemm.cublaslt_gemm_nt):
        (a, b, product), d = operands(place), place.output(M, N)
        with torch.autocast(place.device.type, torch.float16):
            place.call(function, a, torch.nn.Parameter(b), d, matmuls=0)
        place.expect_sum(d, product, K)
        assert not d.requires_grad


@pytest.fixture
def sums_in_fp32():
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    yield
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = True


@on_each_device
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("dtype", "n"), [(BF16, 40), (E4M3, 48), (E4M3, 37)], ids=["bf16", "e4m3", "e4m3-odd"])
def test_cublaslt(place, sums_in_fp32, layout, dtype, n):
    function, (a, b, product) = getattr(deep_gemm, f"cublaslt_gemm_{layout}"), operands(place, layout, M, n, 144, dtype)
    for result, margin in ((BF16, 0), (BF16, 8), (FP32, 0), (FP32, 3)):
        d, c = place.output(M, n, dtype=result, margin=margin), place.operand(M, n, dtype=result)
        for addend in (None, d, c):
            expected = product if addend is None else product + addend
            place.call(function, a, b, d, addend, matmuls=0)
            # Tensor cores add FP8 products at reduced precision, and cuBLAS may round a product before it adds `c`.
            is_rough = d.is_cuda and (dtype is E4M3 or (result is BF16 and addend is not None))
            place.expect_sum(d, expected, 144 * (1e7 if is_rough else 1))


@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
def test_calls_replay_in_a_cuda_graph(place):
    (a, b, product), d = operands(place), place.output(M, N)
    deep_gemm.bf16_gemm_nt(a, b, d)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        deep_gemm.bf16_gemm_nt(a, b, d)
    a.neg_()
    graph.replay()
    place.expect_sum(d, -product, K)


BAD_CALLS = {
    "a is of type tuple, but it must be a tensor": lambda a, b, d: ((a, a), b, d),
    "c is of type int": lambda a, b, d: (a, b, d, 0),
    "a is torch.sparse_coo": lambda a, b, d: (a.to_sparse(), b, d),
    "b is on meta": lambda a, b, d: (a, b.to("meta"), d),
    r"a has shape \[1, 75, 136\], but it must be \[M, K\]": lambda a, b, d: (a[None], b, d),
    r"b has shape \[40, 128\], but it must be \[N, K\], and a has K = 136": lambda a, b, d: (a, b[:, :128], d),
    "d has shape .* and a has M = 75": lambda a, b, d: (a, b, d[1:]),
    "c has shape .* and b has N = 40": lambda a, b, d: (a, b, d, d[:, 1:]),
    "a has dtype torch.float16, but it must be torch.bfloat16": lambda a, b, d: (a.half(), b.half(), d),
    "b has dtype torch.float32, but it must be torch.bfloat16": lambda a, b, d: (a, b.float(), d),
    "d has dtype torch.float16, but it must be torch.bfloat16 or torch.float32": lambda a, b, d: (a, b, d.half()),
    "c has dtype torch.bfloat16, but it must have that of d": lambda a, b, d: (a, b, d, d.bfloat16()),
    "a has shape .* but one of its strides must be 1": lambda a, b, d: (a[:, ::2], b[:, :68], d),
    "d has shape .* but its last stride must be 1": lambda a, b, d: (a, b, d.T.contiguous().T),
    "its rows must not overlap": lambda a, b, d: (a, b, d[:1].expand(M, N)),
}


@on_each_device
@pytest.mark.parametrize("function", [deep_gemm.bf16_gemm_nt, deep_gemm.cublaslt_gemm_nt])
def test_a_bad_call_is_refused_after_a_good_one(place, function):
    (a, b, _), d = operands(place), place.output(M, N)
    function(a, b, d)
    for message, spoil in BAD_CALLS.items():
        place.refuses(message, function, *spoil(a, b, d.fill_(1)))
    place.refuses("compiled_dims is 'nx'", deep_gemm.bf16_gemm_nt, a, b, d, compiled_dims="nx")
    if d.is_cuda:
        place.refuses("b is on cpu, but a is on cuda:0", function, a, b.cpu(), d)


@everywhere
def test_an_operand_that_tma_cannot_address_is_refused_only_where_tma_would_read_it(place):
    wide, b, d = place.operand(M, K + 8), place.operand(N, K), place.output(M, N, dtype=BF16)
    unfit = {
        "a starts 2 bytes past a multiple of 16": wide[:, 1 : K + 1],
        "multiples of 8 elements": wide[:, : K + 1].contiguous()[:, :K],
        "not expanded": wide[:1, :K].expand(M, K),
    }
    for message, a in unfit.items():
        if place.insists_on_kernels:
            place.refuses(message, deep_gemm.bf16_gemm_nt, a, b, d)
        else:
            place.call(deep_gemm.bf16_gemm_nt, a, b, d, matmuls=0)
            place.expect_sum(d, a.double() @ b.double().T, K)
