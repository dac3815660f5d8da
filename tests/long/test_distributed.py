"""The slow checks of sharded definitions: many random programs, generated kernels, and the example under torchrun."""

import subprocess
import sys
from pathlib import Path

import pytest
from distributed.fuzzing import check_programs
from distributed.programs import CASES, check_case
from distributed.ranks import Ranks

pytestmark = pytest.mark.long

ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture
def four():
    ranks = Ranks(4)
    yield ranks
    ranks.close()


@pytest.mark.parametrize(("backend", "seeds"), [("aten", range(100, 300)), ("cpu", range(300, 320))])
def test_randomly_sharded_programs_match_one_device(four, backend, seeds):
    assert sum(four.run(check_programs, [seed], backend)[0] for seed in seeds) >= len(seeds)


@pytest.mark.parametrize("backend", ["cpu", "emulator"])
@pytest.mark.parametrize("name", CASES)
def test_a_block_in_generated_kernels(four, name, backend):
    four.run(check_case, name, False, backend)


def test_the_example_runs_under_torchrun():
    command = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", "examples/parallel_block.py"]
    done = subprocess.run([sys.executable, *command], cwd=ROOT, capture_output=True, text=True, timeout=300)

    assert done.returncode == 0, done.stderr
    assert (done.stdout.count("all_gather"), done.stdout.count("reduce_scatter")) == (2, 2)
