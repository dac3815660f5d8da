"""Random programs give what the aten back end gives. `FUSION_FUZZ_PROGRAMS` sets how many are tried."""

import copy
import os
import random

import pytest
import torch
from random_programs import RandomProgram

import fusion

PROGRAMS = int(os.environ.get("FUSION_FUZZ_PROGRAMS", "40"))
# The third distinct row length is the first that is a kernel argument.
CALLS = ((2, True), (1, False), (0, False), (2, False), (2, True))
"""The shortest size of each call, and whether its inputs are dense."""


def check_program(seed, fd, execute, move_all=list):
    program, rng = RandomProgram(seed, fd), random.Random(seed)
    reference = RandomProgram(seed, fusion.FusionDefinition(backend="aten")).fd
    torch.manual_seed(seed)
    compared = 0
    for shortest, dense in CALLS:
        if (sizes := program.draw_sizes(rng, shortest=shortest)) is None:
            continue
        try:
            inputs = program.draw_inputs(rng, sizes, dense=dense)
            expected = reference.execute(theirs := copy.deepcopy(inputs))
        except RuntimeError:  # An empty dim has no maximum, and no position to gather from.
            continue
        actual = execute(fd, ours := move_all(inputs))
        tensors = [
            pair for pair in zip([*actual, *ours], [*expected, *theirs], strict=True) if torch.is_tensor(pair[0])
        ]
        for got, wanted in tensors:
            tolerance = 0 if program.exact else 1e-8
            torch.testing.assert_close(
                got.cpu(),
                wanted,
                rtol=tolerance,
                atol=tolerance,
                equal_nan=True,
                msg=f"at {[*sizes.values()]}: {{}}".format,
            )
        compared += 1
    return compared


@pytest.mark.parametrize("seed", range(PROGRAMS))
@pytest.mark.parametrize("backend", ["cpu", "emulator", "cuda"], indirect=True)
def test_random_program(backend, seed):
    if not check_program(seed, backend.define(), lambda fd, inputs: fd.execute(inputs), backend.move_all):
        pytest.skip("the program is too large, or has no result, at each size that was drawn")
