"""The cases of the op benchmark."""

from benchmarks.op_cases import arithmetic, bodies, indexing

CASES = [*arithmetic.CASES, *indexing.CASES, *bodies.CASES]
SUITES = tuple(dict.fromkeys(case.suite for case in CASES))
