"""Training steps and decoding of `transformers` models under `torch.compile`, with fusion and with Inductor.

Each contender has a process of its own, so that neither warms the other's caches or adds to its peak memory. The two
then take turns on the GPU, so that both meet the same clocks.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import torch

from benchmarks.workloads import DEFAULTS, WORKLOADS, WarmUp

CONTENDERS = ("fusion", "inductor")
FORK = multiprocessing.get_context("fork")
ROUNDS = 7
ROUND_SECONDS = 0.25
TRAINING_RATIOS = {"ms": "step time", "peak_gb": "peak memory", "cold_s": "cold time"}

Children = dict[str, ProcessPoolExecutor]


class Contender:
    """One back end on one workload. It lives in a child process."""

    current: "Contender"

    def __init__(self, name: str, device: str, small: bool, folder: str) -> None:
        caches = {variable: f"{folder}/{variable}" for variable in ("FUSION", "TORCHINDUCTOR", "TRITON")}
        os.environ.update({f"{variable}_CACHE_DIR": path for variable, path in caches.items()}, CUDA_CACHE_DISABLE="1")
        self.name, self.device, self.small = name, device, small
        warm_up = WarmUp(device, small)
        warm_up.step(self._compile(warm_up))
        Contender.current = self

    def _compile(self, workload):
        if self.name == "inductor":
            return torch.compile(workload.function, options={"triton.cudagraphs": workload.cuda_graphs})
        import fusion  # noqa: F401 - it need not be installed

        options = {"strict": True, "cuda_graphs": workload.cuda_graphs}
        return torch.compile(workload.function, backend="fusion", options=options)

    def start(self, workload: str) -> dict[str, float]:
        torch.manual_seed(0)
        self.workload = WORKLOADS[workload](self.device, self.small)
        self.compiled = self._compile(self.workload)
        found = {"cold_s": self.seconds(1)}
        self.seconds(3)
        if self.device == "cuda":
            torch.cuda.reset_peak_memory_stats()
            self.seconds(1)
            found["peak_gb"] = torch.cuda.max_memory_allocated() / 1e9
        found["error"] = self.workload.check(self.compiled)
        if self.device == "cuda":
            torch.cuda.empty_cache()
        self.seconds(2)
        return found

    def finish(self) -> None:
        del self.workload, self.compiled
        if self.device == "cuda":
            torch.cuda.empty_cache()

    def seconds(self, steps: int) -> float:
        """The wall time of one step."""
        synchronize = torch.cuda.synchronize if self.device == "cuda" else lambda: None
        synchronize()
        start = time.perf_counter()
        for _ in range(steps):
            self.workload.step(self.compiled)
        synchronize()
        return (time.perf_counter() - start) / steps


def _call(method: str, *arguments):
    return getattr(Contender.current, method)(*arguments)


def start_children(stack: ExitStack, workloads: list[str], device: str, small: bool) -> dict[str, Children]:
    """Starts a process for each contender. They all start up at once, and then wait idle for their turn."""

    def child(name: str) -> ProcessPoolExecutor:
        setting = name, device, small, stack.enter_context(tempfile.TemporaryDirectory())
        return stack.enter_context(ProcessPoolExecutor(1, FORK, Contender, setting))

    children = {workload: {name: child(name) for name in CONTENDERS} for workload in workloads}
    for ready in [each.submit(os.getpid) for pair in children.values() for each in pair.values()]:
        ready.result()
    return children


def measure(workload: str, children: Children) -> dict[str, dict[str, float]]:
    results = {name: child.submit(_call, "start", workload).result() for name, child in children.items()}
    steps = max(round(ROUND_SECONDS / children["fusion"].submit(_call, "seconds", 2).result()), 1)
    times = {name: [] for name in CONTENDERS}
    for turn in range(ROUNDS):
        for name in CONTENDERS[:: 1 if turn % 2 else -1]:
            times[name].append(children[name].submit(_call, "seconds", steps).result())
    for name, child in children.items():
        results[name]["ms"] = 1e3 * statistics.median(times[name])
        child.submit(_call, "finish").result()
    return results


def ratio(result: dict[str, dict[str, float]], key: str) -> float:
    return result["fusion"][key] / result["inductor"][key]


def row(name: str, result: dict[str, dict[str, float]]) -> str:
    def cell(key: str) -> str:
        if key not in result["fusion"]:
            return "-"
        return f"{result['fusion'][key]:.4g} / {result['inductor'][key]:.4g} = {ratio(result, key):.3f}"

    return f"| {name} | {' | '.join(map(cell, TRAINING_RATIOS))} |"


def _card(device: str) -> str:
    return torch.cuda.get_device_name() if device == "cuda" else "a CPU"


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "workloads",
        nargs="*",
        metavar="workload",
        help=f"of {', '.join(WORKLOADS)}; by default, those that suit the device",
    )
    parser.add_argument("--device", default="cuda", choices=("cuda", "cpu"))
    parser.add_argument("--small", action="store_true", help="tiny models, to try the benchmark itself")
    parser.add_argument("--json", type=Path, help="where to write the results")
    arguments = parser.parse_args(argv)
    if unknown := set(arguments.workloads) - set(WORKLOADS):
        parser.error(f"there is no workload {', '.join(sorted(unknown))}; the choices are {', '.join(WORKLOADS)}")

    # Children are forked, so this process must never touch CUDA.
    with ProcessPoolExecutor(1, FORK) as child:
        card = child.submit(_card, arguments.device).result()
    print(f"{card}, torch {torch.__version__}. Each cell is fusion / Inductor.\n")
    print("| Workload | Step, ms | Peak memory, GB | Cold time, s |\n|---|---|---|---|", flush=True)
    results = {}
    with ExitStack() as stack:
        started = start_children(
            stack, arguments.workloads or DEFAULTS[arguments.device], arguments.device, arguments.small
        )
        for name, children in started.items():
            results[name] = measure(name, children)
            print(row(name, results[name]), flush=True)
    if training := [result for name, result in results.items() if WORKLOADS[name].in_means]:
        keys = [key for key in TRAINING_RATIOS if key in training[0]["fusion"]]
        means = {key: statistics.geometric_mean(ratio(result, key) for result in training) for key in keys}
        print(f"\nTraining, geometric means: {', '.join(f'{TRAINING_RATIOS[key]} {means[key]:.3f}' for key in keys)}")
    if arguments.json:
        arguments.json.parent.mkdir(parents=True, exist_ok=True)
        arguments.json.write_text(json.dumps({"card": card, "torch": str(torch.__version__), "results": results}))


if __name__ == "__main__":
    main()
