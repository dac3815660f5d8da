"""The example and the benchmark of `fusion.nn`."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.long


def run(module, *arguments, **environment):
    command = [sys.executable, "-m", module, *map(str, arguments)]
    root = Path(__file__).resolve().parents[2]
    done = subprocess.run(command, cwd=root, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_fp8_ends_within_two_percent_of_bf16(tmp_path):
    output = run("examples.mixture_of_experts", "--plot", tmp_path / "losses.png")
    bf16, fp8 = map(float, re.findall(r"is (\S+) on held-out", output))
    assert bf16 < 2 and fp8 != bf16 and fp8 == pytest.approx(bf16, rel=0.02)
    assert (tmp_path / "losses.png").read_bytes().startswith(b"\x89PNG")


def test_the_benchmark_runs(tmp_path):
    """We stand in for DeepGEMM."""
    (tmp_path / "deep_gemm.py").write_text("from fusion.gemm import *")
    options = "--small", "--device", "cpu", "--backend", "aten", "--rounds", 1, "--json", tmp_path / "run.json"
    run("benchmarks.experts", *options, PYTHONPATH=str(tmp_path), OMP_NUM_THREADS="1")
    cases = json.loads((tmp_path / "run.json").read_text())["cases"]
    assert [list(case["speedups"]) for case in cases] == [["deep_gemm"], ["inductor"]], cases
