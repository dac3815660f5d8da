import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from benchmarks.cases import select
from benchmarks.isolation import Failure, isolated
from benchmarks.workloads import WORKLOADS


@pytest.mark.parametrize(
    ("suites", "only"), [(["core"], "."), (["measured", "added"], "cross_entropy")], ids=["core", "cross-entropy"]
)
def test_cases_are_right_and_one_kernel_on_the_emulator(tmp_path, suites, only):
    options = f"--suite {' '.join(suites)} --only {only} --small --device cpu --backend emulator"
    options += " --contenders fusion eager"
    command = [sys.executable, "-m", "benchmarks.memory_bound", *options.split(), "--json", tmp_path / "run.json"]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr

    cases = json.loads((tmp_path / "run.json").read_text())["cases"]
    assert [case["name"] for case in cases] == [case.shrunk().name for case in select(suites, only, None, 0)]
    for case in cases:
        ours, eager = case["results"]["fusion"], case["results"]["eager"]
        assert ours["us"] > 0 and eager["us"] > 0 and "wrong" not in ours
        assert len(ours["schedulers"]) == 1 and not ours["fallbacks"]


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_model_workload_accepts_eager_and_refuses_a_wrong_result(name):
    workload, other = WORKLOADS[name]("cpu", small=True), WORKLOADS[name]("cpu", small=True)
    workload.check(workload.function)

    def wrong(*arguments, **batch):
        result = workload.function(*arguments, **batch)
        if name == "decoding":
            return other.function(*arguments)
        result.logits, result.loss = -result.logits, result.loss * -3 if "labels" in batch else None
        return result

    with pytest.raises(AssertionError, match="differs from eager"):
        workload.check(wrong)


def test_each_matmul_suite_runs(tmp_path):
    only = "x7168x2048$|x256x7168$|grad .* 7168x4096x2048|4096x2048x7168|random|swiglu gpt2"
    options = ["--small", "--device", "cpu", "--count", "2", "--seed", "0", "--rounds", "1", "--only", only]
    options += ["--rivals", "cublas", "eager", "--json", tmp_path / "run.json"]
    command = [sys.executable, "-m", "benchmarks.matmul", *options]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr

    cases = json.loads((tmp_path / "run.json").read_text())["cases"]
    assert {case["suite"] for case in cases} == {"dense", "decode", "random", "fused"}
    for case in cases:
        assert list(case["speedups"]) == ["eager" if case["suite"] == "fused" else "cublas"]
        assert f"{case['suite']}: " in done.stdout


def test_a_job_that_raises_crashes_or_hangs_stops_no_other():
    jobs = {
        "raises": lambda: 1 / 0,
        "crashes": lambda: os._exit(3),
        "hangs": lambda: time.sleep(60),
        "works": lambda: 7,
    }
    assert dict(isolated(lambda name: jobs[name](), list(jobs), time_limit_s=2)) == {
        "raises": Failure("ZeroDivisionError: division by zero"),
        "crashes": Failure("the process died with exit code 3"),
        "hangs": Failure("stopped after 2 s"),
        "works": 7,
    }
