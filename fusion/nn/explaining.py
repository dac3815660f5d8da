"""Says which operations fuse, why others do not, and what each window compiles to."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fusion.ir import Tensor as Value
from fusion.ir.evaluate import Evaluator
from fusion.nn.fusion_groups import BACKWARD, FORWARD, ROWS, trace
from fusion.nn.launching import executor
from fusion.nn.modules.fuser import RUNNER
from fusion.nn.op_defs import Step
from fusion.nn.planning import Own, Planned, plan
from fusion.nn.quantized import with_arrays
from fusion.nn.rules import fuse
from fusion.nn.tape import Settings
from fusion.runtime import Report
from fusion.runtime.stacking import packed_view

_NOTHING_JOINS = "the next module, if any, is not fusible, has hooks or an extra output, or updates the same state"


@dataclass(frozen=True)
class WindowReport:
    ops: tuple[str, ...]
    rules: tuple[str, ...]
    """Those that joined its operations."""
    ends: str
    """Why the next operation is not in it."""
    forward: Report
    backward: Report | None
    delayed: tuple[Report, ...] = ()
    """One for each weight gradient that waits for `backward_dw`."""
    stacked: tuple[str, ...] = ()
    """The tensors that each call must copy, as the groups' do not lie side by side."""

    def __str__(self) -> str:
        passes = [("forward", self.forward), ("backward", self.backward), *(("delayed", x) for x in self.delayed)]
        lines = [f"fused by the rules: {', '.join(self.rules)}"] * bool(self.rules)
        for name, report in passes:
            if report is not None:
                lines.append(f"{name}: {', '.join(kernel.scheduler for kernel in report.kernels) or 'no kernels'}")
                lines += (f"  {each.op}: {each.reason}" for each in dict.fromkeys(report.fallbacks))
        lines += (f"each call stacks the {name}, as the groups' do not lie side by side" for name in self.stacked)
        return "\n".join([" + ".join(self.ops), textwrap.indent("\n".join([*lines, f"ends, as {self.ends}"]), "  ")])


@dataclass(frozen=True)
class Explanation:
    windows: tuple[WindowReport, ...]

    def __str__(self) -> str:
        return "\n\n".join(map(str, self.windows)) or "No fusible operation ran."


def explain(module: torch.nn.Module, /, *inputs: object) -> Explanation:
    """Compiles the windows of this call, under the current `autocast`, and runs none of them.

    Other modules do run, on zeros and with copies of their buffers.
    """
    windows: list[WindowReport] = []

    def instead(steps: Sequence[Step], tensors: Sequence[Own], settings: Settings, x: Tensor, *_: object) -> Tensor:
        planned, fusion = plan(steps, tensors, settings, x), fuse(steps)
        for each, places in zip(planned, fusion.windows, strict=True):
            rules = tuple(dict.fromkeys(fusion.rules[seam] for seam in places[:-1]))
            ends = fusion.refusals.get(places[-1], _NOTHING_JOINS)
            windows.append(_report(each, rules, ends, x.device))
        last = planned[-1]
        wants_gradient = any(argument.wants_gradient for argument in last.form.arguments)
        dtype = trace(last.form).output.dtype.torch_dtype
        return torch.zeros(last.shape, dtype=dtype, device=x.device, requires_grad=wants_gradient).clone()

    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)  # type: ignore[no-untyped-call]
    token = RUNNER.set(instead)
    try:
        with torch.random.fork_rng(gpus):
            torch.func.functional_call(module, {name: x.clone() for name, x in module.named_buffers()}, inputs)
    finally:
        RUNNER.reset(token)
    return Explanation(tuple(windows))


def _report(planned: Planned, rules: tuple[str, ...], ends: str, device: torch.device) -> WindowReport:
    form, rows = planned.form, planned.given[0]
    sizes = Evaluator({ROWS: rows})

    def example(x: Value) -> Tensor:
        return torch.empty(sizes.all(x.shape), dtype=x.dtype.torch_dtype, device="meta")

    reports = {}
    for name, stage in trace(form).stages.items():
        given = stage.graph.inputs[: len(stage.reads) + len(stage.writes)]
        examples = [example(x) for x in given if isinstance(x, Value)]
        reports[name] = executor(form, stage).explain_example([*examples, rows], device)
    forward, backward = reports.pop(FORWARD), reports.pop(BACKWARD, None)
    ops = tuple(step.name for step in form.steps)
    return WindowReport(ops, rules, ends, forward, backward, tuple(reports.values()), tuple(_scattered(planned)))


def _scattered(planned: Planned) -> Iterator[str]:
    for name, x in with_arrays(planned.tensors).items():
        if not isinstance(x, Tensor) and packed_view(x) is None:
            place, _, own = name.partition(".")
            yield f"{own} of {planned.form.steps[int(place)].name}"
