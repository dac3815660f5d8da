"""Writes the tables of docs/performance.md and draws docs/performance.svg from the JSON of benchmark runs."""

import argparse
import json
import shlex
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from benchmarks.results import COMPILERS, TITLES, Mean, Record, cell, plan_cell, problems, suites, time_cell

BEGIN, END = "<!-- results: begin -->", "<!-- results: end -->"
COLUMNS = """\
The tables below are in microseconds. Their last five columns are fusion's: its share of the ceiling, its speed-up
on the best peer, its RMS error against FP64 over eager's, its peak memory beyond the outputs, and the scheduler of
each kernel."""
MARKERS = {
    "fusion": ("o", "#d55e00"),
    "eager": ("x", "#777777"),
    "inductor": ("s", "#0072b2"),
    "nvfuser": ("^", "#009e73"),
    "liger": ("D", "#cc79a7"),
    "fusion-nvfuser": ("v", "#e69f00"),
}


def merge(runs: Sequence[Record]) -> Record:
    """A later run replaces a case whole, so the contenders in one row always ran together."""
    devices = {run["machine"]["device"] for run in runs}
    if len(devices) > 1:
        raise ValueError(f"the runs are from different devices: {', '.join(sorted(devices))}")
    names = list(dict.fromkeys(name for run in runs for name in run["contenders"]))
    versions = {name: version for run in runs for name, version in run["versions"].items()}
    cases: dict[str, Record] = {}
    for case in (case for run in runs for case in run["cases"]):
        earlier = cases.get(case["name"], case)["suites"]
        cases[case["name"]] = {**case, "suites": list(dict.fromkeys([*earlier, *case["suites"]]))}
    return {
        "machine": runs[-1]["machine"],
        "runs": runs,
        "contenders": names,
        "versions": versions,
        "skipped": {name: why for run in runs for name, why in run["skipped"].items() if name not in versions},
        "host": next((run["host"] for run in reversed(runs) if run["host"]), {}),
        "cases": list(cases.values()),
    }


def title(name: str) -> str:
    return TITLES.get(name, name)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    rule = ["---", *["---:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows))


def provenance(run: Record) -> str:
    machine = run["machine"]
    versions = [f"{title(name)} {run['versions'][name]}" for name in ("nvfuser", "liger") if name in run["versions"]]
    software = ", ".join([f"torch {machine['torch']}", *versions])
    lines = [f"Measured on one {machine['device']} with {software}:", ""]
    for part in run["runs"]:
        seed = "" if part["seed"] is None else f", seed {part['seed']}"
        ceiling = part["machine"]["ceiling_bytes_per_us"] / 1e6
        command = shlex.join(without_json(part["command"]))
        lines.append(f"- `python -m benchmarks.memory_bound {command}` (ceiling {ceiling:.3g} TB/s{seed})")
    return "\n".join(lines)


def without_json(arguments: Sequence[str]) -> list[str]:
    """Where a run wrote its results is no part of repeating it."""
    return [word for before, word in zip(["", *arguments], arguments) if "--json" not in (before, word.split("=")[0])]


def means_table(run: Record, names: Sequence[str]) -> str:
    rows = []
    for suite, cases in suites(run).items():
        speed_up = Mean.of(cases, "fusion", "vs_best_peer")
        least = f"{min(speed_up.values):.2f}" if speed_up.values else "-"
        shares = [Mean.of(cases, name, "share").text(".1%") for name in names]
        rows.append([suite, str(speed_up.cases), *shares, speed_up.text(".2f"), least])
    return table(["Suite", "Cases", *map(title, names), "Speed-up on the best peer", "Least speed-up"], rows)


def cases_table(cases: Sequence[Record], names: Sequence[str]) -> str:
    rows = []
    for case in cases:
        ours = case["results"].get("fusion", {})
        rows.append(
            [
                f"`{case['name']}`" + ("" if case["in_means"] else " (left out of means)"),
                cell(case, "floor_us", ".1f"),
                *(time_cell(case["results"].get(name, {})) for name in names),
                cell(ours, "share", ".0%"),
                cell(ours, "vs_best_peer", ".2f"),
                cell(ours, "error_vs_eager", ".2f"),
                f"{ours['extra_bytes'] / 1e6:.1f}" if "extra_bytes" in ours else "-",
                f"`{plan_cell(ours)}`",
            ]
        )
    return table(["Case", "Floor", *map(title, names), "Share", "Speed-up", "Error", "Extra MB", "Kernels"], rows)


def cold_table(run: Record) -> str:
    rows = [
        [
            suite,
            *(Mean.of(cases, name, "cold_s").text(".2f") for name in COMPILERS),
            Mean.of(cases, "fusion", "cold_vs_best_peer").text(".2f"),
        ]
        for suite, cases in suites(run).items()
    ]
    return table(["Suite", *map(title, COMPILERS), "fusion over the faster peer"], rows)


def markdown(run: Record) -> str:
    names = [name for name in run["contenders"] if name not in run["skipped"]]
    parts = [
        provenance(run),
        "### Share of the ceiling",
        "Geometric means. A fraction in brackets says that a mean covers only those cases of the suite.",
        means_table(run, names),
        "![Share of the ceiling for each case and contender](performance.svg)",
        COLUMNS,
    ]
    for suite, cases in suites(run).items():
        parts += [f"### The {suite} suite", cases_table(cases, names)]
    if any("cold_s" in result for case in run["cases"] for result in case["results"].values()):
        parts += ["### Cold time", "Seconds for a first call with empty caches, as geometric means.", cold_table(run)]
    if run["host"]:
        header = ["`F.rms_norm`" if name == "eager" else title(name) for name in run["host"]]
        row = ["Microseconds", *map(time_cell, run["host"].values())]
        parts += ["### Host time", table(["A cached RMSNorm call, 8x1024", *header], [row])]
    if found := list(problems(run)):
        parts += ["### Failures and differences", "\n".join(f"- {line}" for line in found)]
    return "\n\n".join(parts)


def splice(page: str, tables: str) -> str:
    before, begin, rest = page.partition(BEGIN)
    _, end, after = rest.partition(END)
    if not (begin and end):
        raise ValueError(f"the page needs a line {BEGIN} and, after it, a line {END}")
    return f"{before}{BEGIN}\n\n{tables}\n\n{END}{after}"


def chart(run: Record) -> Figure:
    """One panel a suite and one line a case. The core suite repeats cases of the others, so it is drawn only alone."""
    panels = {suite: cases for suite, cases in suites(run).items() if suite != "core"} or suites(run)
    heights = [len(cases) + 1 for cases in panels.values()]
    figure = Figure(figsize=(9, 1.2 + 0.24 * sum(heights)), layout="constrained")
    axes = figure.subplots(len(panels), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    legend = {}
    for axis, (suite, cases) in zip(axes, panels.items()):
        for name, (marker, colour) in MARKERS.items():
            results = [case["results"].get(name, {}) for case in cases]
            if points := [(result["share"], line) for line, result in enumerate(results) if "share" in result]:
                size, layer = (46, 4) if name == "fusion" else (24, 3)
                legend[title(name)] = axis.scatter(*zip(*points), size, marker=marker, color=colour, zorder=layer)
        axis.set_yticks(range(len(cases)), [case["name"] for case in cases], fontsize=8)
        axis.set_ylim(len(cases) - 0.5, -0.5)
        axis.set_title(f"{suite.capitalize()} cases", loc="left", fontsize=10)
        axis.axvline(1, color="black", linewidth=0.8)
        axis.grid(color="#e6e6e6")
        axis.xaxis.set_major_formatter(PercentFormatter(1))
        axis.tick_params(labelbottom=True, labelsize=8)
    axes[-1].set_xlim(left=0)
    axes[-1].set_xlabel(f"Share of the bandwidth ceiling, {run['machine']['device']}")
    figure.legend(legend.values(), legend, loc="outside upper center", ncols=max(1, len(legend)), frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("results", nargs="+", type=Path, help="of several runs, the later replace cases of the earlier")
    parser.add_argument("--docs", type=Path, default=Path("docs"), help="the folder to write in (default: docs)")
    arguments = parser.parse_args()
    page = arguments.docs / "performance.md"
    try:
        run = merge([json.loads(path.read_text()) for path in arguments.results])
        if not run["cases"]:
            raise ValueError("the results hold no case")
        old = page.read_text(encoding="utf-8") if page.exists() else f"# Performance\n\n{BEGIN}\n{END}\n"
        new = splice(old, markdown(run))
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot write {page}: {error}")
    arguments.docs.mkdir(parents=True, exist_ok=True)
    page.write_text(new, encoding="utf-8")
    # A fixed salt and no date, so that the same results draw the same file.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "fusion"}):
        chart(run).savefig(page.with_suffix(".svg"), metadata={"Date": None})
    print(f"Wrote {page} and {page.with_suffix('.svg')}")


if __name__ == "__main__":
    main()
