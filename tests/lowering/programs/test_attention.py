"""The attention kernels against FP64, on ragged sizes, with each kind of mask, score function and configuration."""

import random
from dataclasses import replace

import pytest
import torch
from attention_cases import FLOAT, MASKS, Case, assert_close
from graphs import Compiled
from support import long, nvrtc_arch, target_gpu

from fusion.backends.cuda import nvrtc
from fusion.ir import attention as ir
from fusion.ir import primitives
from fusion.ir.scalar import constant

pytestmark = pytest.mark.parametrize("backend", ["emulator", "cuda"], indirect=True)

TRAINING = Case(backward=True)
GROUPED = replace(TRAINING, batch=2, heads=4, key_heads=2, queries=150, keys=301)
DECODING = Case(batch=2, heads=8, key_heads=2, queries=1, keys=1500, dim=128)


@pytest.mark.parametrize(
    ("case", "features"),
    [
        (replace(TRAINING, heads=3, key_heads=3, queries=600, keys=600, mask="causal", sms=3), ["tiles paired"]),
        (
            replace(TRAINING, heads=2, key_heads=2, queries=380, keys=520, dtype=torch.half, sms=2),
            ["192 queries", "128 queries x 128 keys, 2 stages, dQ by"],
        ),
        (
            replace(GROUPED, batch=1, heads=8, queries=330, keys=530, dim=128, mask="window"),
            ["reduce-add", "heads split"],
        ),
        (replace(GROUPED, dim=80, mask="tensor", score="cap", sms=2), ["tiles paired"]),
        (replace(TRAINING, dim=256, mask="causal"), ["64 queries x 64 keys", "no dQ"]),
        (replace(TRAINING, dim=192, value_dim=128, mask="documents", deterministic=True), ["no dQ"]),
        (replace(TRAINING, heads=2, score="bias", mask="added"), ["bias or mask by TMA"]),
        (replace(TRAINING, queries=130, keys=528, dim=96, mask="tensor"), ["bias or mask by TMA", "reduce-add"]),
        (Case(queries=70, keys=4100, dim=256, sms=1), ["80 keys"]),
        (replace(TRAINING, heads=2, dim=32, score="alibi", dropout=0.2), []),
        (replace(DECODING, mask="lengths"), ["query heads packed", "keys split"]),
        (replace(DECODING, queries=3, dim=40, mask="tensor", score="alibi", sms=2), ["query heads packed"]),
    ],
    ids=lambda x: f"{x.mask}-{x.score}-{x.dim}" if isinstance(x, Case) else "",
)
def test_against_fp64(backend, case, features):
    case.check(backend)
    schedules = "\n".join(case.schedules(backend)) if target_gpu().has_wgmma and features else None
    assert schedules is None or [each for each in features if each not in schedules] == [], schedules


@pytest.mark.parametrize(
    "case",
    [
        replace(GROUPED, keys=520, mask="lengths"),
        replace(DECODING, mask="padding"),
        long(replace(GROUPED, mask="padding", dim=128, deterministic=True)),
    ],
    ids=lambda case: case.mask,
)
def test_keys_that_data_hides_may_hold_nan(backend, case):
    inputs = case.inputs()
    expected = case.reference(inputs)
    is_dead = ~MASKS[case.mask][2](None, torch.arange(case.keys), inputs[4]).mT
    for x in inputs[1:3]:
        x.masked_fill_(is_dead, torch.nan)
    assert_close(case.compiled(backend, inputs)(*inputs), expected, case.dtype)


def test_huge_scores_do_not_overflow(backend):
    case = Case()
    inputs = case.inputs()
    inputs[0][:, :, ::7] *= 1e6
    inputs[1] *= 1e6
    case.check(backend, inputs)


@pytest.mark.parametrize("layout", ["transposed", long("misaligned"), long("expanded"), long("strided")])
def test_a_matrix_that_tma_cannot_address_is_copied(backend, layout):
    def moved(x):
        x = x.to(backend.device)
        return {
            "transposed": lambda: x.mT.contiguous().mT,
            "misaligned": lambda: torch.cat([x.flatten()[:1], x.flatten()])[1:].view(x.shape),
            "expanded": lambda: x[:, :, :1].expand(x.shape),
            "strided": lambda: x.repeat_interleave(2, 3)[..., ::2],
        }[layout]()

    inputs = TRAINING.inputs()
    inputs = [*map(moved, inputs[:4]), *backend.move_all(inputs[4:])]
    results = TRAINING.compiled(backend, inputs).run(*inputs)
    assert_close(results, TRAINING.reference(inputs), TRAINING.dtype)


@pytest.mark.parametrize("page", [16, long(256)])
def test_pages_are_loaded_where_they_lie(backend, page):
    case = replace(DECODING, keys=768, mask="lengths")
    inputs, count = case.inputs(), 2 * 768 // page
    table = torch.randperm(count)
    pools = [x.transpose(1, 2).reshape(count, page, 2, 128)[table.argsort()] for x in inputs[1:3]]

    def build(query, key_pool, value_pool, table, lengths):
        def paged(pool):
            pages = primitives.gather(pool, primitives.broadcast(table, pool.shape, [0]), 0)
            in_rows = primitives.reshape(pages, (query.shape[0], pool.shape[0] * page // 2, *pool.shape[2:]))
            return primitives.permute(in_rows, (0, 2, 1, 3))

        return case.build(query, paged(key_pool), paged(value_pool), None, lengths, None, None)

    given = [inputs[0], *pools, table, inputs[4]]
    compiled = Compiled(backend, build, *given)
    assert compiled.kernels(*given)[0].scheduler == "attention"
    assert_close(compiled(*given), case.reference(inputs), case.dtype)


def test_lengths_of_one_size_class_share_their_kernels(backend):
    cases = [replace(TRAINING, queries=n, keys=n, mask="causal") for n in (257, 383)]
    inputs = [[x.contiguous() for x in case.inputs()[:4]] for case in cases]

    def build(query, key, value, d_output):
        value, d_output = (primitives.reshape(x, query.shape) for x in (value, d_output))
        return cases[0].build(query, primitives.reshape(key, query.shape), value, d_output, None, None, None)

    compiled = Compiled(backend, build, *inputs[0], symbolic=[2], few_kernels=True)
    assert len({tuple(x.source for x in compiled.kernels(*each)) for each in inputs}) == 1
    for case, each in zip(cases, inputs):
        assert_close(compiled(*each), case.reference([*each, None, torch.zeros(1), None]), case.dtype)


def test_a_slope_for_each_head_gets_its_gradient(backend):
    case = replace(GROUPED, batch=1)
    inputs, slopes = case.inputs()[:4], torch.rand(4) + 0.5

    def build(query, key, value, d_output, slopes):
        shape = ir.score_shape(query, key)
        scores, gradient, slope = (
            ir.raw_scores(shape),
            ir.score_gradient(shape),
            primitives.broadcast(slopes, shape, [1]),
        )
        heads = primitives.broadcast(primitives.iota(shape[1]), shape, [1])
        modifiers = ir.Modifiers(constant(1 / 8, FLOAT), scores * slope)
        backward = ir.Backward(
            d_output, None, gradient * slope, [ir.CapturedGradient(shape[1], heads, gradient * scores)]
        )
        forward = ir.attention(query, key, value, modifiers)
        return ir.attention_gradients(query, key, value, modifiers, forward, backward)[3:]

    q, k, v, dy = (x.double().repeat_interleave(4 // x.size(1), 1) for x in inputs)
    leaf = slopes.double().requires_grad_()
    expected = torch.autograd.grad((q @ k.mT / 8 * leaf[:, None, None]).softmax(-1) @ v, leaf, dy)
    assert_close(Compiled(backend, build, *inputs, slopes)(*inputs, slopes), expected, case.dtype)


def test_deterministic_gradients_repeat(backend):
    if backend.name != "cuda":
        pytest.skip("the emulator always runs CTAs in one order")
    case = replace(GROUPED, queries=3000, keys=3000, mask="causal", deterministic=True)
    inputs = case.inputs()
    compiled = case.compiled(backend, inputs)
    first = compiled(*inputs)
    assert all(all(map(torch.equal, first, compiled(*inputs))) for _ in range(5))


@pytest.mark.parametrize("dim", [long(64), 128, long(256)])
def test_no_kernel_spills_or_serialises_its_mmas(backend, dim):
    case = replace(GROUPED, queries=2000, keys=2000, dim=dim, mask="causal")
    inputs = case.inputs()
    for kernel in (x for x in case.compiled(backend, inputs).kernels(*inputs) if x.scheduler == "attention"):
        usage = nvrtc.resource_usage(kernel.source, nvrtc_arch())
        assert (usage.spill_bytes, usage.serializes_wgmma) == (0, False), kernel.name


@pytest.mark.parametrize("seed", [0, *map(long, range(1, 300))])
def test_random_cases(backend, seed):
    draw = random.Random(seed)
    mask, key_heads = draw.choice([None, *MASKS]), draw.randint(1, 3)
    queries, keys = (draw.choice([1, 2, 64, 128, draw.randint(3, 64), *draw.sample(range(65, 1200), 4)]) for _ in "qk")
    dim = draw.choice([32, 64, 96, 128, 256, draw.randrange(8, 257, 8)])
    Case(
        batch=draw.randint(1, 3),
        heads=key_heads * draw.choice([1, 1, 2, 3]),
        key_heads=key_heads,
        queries=keys if mask == "documents" else queries,
        keys=keys,
        dim=dim,
        value_dim=draw.choice([dim, dim, draw.randrange(8, 257, 8)]),
        dtype=draw.choice([torch.bfloat16, torch.half if mask != "added" else torch.bfloat16]),
        mask=mask,
        score=draw.choice([None, None, "cap", "alibi", "bias"]),
        dropout=draw.choice([0, 0, 0, 0.3]),
        backward=draw.random() < 0.7,
        deterministic=draw.random() < 0.3,
        sms=draw.choice([None, 2, 5]),
    ).check(backend)
