"""The tables of `benchmarks.models`. As a program, it draws the chart of a run's JSON."""

import argparse
import json
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarks.floors import Kernel
from benchmarks.workloads import LANGUAGE_MODELS
from fusion.runtime import Report

Result = dict[str, Any]

HEADER = "| Workload | Step, ms | Peak memory, GB | Cold time, s |\n|---|---|---|---|"
FIGURES = {"ms": "step time", "peak_gb": "peak memory", "cold_s": "cold time"}
NOTABLE = 0.02
"""The share of a step's kernel time from which a generated kernel is listed."""


def ratio(result: Result, key: str) -> float | None:
    ours, theirs = (result.get(name, {}).get(key) for name in ("fusion", "inductor"))
    return ours / theirs if ours and theirs else None


def cell(result: Result, key: str) -> str:
    figures = " / ".join(f"{each[key]:.4g}" if key in each else "-" for each in result.values())
    return f"{figures} = {found:.3f}" if (found := ratio(result, key)) else figures


def row(workload: str, result: Result) -> str:
    return f"| {workload} | {' | '.join(cell(result, key) for key in FIGURES)} |"


def summary(run: Result) -> str:
    return "\n".join(_summary(run["results"], run["limits"]))


def _summary(results: dict[str, Result], limits: dict[str, float] | None) -> Iterator[str]:
    for key, title in FIGURES.items():
        if all(ratios := [ratio(results.get(name, {}), key) for name in LANGUAGE_MODELS]):
            yield f"\nThe language models' {title}, as a geometric mean: {statistics.geometric_mean(ratios):.3f}"
    if limits:
        yield f"\nFloors are at {limits['bytes_per_us'] / 1e6:.2f} TB/s and {limits['flops_per_us'] / 1e6:.0f} TFLOP/s."
    for workload, result in results.items():
        yield from (
            f"\n{workload} failed with {name}: {each['failure']}" for name, each in result.items() if "failure" in each
        )
        if "kernels" in (ours := result.get("fusion", {})):
            yield f"\n{workload}: kernels take {cell(result, 'kernels_ms')} ms"
            for kernel in (Kernel(**each) for each in ours["kernels"]):
                if kernel.name.startswith("fusion_") and kernel.us > NOTABLE * 1e3 * ours["kernels_ms"]:
                    yield _line(kernel, 1e3 * ours["kernels_ms"])


def _line(kernel: Kernel, step_us: float) -> str:
    floor = f"{kernel.floor_us / kernel.us:4.0%} of its floor" if kernel.floor_us else ""
    return f"  {kernel.us / step_us:5.1%} {kernel.us:8.0f} us {kernel.launches:4} x {floor:17} {kernel.name[:110]}"


def details(kernels: Sequence[Kernel], reports: Sequence[Report]) -> str:
    """Every kernel of a step, the plan of each graph, and the sources of the longest generated kernels."""
    total = sum(each.us for each in kernels)
    lines = [_line(each, total) + (f"\n{'':12}{each.report.schedule}" if each.report else "") for each in kernels]
    sources = [each.report.source for each in kernels if each.report and each.us > NOTABLE / 2 * total]
    return "\n\n".join(["\n".join(lines), *map(str, reports), *sources])


def chart(run: Result) -> Figure:
    """A bar for each workload, with its speed-up over Inductor."""
    speedups = {name: 1 / found for name, result in run["results"].items() if (found := ratio(result, "ms"))}
    figure = Figure(figsize=(7, 0.9 + 0.24 * len(speedups)), layout="constrained")
    axis = figure.subplots()
    colours = ["#1f77b4" if name in LANGUAGE_MODELS else "#9ecae1" for name in speedups]
    axis.bar_label(axis.barh(list(speedups), list(speedups.values()), color=colours), fmt="%.2f", padding=3)
    axis.axvline(1, color="black", linewidth=0.8)
    axis.invert_yaxis()
    axis.margins(x=0.08, y=0.02)
    axis.spines[["top", "right"]].set_visible(False)
    axis.set_xlabel(f"Speed-up over Inductor, by the wall clock, on an {run['card']}")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.model_report", description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--chart", type=Path, default=Path("docs/models.svg"))
    arguments = parser.parse_args()
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "fusion"}):
        chart(json.loads(arguments.results.read_text())).savefig(arguments.chart, metadata={"Date": None})


if __name__ == "__main__":
    main()
