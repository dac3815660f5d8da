"""Random calls of `fusion.gemm`. Outputs start as NaN inside guards, and so does all that no group owns."""

import contextlib
import itertools

import torch
import torch.nn.functional as F
from gemm.place import Place

import fusion.gemm as deep_gemm
from fusion.gemm import calls
from fusion.gemm.utils import align

BF16, FP32, E4M3, E5M2, FP4 = torch.bfloat16, torch.float32, torch.float8_e4m3fn, torch.float8_e5m2, torch.int8


@contextlib.contextmanager
def fresh_place(backend, alignment=128):
    """Forgets the plans of earlier cases, as those have their configs."""
    calls._checked.clear()
    calls._executor.cache_clear()
    place = Place(backend)
    deep_gemm.set_mk_alignment_for_contiguous_layout(alignment)
    try:
        with deep_gemm.backend(backend.name):
            yield place
    finally:
        deep_gemm.set_mk_alignment_for_contiguous_layout(128)
    place.expect_guards()


def operands(place, draws, left, right, *, is_scaled, may_turn):
    """`a` and `b` with K last, their FP64 values, and the options of the call. `may_turn` has a flag for each."""
    options, found = {"compiled_dims": draws.choose("nk", "nk", "mn", "mnk", "")}, []
    for name, shape, turns in zip("ab", (left, right), may_turn):
        turned = turns and draws.chance(0.3)
        if not is_scaled:
            x = place.operand(*shape[:-2], *shape[:-3:-1]).mT if turned else place.operand(*shape)
            found.append((x, x.double()))
            draws.note(**{name: (shape, turned)})
            continue
        # A dim of one pair has no stride that tells which way the pairs lie.
        holds_pairs = shape[-2 if turned else -1] % 2 == 0 and min(shape[-2:]) > 2
        dtype, packed = draws.choose(E4M3, E4M3, E4M3, E5M2, FP4 if holds_pairs else E4M3), draws.chance(0.15)
        block = draws.choose(1, 1, 32, 128, 1 if name == "a" else 128), draws.choose(128, 128, 128, 32)
        (data, scales), values = place.scaled(*shape, block=block, dtype=dtype, packed=packed, is_transposed=turned)
        found.append(((data, draws.laid_out(scales)), values))
        options[f"recipe_{name}"] = block
        draws.note(**{name: (shape, turned, dtype, packed, found[-1][0][1].stride())})
    draws.note(**options)
    (a, x), (b, y) = found
    return a, b, x, y, options


def transposed(x):
    return tuple(each.mT for each in x) if isinstance(x, tuple) else x.mT


def output(place, draws, shape, *dtypes):
    """E4M3 stands for a quantised result."""
    dtype, margin = draws.choose(*dtypes), draws.choose(0, 16, 16, 1)
    draws.note(d=(dtype, margin))
    d = place.output(*shape, dtype=dtype, margin=margin)
    return (d, place.output(*shape[:-1], -(-shape[-1] // 128))) if dtype is E4M3 else d


def addend(draws, d):
    """`c`, which is `d`, another tensor or None, and its FP64 value."""
    kind = "none" if isinstance(d, tuple) else draws.choose("none", "d", "other")
    draws.note(c=kind)
    if kind == "none":
        return None, 0
    c = (d if kind == "d" else torch.empty(d.shape, dtype=d.dtype, device=d.device)).normal_()
    return c, c.double()


def expect_rows(place, d, expected, terms, is_free=None):
    """A row of NaN in `expected` must be untouched, unless it is free."""
    is_written = ~expected.isnan().any(-1)
    is_checked = torch.ones_like(is_written) if is_free is None else ~is_free.to(is_written.device)
    for x in d if isinstance(d, tuple) else [d]:
        assert x.float()[is_checked & ~is_written].isnan().all(), "a row that is in no group was written"
    rows = is_checked & is_written
    if isinstance(d, tuple):
        place.expect_quantized([x.float()[rows] for x in d], expected[rows], terms)
    else:
        place.expect_sum(d[rows], expected[rows], terms)


def poison_rows(a, is_used):
    for x in a if isinstance(a, tuple) else [a]:
        if x.is_floating_point() and x.shape[:-1] == is_used.shape:
            x.copy_(x.float().where(is_used[..., None].to(x.device), torch.nan))


def dense(backend, draws):
    (m, n, k), ending = draws.dense_sizes(), draws.choose("nt", "nt", "nn", "tn", "tt")
    draws.note(ending=ending)
    with fresh_place(backend) as place:
        a, b, x, y, options = operands(place, draws, (m, k), (n, k), is_scaled=True, may_turn=(True, True))
        c, added = addend(draws, d := output(place, draws, (m, n), BF16, FP32, E4M3))
        given = transposed(a) if ending[0] == "t" else a, transposed(b) if ending[1] == "n" else b
        getattr(deep_gemm, f"fp8_fp4_gemm_{ending}")(*given, d, c, **options)
        expect_rows(place, d, x @ y.T + added, k)


def contiguous(backend, draws):
    holds_ends, is_scaled, ending = draws.chance(), draws.chance(0.7), draws.choose("nt", "nt", "nn")
    alignment = draws.choose(128, 128, 64, 256, *[1, 1, 16, 24] * holds_ends)
    counts, zeroes = draws.group_sizes(may_be_many=holds_ends and alignment == 1), draws.chance(0.7)
    *starts, used = itertools.accumulate((align(count, alignment) for count in counts), initial=0)
    ends = [start + count for start, count in zip(starts, counts)]
    m, n, k = draws.choose(used, used + draws.size(most=150), max(ends)), draws.size(most=300), draws.size()
    draws.note(holds_ends=holds_ends, ending=ending, alignment=alignment, ends=ends, zeroes=zeroes)
    ids = torch.full([m], -1)
    for group, (start, end) in enumerate(zip(starts, ends)):
        ids[start:end] = group
    with fresh_place(backend, alignment) as place:
        shapes = (m, k), (len(counts), n, k)
        a, b, x, y, options = operands(place, draws, *shapes, is_scaled=is_scaled, may_turn=(False, True))
        poison_rows(a, ids >= 0)
        d, expected, is_free = output(place, draws, (m, n), BF16, BF16, E4M3), x.new_zeros(m, n), None
        for group, (start, end) in enumerate(zip(starts, ends)):
            expected[start:end] = x[start:end] @ y[group].T
        if holds_ends:
            options |= {"use_psum_layout": True, "ensure_zero_padding": zeroes}
            expected[used:], is_free = torch.nan, (ids < 0) & (torch.arange(m) < used) & (not zeroes)
        function = getattr(deep_gemm, f"m_grouped_{'fp8_fp4' if is_scaled else 'bf16'}_gemm_{ending}_contiguous")
        layout = place.indices(ends if holds_ends else ids.tolist())
        function(a, transposed(b) if ending == "nn" else b, d, layout, **options)
        expect_rows(place, d, expected, k, is_free)


def masked(backend, draws):
    counts, is_scaled = torch.tensor(draws.group_sizes(may_be_many=True)), draws.chance(0.7)
    m = int(counts.max()) + draws.choose(0, 1, 40)
    n, k, hint = draws.size(most=300), draws.size(), draws.size()
    draws.note(counts=counts.tolist(), hint=hint)
    rows, counts = torch.arange(m), counts[:, None]
    with fresh_place(backend) as place:
        shapes = (len(counts), m, k), (len(counts), n, k)
        a, b, x, y, options = operands(place, draws, *shapes, is_scaled=is_scaled, may_turn=(False, True))
        poison_rows(a, rows < counts)
        d, expected = output(place, draws, (len(counts), m, n), BF16, BF16, E4M3), x @ y.mT
        expected[rows >= counts] = torch.nan
        function = getattr(deep_gemm, f"m_grouped_{'fp8_fp4' if is_scaled else 'bf16'}_gemm_nt_masked")
        function(a, b, d, place.indices(counts.flatten().tolist()), hint, **options)
        expect_rows(place, d, expected, k, (rows >= counts) & (rows < -(-counts // 16) * 16))


def k_grouped(backend, draws):
    form = draws.choose("fp8_gemm_nt", "fp8_gemm_tn", "fp8_gemm_tn", "bf16_gemm_tn")
    is_flat, is_scaled = form.endswith("nt"), form.startswith("fp8")
    alignment, holds_ends = (128, False) if is_flat else (draws.choose(128, 128, 1, 32, 64, 160), draws.chance())
    block, packed = (128, False) if is_flat else (draws.choose(128, 128, 32), draws.chance(0.2))
    ks, m, n = draws.group_sizes(1 if holds_ends else alignment), draws.size(most=270), draws.size(most=270)
    padded = [align(k, alignment) for k in ks]
    ends = [start + k for start, k in zip(itertools.accumulate(padded, initial=0), ks)]
    draws.note(form=form, alignment=alignment, holds_ends=holds_ends, block=block, packed=packed, ks=ks, m=m, n=n)

    def stacked(parts, dtype):
        rows = torch.cat([F.pad(x.float(), (0, room - x.size(1)), value=torch.nan).T for x, room in zip(parts, padded)])
        is_k_major = draws.chance(0.2)
        draws.note(k_major=[*draws.notes.get("k_major", ()), is_k_major])
        stored = place.operand(*rows.shape[:: -1 if is_k_major else 1], dtype=dtype)
        return (stored.T if is_k_major else stored).copy_(rows)

    def operand(width):
        if not is_scaled:
            parts = [place.operand(width, k) for k in ks]
            return stacked(parts, BF16), [x.double() for x in parts]
        dtype = draws.choose(E4M3, E4M3, E5M2)
        pairs, values = zip(*(place.scaled(width, k, block=(1, block), dtype=dtype, packed=packed) for k in ks))
        data, scales = [x for x, _ in pairs], torch.cat([x for _, x in pairs], 1)
        if is_flat:
            return (torch.cat([x.flatten() for x in data]), draws.laid_out(scales)), values
        return (stacked(data, dtype), draws.laid_out(scales.T)), values

    with fresh_place(backend, alignment) as place:
        (a, xs), (b, ys) = operand(m), operand(n)
        c, added = addend(draws, d := output(place, draws, (len(ks), m, n), FP32))
        on_host, layout = None if holds_ends and draws.chance() else padded, place.indices(ends if holds_ends else ks)
        options = {"use_psum_layout": holds_ends} | ({"recipe": (1, 1, block)} if is_scaled else {})
        getattr(deep_gemm, f"k_grouped_{form}_contiguous")(a, b, d, on_host, layout, c, **options)
        expect_rows(place, d, torch.stack([x @ y.T for x, y in zip(xs, ys)]) + added, max(ks))


CASES = (dense, contiguous, masked, k_grouped, contiguous)
