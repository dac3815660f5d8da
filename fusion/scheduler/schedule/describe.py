"""Says what a schedule computes: in a kernel's name, and in the comment that opens its source."""

from __future__ import annotations

from fusion.ir.dtypes import DataType
from fusion.ir.ops import OPS
from fusion.ir.scalar import walk
from fusion.scheduler.schedule.buffers import GLOBAL, buffers_in
from fusion.scheduler.schedule.computes import Accumulate, PrefixScan, Store, expressions
from fusion.scheduler.schedule.stages import Schedule

_INTRINSICS = {"multiply_add": "mul", "exp2_approx": "exp", "fast_erf_plus_one": "erf"}
_COMMONPLACE = {"add", "sub", "mul", "neg", "where"}


def operations(schedule: Schedule) -> list[str]:
    """The reductions and the elementwise ops, each once, in order of first use."""
    names: list[str] = []
    for stage in schedule.stages:
        for compute in stage.computes:
            data = (x for x in walk(compute.expressions) if x.dtype is not DataType.Index)
            names += (name for x in data if (name := _INTRINSICS.get(x.attr) if x.op == "intrinsic" else x.op) in OPS)
            names += compute.combiner.ops if isinstance(compute, Accumulate | PrefixScan) else ()
    return list(dict.fromkeys(names))


def short_name(schedule: Schedule) -> str:
    """Up to four of the schedule's most telling ops, for the kernel's name."""
    names = operations(schedule)
    return schedule.title or "_".join(([name for name in names if name not in _COMMONPLACE] or names or ["copy"])[:4])


def describe(schedule: Schedule) -> str:
    """One sentence that says which buffers the kernel computes, from which, and with what ops."""
    computes = [compute for stage in schedule.stages for compute in stage.computes]
    loaded = buffers_in([*schedule.operands, *expressions(computes)])
    read = [buffer.name for buffer in loaded if buffer.memory is GLOBAL]
    written = [each.buffer.name for each in computes if isinstance(each, Store) and each.buffer.memory is GLOBAL]
    using = f", using {', '.join(names)}" if (names := operations(schedule)) else ""
    return f"Computes {', '.join(dict.fromkeys(written))}" + (f" from {', '.join(read)}" if read else "") + f"{using}."
