"""The cases of the op benchmark."""

from benchmarks.op_cases import arithmetic, indexing

CASES = [*arithmetic.CASES, *indexing.CASES]
SUITES = tuple(dict.fromkeys(case.suite for case in CASES))
