"""The benchmark that refits the cost model. The fit is given times that the model itself makes from other constants."""

import itertools
import json
import math
import random
import subprocess
import sys
from argparse import Namespace
from dataclasses import asdict, replace
from pathlib import Path

import pytest

from benchmarks.costs import fit, measure
from benchmarks.costs.candidates import Forced, Search
from benchmarks.costs.problems import FAMILIES, Problem, draw
from benchmarks.costs.records import Timings, record_of
from benchmarks.costs.regression import Model, refit
from fusion.scheduler import gemm
from fusion.scheduler.cost_model import HOPPER_COSTS, SHARE, units
from fusion.scheduler.device import H100

CHANGES = {"dram_bytes": 0.75, "l2_bytes": 0.6, "mma_elements": 1.3, "staged_bytes": 0.6, "split_k_barriers": 1.8}
TRUE = replace(HOPPER_COSTS, **{name: getattr(HOPPER_COSTS, name) * factor for name, factor in CHANGES.items()})
MHZ = 1600
GPU = replace(H100, name="a smaller Hopper", sm_count=114)


@pytest.fixture(scope="module")
def records():
    """A run in which each problem has its own clock, each time has noise, and a few times are far too long."""
    source, made = random.Random(0), []
    for problem in itertools.islice(draw(0, FAMILIES), 24):
        search, mhz = Search.described(problem, GPU), MHZ * source.lognormvariate(0, 0.02)
        outcomes = {}
        for config in search.worth_timing(3, 5, source):
            noise = source.lognormvariate(0, 0.004) * (3 if len(outcomes) == 7 and len(made) % 3 == 0 else 1)
            outcomes[config] = {"us": search.with_costs(TRUE).estimate(config).total() / mhz * noise}
        made.append(record_of(search, outcomes))
    return json.loads(json.dumps(made))


@pytest.fixture(scope="module")
def problems(records):
    return [*map(Timings.of, records)]


def test_each_constant_has_a_unit_that_its_value_suits():
    values = asdict(HOPPER_COSTS)
    assert list(units()) == list(values)
    assert all(unit and 0 < values[name] <= (1 if unit == SHARE else 1e5) for name, unit in units().items())


def test_a_seed_decides_the_problems_and_they_take_every_form():
    first, again, other = (list(itertools.islice(draw(seed, FAMILIES), 40)) for seed in (1, 1, 2))
    assert first == again != other
    assert {(x.family, x.form) for x in first} == {(name, form) for name in FAMILIES for form in FAMILIES[name]}


@pytest.mark.long
def test_the_json_is_enough_to_rebuild_each_estimate(records, problems):
    for record, timings in zip(records, problems, strict=True):
        assert timings.cycles(HOPPER_COSTS) == [each["cycles"] for each in record["candidates"]]


def test_the_fit_recovers_the_constants_and_lowers_the_regret_on_problems_that_it_did_not_see(problems):
    fitted, held_out = problems[:16], problems[16:]
    start = Model.with_best_clocks(HOPPER_COSTS, fitted)
    model, known = refit(fitted, start)

    assert model.mhz == {GPU.name: pytest.approx(MHZ, rel=0.08)}
    for name, factor in CHANGES.items():  # With so few problems, the prior holds some of them back.
        assert abs(math.log(getattr(model.costs, name) / getattr(TRUE, name))) < abs(math.log(factor)) / 2, name
        assert known[name] > 0.3
    assert (model.costs.gathered_line, known["gathered_line"]) == pytest.approx((HOPPER_COSTS.gathered_line, 0))
    before, after = fit.scores(start, held_out), fit.scores(model, held_out)
    assert fit.mean_regret(after) < min(fit.mean_regret(before) / 2, 0.005)
    assert fit.mean_error(after) < fit.mean_error(before) / 2


def test_the_report_has_each_constant_and_leaves_out_what_failed(records, tmp_path, capsys):
    sides = [[x for x in records if fit.is_held_out(Problem(**x["problem"])) == side][:2] for side in (True, False)]
    kept = [x | {"candidates": [*x["candidates"][:3], {"error": "wrong"}]} for side in sides for x in side]
    (path := tmp_path / "run.json").write_text(json.dumps({"problems": [*kept, {"error": "the process died"}]}))
    fit.fit(Namespace(runs=[path], worst=1))

    lines = capsys.readouterr().out.splitlines()
    assert lines[0] == "12 candidates of 4 problems"
    assert all(any(x.startswith(f"{name} ") and x.endswith(unit) for x in lines) for name, unit in units().items())
    assert [x.split()[:4] for x in lines if x.startswith("all held")] == [["all", "held", "out", "2"]]

    path.write_text(json.dumps({"problems": sides[0]}))
    with pytest.raises(SystemExit, match="too few"):
        fit.fit(Namespace(runs=[path], worst=1))


@pytest.mark.parametrize("form", ["nt", "residual"])
def test_each_candidate_has_its_own_kernel_and_one_that_writes_nothing_is_not_timed(form):
    problem = Problem("model", form, 1, 72, 128, 256)
    arguments, usual = problem.case.arguments("cpu"), gemm.choose
    configs = Search.of(problem, arguments, "emulator").worth_timing(1, 2, random.Random(0))
    runs = {x: Forced(problem.case, arguments, "emulator", lambda *_, x=x: x) for x in configs[:2]}
    assert [run.compile(arguments).kernels[0].schedule for run in runs.values()] == [*map(str, runs)]
    assert gemm.choose is usual

    runs[configs[2]] = lambda given: [given[2].new_empty(72, 128)]
    outcomes = measure._race(problem, runs, Namespace(seed=0, device="cpu", small=True, rounds=1))
    assert [("us" in each, "error" in each) for each in outcomes.values()] == [(True, False)] * 2 + [(False, True)]


@pytest.mark.long
def test_each_form_is_measured_on_the_emulator(tmp_path):
    options = "measure --small --device cpu --seed 0 --count 40 --best 1 --others 1 --rounds 1 --workers 1 --budget 800"
    command = [sys.executable, "-m", "benchmarks.costs", *options.split(), "--json", tmp_path / "run.json"]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr

    records = json.loads((tmp_path / "run.json").read_text())["problems"]
    assert {x["problem"]["form"] for x in records} == {form for forms in FAMILIES.values() for form in forms}
    for record in records:
        assert Timings.of(record).cycles(HOPPER_COSTS) == [each["cycles"] for each in record["candidates"]]
