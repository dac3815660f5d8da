import pytest
import torch

import fusion.gemm as deep_gemm
from fusion.gemm.utils import align

everywhere = pytest.mark.parametrize("backend", ["cpu", "emulator", "cuda"], indirect=True)
in_kernels = pytest.mark.parametrize("backend", ["emulator", "cuda"], indirect=True)
op_by_op = pytest.mark.parametrize("backend", ["aten", "cuda"], indirect=True)

BF16, E4M3, FP4 = torch.bfloat16, torch.float8_e4m3fn, torch.int8
COUNTS, N, K = (70, 0, 128, 3), 136, 160
FAMILIES = {BF16: "bf16", E4M3: "fp8", FP4: "fp8_fp4"}


class Layer:
    """The arguments of a call, with NaN in each row of `a` and of its scales that no group owns."""

    def __init__(self, place, layout, dtype=E4M3, counts=COUNTS, rows=None, ending="nt", n=N):
        self.place, self.layout, self.alignment = place, layout, deep_gemm.get_mk_alignment_for_contiguous_layout()
        used = sum(align(count, self.alignment) for count in counts)
        self.shape = (len(counts), rows or 200) if layout == "masked" else (rows or used + 70 * (layout == "psum"),)
        if dtype is BF16:
            self.a, self.b = place.operand(*self.shape, K), place.operand(len(counts), n, K)
            x, y = self.a.double(), self.b.double()
            self.b = self.b.mT.contiguous() if ending == "nn" else self.b
        else:
            self.a, x = place.scaled(*self.shape, K)
            self.b, y = place.scaled(len(counts), n, K, block=(128, 128), dtype=dtype, is_transposed=ending == "nn")
            self.b = tuple(each.mT for each in self.b) if ending == "nn" else self.b
        self.products, self.d = x @ y.mT, place.output(*self.shape, n, dtype=BF16)
        self._parts = [(each, each.clone()) for each in (self.a if isinstance(self.a, tuple) else [self.a])]
        self.bounds = place.indices([0] * (self.shape[0] if layout == "index" else len(counts)))
        self.regroup(counts)
        kind = "masked" if layout == "masked" else "contiguous"
        self.function = getattr(deep_gemm, f"m_grouped_{FAMILIES[dtype]}_gemm_{ending}_{kind}")
        self.options = {"index": {}, "psum": {"use_psum_layout": True}, "masked": {"expected_m": 60}}[layout]

    def regroup(self, counts):
        """Groups are expected in their own rows, and zeros in their padding. All else stays NaN, or is `free`."""
        self.expected = torch.full(self.d.shape, torch.nan, dtype=torch.float64, device=self.d.device)
        self.free, ids = torch.zeros(self.shape, dtype=torch.bool), torch.full(self.shape, -1)
        start, ends = 0, []
        for group, count in enumerate(counts):
            if self.layout == "masked":
                self.expected[group, :count], ids[group, :count] = self.products[group, :count], group
                self.free[group, count : align(count, 16)] = True
                continue
            ends.append(start + count)
            self.expected[start : align(ends[-1], self.alignment)] = 0
            self.expected[start : ends[-1]], ids[start : ends[-1]] = self.products[group, start : ends[-1]], group
            start = align(ends[-1], self.alignment)
        if self.layout == "index":
            self.expected[start:] = 0
        self.bounds.copy_(torch.as_tensor({"index": ids, "psum": ends, "masked": counts}[self.layout]))
        for part, original in self._parts:
            part.copy_(original.float().where((ids >= 0)[..., None].to(part.device), torch.nan))
        self.d.fill_(torch.nan)

    def call(self, d=None, **options):
        self.place.call(self.function, self.a, self.b, d or self.d, self.bounds, **self.options | options)

    def check(self):
        self.place.expect_sum(self.d[~self.free], self.expected[~self.free], K)


each_layout = pytest.mark.parametrize("layout", ["index", "psum", "masked"])


@everywhere
@each_layout
def test_fp8_and_new_sizes_compile_nothing(place, layout):
    counts = []
    for sizes, rows, hint in ((COUNTS, 384, 60), ((0, 129, 1, 0), 384, 50), ((0, 0, 0, 0), 384, 64), (COUNTS, 512, 60)):
        layer = Layer(place, layout, counts=sizes, rows=rows)
        layer.call(
            **{"index": {}, "psum": {"expected_m_for_psum_layout": hint}, "masked": {"expected_m": hint}}[layout]
        )
        layer.check()
        counts.append(place.builds())
    assert len(set(counts)) == 1


@op_by_op
@pytest.mark.parametrize("dtype", [BF16, E4M3, FP4], ids=str)
@pytest.mark.parametrize(
    ("layout", "ending"), [("index", "nt"), ("index", "nn"), ("psum", "nt"), ("psum", "nn"), ("masked", "nt")]
)
def test_each_form(place, layout, ending, dtype):
    layer = Layer(place, layout, dtype, ending=ending)
    layer.call()
    layer.check()


@everywhere
def test_groups_need_no_padding(place):
    deep_gemm.set_mk_alignment_for_contiguous_layout(1)
    layer = Layer(place, "psum", BF16, ending="nn")
    layer.call()
    layer.check()


@op_by_op
@pytest.mark.parametrize(("layout", "alignment"), [("index", 64), ("psum", 1), ("psum", 24), ("psum", 256)])
def test_other_alignments(place, layout, alignment):
    deep_gemm.set_mk_alignment_for_contiguous_layout(alignment)
    layer = Layer(place, layout)
    layer.call()
    layer.check()


@op_by_op
def test_padding_may_be_left_unspecified(place):
    layer = Layer(place, "psum")
    layer.call(ensure_zero_padding=False)
    layer.free = (layer.expected == 0).all(-1)
    layer.check()


@op_by_op
def test_the_hint_may_stand_where_earlier_releases_had_it(place):
    layer = Layer(place, "psum", BF16)
    for hint in (None, 70):
        place.call(layer.function, layer.a, layer.b, layer.d.fill_(torch.nan), layer.bounds, "nk", True, hint)
        layer.check()


@pytest.mark.parametrize(
    ("backend", "layout"),
    [
        ("emulator", "psum"),
        *((backend, layout) for backend in ("aten", "cuda") for layout in ("index", "psum", "masked")),
    ],
    indirect=["backend"],
)
def test_a_quantised_result(place, layout):
    layer = Layer(place, layout, n=256)
    d = place.output(*layer.shape, 256, dtype=E4M3, margin=16), place.output(*layer.shape, 2)
    layer.call(d)
    written = ~layer.expected.isnan().any(-1).cpu()
    place.expect_quantized([x.float()[written] for x in d], layer.expected[written])
    assert all(x.float()[~written & ~layer.free].isnan().all() for x in d)
    if place.has_kernels:
        assert len(deep_gemm.explain(layer.function, layer.a, layer.b, d, layer.bounds, **layer.options).kernels) == 1


@op_by_op
@pytest.mark.parametrize("layout", ["index", "psum"])
def test_no_rows(place, layout):
    layer = Layer(place, layout, BF16, counts=(0, 0))
    place.call(layer.function, layer.a[:0], layer.b, layer.d[:0], layer.bounds, matmuls=0, **layer.options)


@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
@pytest.mark.parametrize("dtype", [BF16, E4M3], ids=str)
@each_layout
def test_a_cuda_graph_replays_with_other_sizes(place, layout, dtype):
    layer = Layer(place, layout, dtype)
    replay = place.replays(layer.function, layer.a, layer.b, layer.d, layer.bounds, **layer.options)
    layer.regroup((0, 130, 0, 17))
    replay()
    layer.check()


@in_kernels
def test_bad_calls(place):
    layer = Layer(place, "index")
    a, b, d, ids = layer.a, layer.b, layer.d, layer.bounds

    def refuses(message, *args, **kwargs):
        place.refuses(message, layer.function, *args, **kwargs)

    refuses("grouped_layout has dtype torch.int64, but it must be torch.int32", a, b, d, ids.long())
    refuses("grouped_layout has shape .* must be contiguous", a, b, d, ids.repeat(2)[::2])
    refuses(
        r"grouped_layout has shape \[384\], but it must be \[G\], and b has G = 4", a, b, d, ids, use_psum_layout=True
    )
    refuses(r"grouped_layout has shape \[4\], but it must be \[M\]", a, b, d, ids[:4])
    refuses("expected_m_for_psum_layout must be None", a, b, d, ids, expected_m_for_psum_layout=8)
    refuses("d has dtype torch.float32, but it must be torch.bfloat16$", a, b, d.float(), ids)
    refuses(r"sfb has shape \[2, 2\], but it must be \[G, ceil\(N/128\), ceil\(K/128\)\]", a, (b[0], b[1][0]), d, ids)
    refuses("a has shape .* its last stride must be 1", (a[0].T.contiguous().T, a[1]), b, d, ids)
    refuses("G is 0, but it must be a positive integer", a, (b[0][:0], b[1][:0]), d, ids)
    if place.insists_on_kernels:
        deep_gemm.set_mk_alignment_for_contiguous_layout(32)
        refuses("the alignment is 32, but the index layout needs a multiple of 64", a, b, d, ids)
    layer = Layer(place, "masked", BF16)
    refuses("expected_m is 0, but it must be a positive integer", layer.a, layer.b, layer.d, layer.bounds, 0)
    refuses(r"masked_m has shape \[3\], but it must be \[G\]", layer.a, layer.b, layer.d, layer.bounds[1:], 8)
