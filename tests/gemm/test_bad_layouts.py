"""Layouts and lengths that only the device sees give the right result or an error.

On a GPU the error ends the CUDA context, so only the last test runs there, in processes of its own.
"""

import subprocess
import sys

import pytest
import torch
from gemm.test_k_grouped import BF16_TN, KS, NT, TN, operands, output
from gemm.test_logits import MQA, PAGED, Cache, prefill
from gemm.test_m_grouped import BF16, Layer

import fusion.gemm as deep_gemm

on_cpus = pytest.mark.parametrize("backend", ["aten", "cpu", "emulator"], indirect=True)
op_by_op = pytest.mark.parametrize("backend", ["aten", "cpu"], indirect=True)


def runs(*pairs):
    return [group for group, count in pairs for _ in range(count)]


@on_cpus
def test_a_group_of_rows_that_starts_inside_a_tile(place):
    layer = Layer(place, "index", BF16, counts=(128, 128, 128))
    for ids in (
        runs((0, 100), (1, 156), (2, 128)),
        runs((0, 128), (-1, 1), (1, 127), (2, 128)),
        runs((0, 128), (1, 128), (2, 127), (1, 1)),
    ):
        layer.bounds.copy_(torch.tensor(ids))
        if place.has_kernels:
            with pytest.raises(RuntimeError, match="each group of rows must start at a multiple of the alignment, 128"):
                layer.function(layer.a, layer.b, layer.d, layer.bounds)
            continue
        layer.call()
        expected = layer.products[layer.bounds, torch.arange(384)] * (layer.bounds >= 0)[:, None]
        place.expect_sum(layer.d, expected, 160)
    for row in (128, 200):
        layer.regroup((128, 128, 128))
        layer.bounds[row] = 3
        with pytest.raises(RuntimeError, match=r"in group 3|index 3|each group of rows"):
            layer.function(layer.a, layer.b, layer.d, layer.bounds)


@on_cpus
@pytest.mark.parametrize(
    ("layout", "message", "bounds"),
    [
        (
            "psum",
            "each end in grouped_layout",
            [[70, 100, 256, 259], [200, 70, 256, 259], [-1, 0, 0, 0], [0, 0, 0, 999]],
        ),
        ("masked", "masked_m must lie from 0 to M", [[0, 201, 0, 0], [0, 0, 0, -1], [2**31 - 1, 0, 0, 0]]),
    ],
    ids=["psum", "masked"],
)
def test_spans_of_rows(place, layout, message, bounds):
    layer = Layer(place, layout, BF16)
    for each in bounds:
        with pytest.raises(RuntimeError, match=message):
            layer.function(layer.a, layer.b, layer.d, place.indices(each), **layer.options)
    if layout == "psum":
        layer.bounds[1] = layer.bounds[0]  # An empty group may end where the one before it does.
    layer.d.fill_(torch.nan)
    layer.call()
    layer.check()


@pytest.mark.parametrize(
    ("backend", "function"),
    [("emulator", NT), *((backend, function) for backend in ("aten", "cpu") for function in (NT, TN, BF16_TN))],
    indirect=["backend"],
)
def test_sizes_along_k_that_differ_from_the_hosts(place, function):
    a, b, _ = operands(place, function, KS)
    for sizes in ([200, 56, 128], [256, 128, 128], [384, -128, 128], [2**30] * 3):
        with pytest.raises(RuntimeError, match="multiples of 128, and add up to at most K"):
            function(a, b, output(place), KS, place.indices(sizes))


@pytest.mark.parametrize(
    ("backend", "function"), [("emulator", BF16_TN), ("aten", BF16_TN), ("cpu", TN)], indirect=["backend"]
)
def test_ends_along_k(place, function):
    a, b, _ = operands(place, function, (130, 0, 7))

    def refuses(message, ends):
        with pytest.raises(RuntimeError, match=message):
            function(a, b, output(place), None, place.indices(ends), use_psum_layout=True)

    refuses("each end in grouped_layout", [130, 256, 200])
    refuses("each end in grouped_layout", [130, 256, 385])


@op_by_op
def test_too_few_scales_for_the_groups_along_k(place):
    a, b, _ = operands(place, TN, (33, 0, 7), gk=32)
    with pytest.raises(RuntimeError, match="a row for each block of each group"):
        TN(a, b, output(place), None, place.indices([65, 128, 135]), recipe=(1, 1, 32), use_psum_layout=True)


@op_by_op
def test_a_range_of_keys_that_is_wider_than_the_result(place):
    with pytest.raises(RuntimeError, match="max_seqlen_k must be at least"):
        MQA(*prefill(place, 7, 16, 32, 150), clean_logits=False, max_seqlen_k=19)


@pytest.mark.parametrize("backend", ["aten", "emulator", "cuda"], indirect=True)
def test_any_query_of_a_request_may_be_its_longest(place):
    cache = Cache(place, (130, 200, 5, 64, 1))
    cache.lengths.copy_(place.indices([[130, 3], [200, 0], [4, 5], [64, 63], [1, 1]]))
    cache.check(PAGED(*cache.arguments()))


@pytest.mark.parametrize("backend", ["aten", "emulator"], indirect=True)
def test_lengths_beyond_the_table_or_the_result(place):
    cache = Cache(place, (130, 200, 5, 64, 1))
    *arguments, table, metadata, width = cache.arguments()
    for short in ((table[:, :3], metadata, width), (table, metadata, 199)):
        with pytest.raises(RuntimeError, match="context_lens must not exceed"):
            PAGED(*arguments, *short)
    table[1, 3] = len(cache.cache)
    with pytest.raises(RuntimeError, match=r"out of (range|bounds)"):
        PAGED(*cache.arguments())


@op_by_op
def test_layouts_of_scales(place):
    pack = deep_gemm.get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor
    scales = 2.0 ** torch.arange(12.0).view(3, 4)
    with pytest.raises(RuntimeError, match="sf must have a row for each"):
        pack(scales, place.indices([256, 256]), [256, 128])
    with pytest.raises(RuntimeError, match="each end in psum_layout"):
        deep_gemm.get_mn_major_tma_aligned_packed_ue8m0_tensor(scales, place.indices([2, 1]))
    spellings = (pack(scales, place.indices([33, empty, 130]), None, 32, 128, True) for empty in (33, 128))
    assert torch.equal(*spellings)


ON_A_GPU = """
import torch, fusion.gemm as gemm
a, b, d = (torch.ones(shape, dtype=torch.bfloat16, device="cuda") for shape in ((256, 64), (2, 32, 64), (256, 32)))
for layout in ({good}, {bad}):
    layout = torch.tensor(layout, dtype=torch.int32, device="cuda")
    gemm.m_grouped_bf16_gemm_nt_contiguous(a, b, d, layout, use_psum_layout=len(layout) == 2)
    torch.cuda.synchronize()
    print("ran", flush=True)
"""


@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
@pytest.mark.parametrize(
    ("good", "bad"),
    [("[0] * 128 + [1] * 128", "[0] * 100 + [1] * 156"), ("[100, 256]", "[200, 100]")],
    ids=["ids", "ends"],
)
def test_a_gpu_asserts(backend, good, bad):
    script = ON_A_GPU.format(good=good, bad=bad)
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert (ended.stdout.split(), "CUDA error" in ended.stderr) == (["ran"], True), ended.stderr
