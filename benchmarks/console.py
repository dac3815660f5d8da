"""The compact table that ends a run."""

from collections.abc import Sequence

from benchmarks.results import COMPILERS, Mean, Record, cell, plan_cell, problems, suites, time_cell

MAX_CHARACTERS = 8800


def summary(run: Record) -> str:
    machine = run["machine"]
    seed = "" if run["seed"] is None else f", seed {run['seed']}"
    ceiling = machine["ceiling_bytes_per_us"] / 1e6
    lines = [
        f"{machine['device']}, torch {machine['torch']}, ceiling {ceiling:.3g} TB/s{seed}",
        "Times in us. For fusion: share of the ceiling, speed-up on the best peer, RMS error over eager's, extra MB.",
    ]
    names = [name for name in run["contenders"] if name not in run["skipped"]]
    if run["cases"]:
        lines += _aligned(_case_rows(run, names))
    lines += [_means(suite, cases, names) for suite, cases in suites(run).items()]
    if run["host"]:
        lines.append("host us: " + ", ".join(f"{name} {time_cell(result)}" for name, result in run["host"].items()))
    found = list(problems(run))
    while found and len("\n".join([*lines, found[0]])) < MAX_CHARACTERS:
        lines.append(found.pop(0))
    if found:
        lines.append(f"and {len(found)} more problems, which the JSON holds")
    return "\n".join(lines)


def _case_rows(run: Record, names: Sequence[str]) -> list[list[str]]:
    cold = [name for name in COMPILERS if any("cold_s" in case["results"].get(name, {}) for case in run["cases"])]
    cold_title = ["cold s " + "/".join(name[0] for name in cold)] if cold else []
    rows = [["case", "floor", *names, "share", "peer", "err", "MB", *cold_title, "kernels"]]
    for case in run["cases"]:
        results = case["results"]
        ours = results.get("fusion", {})
        rows.append(
            [
                case["name"] + ("" if case["in_means"] else " (no mean)"),
                cell(case, "floor_us", ".1f"),
                *(time_cell(results.get(name, {})) for name in names),
                cell(ours, "share", ".0%"),
                cell(ours, "vs_best_peer", ".2f"),
                cell(ours, "error_vs_eager", ".2f"),
                f"{ours['extra_bytes'] / 1e6:.1f}" if "extra_bytes" in ours else "-",
                *(["/".join(cell(results.get(name, {}), "cold_s", ".2f") for name in cold)] if cold else []),
                plan_cell(ours)[:30],
            ]
        )
    return rows


def _means(suite: str, cases: Sequence[Record], names: Sequence[str]) -> str:
    line = f"{suite} geomean: " + ", ".join(f"{name} {Mean.of(cases, name, 'share').text('.1%')}" for name in names)
    speed_up, cold = Mean.of(cases, "fusion", "vs_best_peer"), Mean.of(cases, "fusion", "cold_vs_best_peer")
    if (on_inductor := Mean.of(cases, "fusion", "vs_inductor")).values:
        line += f"; vs Inductor {on_inductor.text('.3f')}"
    if speed_up.values:
        line += f"; vs best peer {speed_up.text('.3f')}, least {min(speed_up.values):.2f}"
    if cold.values:
        line += f"; cold vs best peer {cold.text('.2f')}"
    return line


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return [
        " ".join([first.ljust(widths[0]), *map(str.rjust, middle, widths[1:]), last]) for first, *middle, last in rows
    ]
