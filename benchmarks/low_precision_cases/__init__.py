"""The calls that are timed in both `fusion.gemm` and DeepGEMM, at the shapes that DeepGEMM is tuned for."""

from collections.abc import Iterator
from itertools import product

from benchmarks.low_precision_cases.attention import Logits, PagedLogits
from benchmarks.low_precision_cases.base import Call
from benchmarks.low_precision_cases.dense import Dense, Prenorm, SkipHeadMid
from benchmarks.low_precision_cases.einsums import HeadGradient, OverBatch, PerHead
from benchmarks.low_precision_cases.grouped import Contiguous, KGrouped, Masked, PrefixSums
from benchmarks.matmul_cases import BF16_WEIGHTS, TOKENS

CORE_SUITES = ("dense", "contiguous", "masked", "k-grouped")
SUITES = (*CORE_SUITES, "bmk", "per-head", "skip-head-mid", "mqa", "paged-mqa", "prenorm", "unmatched")
"""The last suite has the forms that DeepGEMM refuses on Hopper."""

EXPERT_WEIGHTS = ((6144, 7168), (7168, 3072), (4096, 4096), (4096, 2048))
HEAD_BATCHES = (4, 32, 128, 4096, 8192)


def _dense() -> Iterator[Call]:
    for m, (n, k) in product((1, 128, TOKENS), BF16_WEIGHTS):
        yield Dense("dense", "forward", m, n, k)
    for n, k in BF16_WEIGHTS:
        yield Dense("dense", "dgrad", TOKENS, k, n)
        yield Dense("dense", "wgrad", n, TOKENS, k, b_rows=1, accumulates=True)
        yield Dense("dense", "wgrad", n, TOKENS, k)
    yield Dense("unmatched", "wgrad", 4096, TOKENS, 7168, b_rows=1)


def _grouped() -> Iterator[Call]:
    for (groups, rows), (n, k) in product(((4, 8192), (8, 4096)), EXPERT_WEIGHTS):
        yield Contiguous("contiguous", groups, rows, n, k)
    for form, (groups, rows), (n, k) in product(
        (Masked, PrefixSums), ((32, 192), (6, 1024), (32, 20), (6, 20)), EXPERT_WEIGHTS
    ):
        yield form("masked", groups, rows, n, k, capacity=TOKENS)
    for (groups, k), (m, n) in product(((4, 8192), (8, 4096), (16, 2048)), ((4096, 7168), (7168, 2048))):
        yield KGrouped("k-grouped", groups, m, n, k)


def _einsums() -> Iterator[Call]:
    for batch, sizes in product((129, 4096, 8192), ((128, 384, 128), (256, 256, 256), (384, 128, 384))):
        yield OverBatch("bmk", batch, *sizes)
    for summed, sizes, batch in product("rd", ((8, 4096, 1024), (128, 512, 128)), HEAD_BATCHES):
        yield PerHead("per-head", batch, *sizes, summed, is_fp8=False)
    for (suite, summed), batch in product((("per-head", "r"), ("unmatched", "d")), HEAD_BATCHES):
        yield PerHead(suite, batch, 8, 4096, 1024, summed, is_fp8=True)
    yield HeadGradient("unmatched", 4096, 8, 4096, 1024)


def _attention() -> Iterator[Call]:
    for m, n in product((128, 4096), (8192, 32768)):
        yield SkipHeadMid("skip-head-mid", "skip-head-mid", m, n, 512)
    for sizes in product((2048, 8192), (8192, 65536), (32, 64), (32, 64, 128)):
        yield Logits("mqa", *sizes)
    for (requests, length), queries in product(((256, 8192), (256, 65536), (4096, 8192)), (1, 2)):
        yield PagedLogits("paged-mqa", requests, length, queries)


def _prenorm() -> Iterator[Call]:
    for m, k, splits in product((13, 137, 4096, 8192), (7168, 7680, 28672), (None, 16)):
        yield Prenorm("prenorm", m, 24, k, splits)


def all_cases() -> list[Call]:
    return [*_dense(), *_grouped(), *_einsums(), *_attention(), *_prenorm()]
