import json
import math
import os
import subprocess
import sys
import time
from argparse import Namespace
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from benchmarks import attention_cases, low_precision_cases, races, resident
from benchmarks.cases import select
from benchmarks.floors import kernels_of
from benchmarks.isolation import Failure, isolated
from benchmarks.workloads import WORKLOADS
from benchmarks.workloads.base import Training
from fusion.runtime.report import KernelReport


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
    for package in WORKLOADS[name].needs:
        pytest.importorskip(package)
    device = "cuda" if WORKLOADS[name].needs and torch.cuda.is_available() else "cpu"
    if device == "cpu" and set(WORKLOADS[name].needs) & {"torchao", "triton"}:
        pytest.skip("it needs a GPU")
    torch.manual_seed(0)
    workload, other = WORKLOADS[name](device, small=True), WORKLOADS[name](device, small=True)
    workload.check(workload.function)

    def wrong(*arguments, **batch):
        if not isinstance(workload, Training):
            return -arguments[0] if name == "triton" else other.function(*arguments, **batch)
        result = workload.function(**batch)
        result.loss = 4 * result.loss.detach() - 3 * result.loss  # The right loss, with wrong gradients.
        return result

    with pytest.raises(AssertionError, match="differs from eager"):
        workload.check(wrong)


def test_launches_are_matched_with_their_graphs_although_kernels_share_names():
    def kernel(name, moved):
        return KernelReport(f"fusion_{name}", "pointwise", "", "", (1, 1, 1), (1, 1, 1), moved)

    forward, backward = [kernel("add", 10), kernel("exp", 20)], [kernel("add", 30), kernel("add", 30), kernel("mul", 4)]
    names = "fusion_add gemm fusion_exp fusion_stray fusion_add fusion_add fusion_mul"
    launches = list(zip(names.split(), [7.0, 6.0, 5.0, 4.0, 1.0, 2.0, 0.5]))
    kernels = kernels_of(launches, [backward, forward], lambda report: report.bytes_moved)
    assert [(each.launches, each.us, each.floor_us) for each in kernels] == [
        (1, 7, 10), (1, 6, None), (1, 5, 20), (1, 4, None), (2, 3, 60), (1, 0.5, 4),
    ]  # fmt: skip


@pytest.mark.long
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


@pytest.mark.long
def test_each_op_agrees_with_eager(tmp_path):
    options = ["--small", "--device", "cpu", "--rounds", "1", "--workers", "1", "--rivals", "eager"]
    command = [sys.executable, "-m", "benchmarks.ops", *options, "--json", tmp_path / "run.json"]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    assert all(list(case["speedups"]) == ["eager"] for case in json.loads((tmp_path / "run.json").read_text())["cases"])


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


OLDER_DEEP_GEMM = """
from fusion.gemm import *

del k_grouped_fp8_gemm_nt_contiguous

def tf32_hc_prenorm_gemm(a, b, d, sqr_sum, num_splits):
    d.fill_(1), sqr_sum.fill_(1)
"""


@pytest.mark.long
def test_each_low_precision_suite_runs(tmp_path):
    """We stand in for DeepGEMM, but for one function that is missing and one that is wrong."""
    (tmp_path / "deep_gemm.py").write_text(OLDER_DEEP_GEMM)
    only = r"grad .* 4096x(4096x7168|7168x576)|(contig|masked|psum|k-gr).*x2048$|bmk|b=(4|4096 h=8) .*1024|skip.* 128x"
    only += "|H=32 D=32|n=2|prenorm 13x.*16"
    options = ["--small", "--device", "cpu", "--backend", "aten", "--rounds", "1", "--only", only, "--cold"]
    command = [sys.executable, "-m", "benchmarks.low_precision", *options, "--json", tmp_path / "run.json"]
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "OMP_NUM_THREADS": "1"}
    root = Path(__file__).parents[1]
    done = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr

    run = json.loads((tmp_path / "run.json").read_text())
    assert {case["suite"] for case in run["cases"]} == set(low_precision_cases.SUITES)
    for case in run["cases"]:
        remark = {"k-grouped": {"note"}, "prenorm": {"error", "note"}, "unmatched": {"refused"}}.get(case["suite"])
        assert (remark or set()) <= set(case["results"]["deep_gemm"])
        is_compared = case["suite"] not in ("prenorm", "unmatched")
        assert bool(case["speedups"]) == (f"\n{case['suite']}: " in done.stdout) == is_compared, case
    assert [type(seconds) for each in run["cold_s"].values() for seconds in each.values()] == [float] * 8


@pytest.mark.long
def test_each_attention_suite_runs(tmp_path):
    only = "^causal 21x777.*bwd|causal-padding.*bwd|^documents.*fwd|^dropout.*fwd|paged-half 16x"
    options = ["--small", "--device", "cpu", "--backend", "aten", "--rounds", "1", "--workers", "1", "--only", only]
    options += ["--rivals", "torch", "--json", tmp_path / "run.json"]
    command = [sys.executable, "-m", "benchmarks.attention", *options]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr

    cases = json.loads((tmp_path / "run.json").read_text())["cases"]
    assert {case["suite"]: [name for name, x in case["results"].items() if x["us"] > 0] for case in cases} == {
        "plain": ["fusion", "auto", "torch"],
        "masks": ["fusion", "torch"],
        "variants": ["fusion", "written"],
        "dropout": ["fusion", "torch"],
        "decoding": ["fusion", "torch"],
    }
    for line in ("plain bwd, auto on torch", "masks bwd", "dropout fwd", "error of fusion"):
        assert f"\n{line}" in done.stdout
    assert cases[-1]["results"]["fusion"]["share"] > 0


@pytest.mark.parametrize("name", ["causal-padding", "causal-dropout"])
def test_an_attention_case_refuses_plain_attention(name):
    case = next(case for case in attention_cases.all_cases(0, 0) if case.kind == name).shrunk()
    arguments = case.arguments("cpu")
    reference = case.reference(arguments)
    assert "error" not in case.check(case.sample(case.contender("torch", None)(arguments)), reference)
    assert "error" in case.check(case.sample([attention_cases.sdpa(*arguments, name == "causal-dropout")]), reference)


@dataclass(frozen=True)
class Fragile(races.Case):
    """A case whose contenders are named for what they do if its suite is "bad"."""

    flops = 1

    def arguments(self, device):
        return [torch.ones(1)]

    def rotated(self, arguments):
        return [arguments]

    def reference(self, arguments):
        return arguments

    def check(self, sample, reference):
        return {}

    def contender(self, name, backend):
        calls = []

        def run(arguments):
            calls.append(name)
            if self.suite == "bad" and name == "raises":
                raise ValueError("no")
            if self.suite == "bad" and (name, len(calls)) in (("crashes", 1), ("crashes when timed", 2)):
                os._exit(3)
            return arguments

        return run


def test_a_contender_that_kills_its_worker_loses_no_other_result():
    names, cases = ["works", "raises", "crashes", "crashes when timed"], [Fragile(x) for x in ("first", "bad", "last")]
    options = Namespace(device="cpu", backend=None, workers=1, rounds=1, time_limit=30, budget=math.inf)
    with closing(resident.Workers(names, options)) as workers:
        workers.build(cases, {})
        results = {case.suite: found for case, found in workers.race(cases)}
    assert {suite: [name for name in names if "us" in found[name]] for suite, found in results.items()} == {
        "first": names,
        "bad": ["works"],
        "last": names,
    }
    assert [results["bad"][name]["error"] for name in names[1:]] == [
        "ValueError: no",
        *["the process died with exit code 3"] * 2,
    ]


@pytest.mark.long
def test_each_loss_suite_runs(tmp_path):
    options = ["--small", "--device", "cpu", "--backend", "aten", "--rounds", "1", "--rivals"]
    command = [sys.executable, "-m", "benchmarks.loss", "--json", tmp_path / "run.json", *options]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    assert {case["suite"] for case in json.loads((tmp_path / "run.json").read_text())["cases"]} == {
        "mean",
        "returned",
        "forms",
    }


@pytest.mark.long
def test_each_quantized_suite_runs(tmp_path):
    options = ["--small", "--device", "cpu", "--backend", "aten", "--rounds", "1", "--rivals", "bf16"]
    command = [sys.executable, "-m", "benchmarks.quantized", "--json", tmp_path / "run.json", *options]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    cases = json.loads((tmp_path / "run.json").read_text())["cases"]
    assert {case["suite"] for case in cases if "bf16" in case["speedups"]} == {"int8", "fp8", "int4"}


@pytest.mark.long
def test_the_autotuning_benchmark_compares_a_default_step_with_a_tuned_one():
    pytest.importorskip("transformers")
    options = "whisper --small --device cpu --contenders default tuned --verdicts"
    command = [sys.executable, "-m", "benchmarks.autotuning", *options.split()]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "tuning speeds it up" in done.stdout and "too small to gain" in done.stdout
