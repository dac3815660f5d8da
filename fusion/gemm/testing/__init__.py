"""DeepGEMM's helpers for tests and benchmarks."""

from fusion.gemm.testing.bench import bench, bench_kineto
from fusion.gemm.testing.numeric import assert_bitwise_equal, calc_diff, count_bytes
from fusion.gemm.testing.utils import get_arch_major, ignore_env, test_filter

__all__ = [
    "assert_bitwise_equal",
    "bench",
    "bench_kineto",
    "calc_diff",
    "count_bytes",
    "get_arch_major",
    "ignore_env",
    "test_filter",
]
