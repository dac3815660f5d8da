"""Random scaled and grouped matmuls, each under a random one of the configs that fit it, against FP64 references.

A seed decides a whole case: its interface, sizes, recipe, layouts, groups, epilogue and config.
"""

import random
from unittest import mock

import torch
from lowering.programs.matmuls import any_config

from fusion.scheduler import gemv
from scaled_fuzzing import gemm_cases, graph_cases
from scaled_fuzzing.draws import Draws

CASES = (*gemm_cases.CASES, *graph_cases.CASES)
"""Consecutive seeds take these in turn."""


def check_matmul(backend, seed):
    """A case passes only if a generated kernel did its multiplying: a GEMM, or a GEMV on a few expanded rows."""
    case, draws = CASES[seed % len(CASES)], Draws(random.Random(seed))
    torch.manual_seed(seed)
    rank = draws.choose(0, *[draws.random.randrange(1 << 16)] * 3)
    watching_gemvs = mock.patch.object(gemv, "choose", wraps=gemv.choose)
    with any_config(rank, clusters=draws.choose(0, 1, 2, 3)) as configs, watching_gemvs as gemvs:
        try:
            case(backend, draws)
            assert configs or gemvs.called, "no kernel was generated for the matmul"
        except Exception as error:
            raise AssertionError(f"seed {seed}, {case.__name__}{draws.notes}, {configs}: {error}") from error
