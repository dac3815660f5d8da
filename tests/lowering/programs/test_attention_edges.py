"""The attention kernels on extreme integers in masks, and on operands that TMA can only just or not quite load."""

import math

import pytest
import torch
from attention_cases import FLOAT, assert_close, positions
from graphs import Compiled

from fusion.ir import DataType, primitives
from fusion.ir import attention as ir
from fusion.ir.scalar import ZERO, as_index, constant
from fusion.ir.tensor import Matmul
from fusion.scheduler.attention.summaries import Summaries

pytestmark = pytest.mark.parametrize("backend", ["emulator", "cuda"], indirect=True)

QUERIES, KEYS, DIM, SCALE = 70, 200, 32, 0.125
DTYPE = torch.bfloat16


def operands():
    return [torch.randn(1, 1, length, DIM).to(DTYPE) for length in (QUERIES, KEYS, KEYS)]


def attend(query, key, value, *, bias=None, mask=None, rounds=False):
    shape = ir.score_shape(query, key)
    scores = ir.raw_scores(shape) if bias is None else ir.raw_scores(shape) + primitives.cast(bias, FLOAT)
    scores = primitives.cast(primitives.cast(scores, DataType.Half), FLOAT) if rounds else scores
    summary = None if mask is None else Summaries().of(mask, shape)
    return [ir.attention(query, key, value, ir.Modifiers(constant(SCALE, FLOAT), scores, mask, summary)).output]


def expected(query, key, value, bias=0):
    scores = query.double() @ key.double().mT * SCALE + bias
    return [scores.softmax(-1).nan_to_num() @ value.double()]


@pytest.mark.parametrize(
    ("rule", "dtype", "bounds"),
    [
        pytest.param(lambda q, k, n: k < n, torch.long, [-(2**63), -1, 129, 2**63 - 1], id="extreme bound"),
        pytest.param(lambda q, k, n: k * 2**24 < n, torch.long, [2**30, 2**31 + 5], id="steep slope"),
        pytest.param(lambda q, k, n: q * 100_000_007 + k * 50_000_017 > 0, torch.int32, [0], id="wrapping hash"),
        pytest.param(
            lambda q, k, n: (2 * k > 3 * q + n) & (3 * k + q < 500 - n),
            torch.long,
            [-2, -1, 255, 2**40],
            id="slopes",
            marks=pytest.mark.long,
        ),
    ],
)
def test_masks_follow_integer_arithmetic(backend, rule, dtype, bounds):
    def build(query, key, value, bound):
        q, k = (primitives.cast(x, bound.dtype) for x in positions(ir.score_shape(query, key)))
        return attend(query, key, value, mask=rule(q, k, bound))

    inputs, q, k = operands(), torch.arange(QUERIES, dtype=dtype)[:, None], torch.arange(KEYS, dtype=dtype)
    compiled = Compiled(backend, build, *inputs, torch.zeros(1, dtype=dtype))
    for bound in torch.tensor(bounds, dtype=dtype).split(1):
        assert_close(compiled(*inputs, bound), expected(*inputs, torch.where(rule(q, k, bound), 0, -math.inf)), DTYPE)


def test_the_rest_of_the_last_page_may_hold_nan(backend):
    inputs, page, table = operands(), 16, torch.randperm(math.ceil(KEYS / 16))
    unused = torch.full((len(table) * page - KEYS, DIM), math.nan, dtype=DTYPE)
    pools = [torch.cat([x[0, 0], unused]).view(-1, page, DIM)[table.argsort()] for x in inputs[1:]]

    def build(query, key_pool, value_pool, table):
        def paged(pool):
            pages = primitives.gather(pool, primitives.broadcast(table, pool.shape, [0]), 0)
            rows = primitives.reshape(pages, (*query.shape[:2], pool.shape[0] * page, query.shape[3]))
            return primitives.narrow(rows, [ZERO] * 4, (*query.shape[:2], as_index(KEYS), query.shape[3]))

        return attend(query, paged(key_pool), paged(value_pool))

    given = [inputs[0], *pools, table]
    compiled = Compiled(backend, build, *given)
    assert compiled.kernels(*given)[0].scheduler == "attention"
    assert_close(compiled(*given), expected(*inputs), DTYPE)


def rows_of(x, rows):
    return primitives.gather(x, primitives.broadcast(rows, (*rows.shape, *x.shape[1:]), [0]), 0)


def test_a_bias_may_be_flipped(backend):
    def build(query, key, value, bias):
        return attend(query, key, value, bias=rows_of(bias, QUERIES - 1 - primitives.iota(bias.shape[0])))

    inputs, bias = operands(), torch.randn(QUERIES, KEYS).to(DTYPE)
    assert_close(Compiled(backend, build, *inputs, bias)(*inputs, bias), expected(*inputs, bias.flip(0)), DTYPE)


def test_a_bias_may_be_gathered_in_blocks_of_queries(backend):
    def build(query, key, value, blocks):
        bias = rows_of(blocks, primitives.iota(blocks.shape[0]) ^ 1)
        bias = primitives.reshape(bias, (blocks.shape[0] * blocks.shape[1], blocks.shape[2]))
        return attend(query, key, value, bias=primitives.narrow(bias, [ZERO] * 2, ir.score_shape(query, key)[2:]))

    inputs, blocks = operands(), torch.randn(6, 16, KEYS).to(DTYPE)
    bias = blocks[torch.arange(6) ^ 1].flatten(0, 1)[:QUERIES]
    assert_close(Compiled(backend, build, *inputs, blocks)(*inputs, blocks), expected(*inputs, bias), DTYPE)


def test_a_score_function_may_round_the_result_of_a_matmul(backend):
    def build(query, key, value, a, b):
        return attend(query, key, value, bias=Matmul((a, b), (a.shape[0], b.shape[1]), FLOAT), rounds=True)

    inputs, a, b = operands(), torch.randn(QUERIES, 16).to(DTYPE), torch.randn(16, KEYS).to(DTYPE) / 4
    results = Compiled(backend, build, *inputs, a, b)(*inputs, a, b)
    assert_close(results, expected(*inputs, a.double() @ b.double()), DTYPE)
