"""The cases of the op benchmark."""

from benchmarks.op_cases import arithmetic

CASES = [*arithmetic.CASES]
SUITES = tuple(dict.fromkeys(case.suite for case in CASES))
