"""`explain`: which operations fuse, why others do not, and what each fusion group compiles to."""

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
from fusion.nn.op_defs import OpDef
from fusion.nn.planning import OpTensors, PlannedGroup, plan
from fusion.nn.quantized import with_arrays
from fusion.nn.rules import fuse
from fusion.nn.tape import Settings
from fusion.runtime import Report
from fusion.runtime.stacking import packed_view

_NOTHING_JOINS = "the next module, if any, is not fusible, has hooks or an extra output, or updates the same state"


@dataclass(frozen=True)
class FusionGroupReport:
    """One fusion group: its operations, and the kernels of each pass."""

    ops: tuple[str, ...]
    rules: tuple[str, ...]
    """The names of the rules that joined its operations."""
    ends: str
    """Why the next operation is not in this fusion group."""
    forward: Report
    backward: Report | None
    delayed: tuple[Report, ...] = ()
    """A report for each weight gradient that waits for `backward_dw`."""
    stacked: tuple[str, ...] = ()
    """The parameters that each call must stack, because the groups' tensors do not lie side by side in memory."""

    def __str__(self) -> str:
        passes = [("forward", self.forward), ("backward", self.backward), *(("delayed", x) for x in self.delayed)]
        lines = [f"fused by the rules: {', '.join(self.rules)}"] * bool(self.rules)
        for name, report in passes:
            if report is not None:
                lines.append(f"{name}: {', '.join(kernel.scheduler for kernel in report.kernels) or 'no kernels'}")
                lines += (f"  {each.op}: {each.reason}" for each in dict.fromkeys(report.fallbacks))
        lines += (f"each call stacks the {name}, as its groups do not lie side by side" for name in self.stacked)
        return "\n".join([" + ".join(self.ops), textwrap.indent("\n".join([*lines, f"ends, as {self.ends}"]), "  ")])


@dataclass(frozen=True)
class Explanation:
    windows: tuple[FusionGroupReport, ...]
    """A report for each fusion group, in the order in which they run."""

    def __str__(self) -> str:
        return "\n\n".join(map(str, self.windows)) or "No fusible operation ran."


def explain(module: torch.nn.Module, /, *inputs: object) -> Explanation:
    """Compiles the fusion groups of `module(*inputs)` under the current `autocast`, and runs none of them.

    Modules that are not fusible do run, on zeros and with copies of their buffers.
    """
    reports: list[FusionGroupReport] = []

    def explain_ops(
        op_defs: Sequence[OpDef], tensors: Sequence[OpTensors], settings: Settings, x: Tensor, *_: object
    ) -> Tensor:
        planned, fusion = plan(op_defs, tensors, settings, x), fuse(op_defs)
        for each, places in zip(planned, fusion.fusion_groups, strict=True):
            rules = tuple(dict.fromkeys(fusion.rules[boundary] for boundary in places[:-1]))
            ends = fusion.refusals.get(places[-1], _NOTHING_JOINS)
            reports.append(_report(each, rules, ends, x.device))
        last = planned[-1]
        wants_gradient = any(argument.wants_gradient for argument in last.signature.arguments)
        dtype = trace(last.signature).output.dtype.torch_dtype
        return torch.zeros(last.output_shape, dtype=dtype, device=x.device, requires_grad=wants_gradient).clone()

    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)  # type: ignore[no-untyped-call]
    token = RUNNER.set(explain_ops)
    try:
        with torch.random.fork_rng(gpus):
            torch.func.functional_call(module, {name: x.clone() for name, x in module.named_buffers()}, inputs)
    finally:
        RUNNER.reset(token)
    return Explanation(tuple(reports))


def _report(planned: PlannedGroup, rules: tuple[str, ...], ends: str, device: torch.device) -> FusionGroupReport:
    signature, rows = planned.signature, planned.rows
    sizes = Evaluator({ROWS: rows})

    def example(x: Value) -> Tensor:
        return torch.empty(sizes.all(x.shape), dtype=x.dtype.torch_dtype, device="meta")

    reports = {}
    for name, pass_graph in trace(signature).passes.items():
        given = pass_graph.graph.inputs[: len(pass_graph.reads) + len(pass_graph.writes)]
        examples = [example(x) for x in given if isinstance(x, Value)]
        reports[name] = executor(signature, pass_graph).explain_example([*examples, rows], device)
    forward, backward = reports.pop(FORWARD), reports.pop(BACKWARD, None)
    ops = tuple(op_def.name for op_def in signature.op_defs)
    return FusionGroupReport(
        ops, rules, ends, forward, backward, tuple(reports.values()), tuple(_stacked_names(planned))
    )


def _stacked_names(planned: PlannedGroup) -> Iterator[str]:
    for name, x in with_arrays(planned.tensors).items():
        if not isinstance(x, Tensor) and packed_view(x) is None:
            place, _, own = name.partition(".")
            yield f"{own} of {planned.signature.op_defs[int(place)].name}"
