"""Prints kernel IR as CUDA C++."""

from __future__ import annotations

import itertools
import math
import textwrap
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from fusion.backends.code import KernelCode
from fusion.backends.cuda.expressions import Expressions, is_plain_variable
from fusion.backends.table import Table
from fusion.ir.dtypes import DataType
from fusion.ir.layout import VECTOR_BYTES
from fusion.ir.scalar import Scalar, as_index, walk
from fusion.lowering.kernel import Assign, Block, Declare, Effect, For, If, Kernel, Move, indexes_registers, scalars
from fusion.lowering.signature import Signature
from fusion.scheduler.nest import THREADS, ParallelType
from fusion.scheduler.schedule import LOCAL, Buffer, buffers_in

_FORMATS = {"bool": "?", "i32": "i", "i64": "q", "u64": "Q", "float": "f", "double": "d"}
_BUILTINS = {
    ParallelType.block_x: "threadIdx.x",
    ParallelType.block_y: "threadIdx.y",
    ParallelType.block_z: "threadIdx.z",
    ParallelType.grid_y: "blockIdx.y",
    ParallelType.grid_z: "blockIdx.z",
}
_SHORT_LOOP = 32
_LOOP_NAMES = {ParallelType.serial: "i", ParallelType.unroll: "u", ParallelType.unswitch: "u"}


def print_kernel(
    kernel: Kernel, signature: Signature, name: str, comment: str, *, wide_indices: bool, capacity: int | None = None
) -> KernelCode:
    """With a `capacity`, the kernel runs up to that many jobs, and takes a table of their arguments."""
    printer = _Printer()
    x, y, z = (int(kernel.extent(dimension).value) for dimension in THREADS)
    cluster = int(kernel.extent(ParallelType.cluster).value)
    index_type = "i64" if wide_indices else "i32"
    parameters = list(_parameters(signature, index_type))
    declared = [f"{each.type} {each.name}" for each in parameters]
    attributes = f"KERNEL({x * y * z}, {kernel.schedule.min_blocks})" + f" CLUSTER({cluster})" * (cluster > 1)

    printer.lines += [f"// {line}" for paragraph in comment.splitlines() for line in textwrap.wrap(paragraph, 117)]
    printer.lines += ['#include "prelude.cuh"', *['#include "jobs.cuh"'] * (capacity is not None)]
    printer.lines += [f"using index_t = {index_type};", ""]
    if capacity is None:
        printer.line(attributes)
        header, block_index = f"void {name}({', '.join(declared)})", "blockIdx.x"
    else:
        header, block_index = f"INLINE void run_job({', '.join(['u32 block', *declared])})", "block"
    with printer.scope(header):
        printer.launch_indices(kernel, cluster, block_index)
        shared_bytes = printer.shared_memory(signature.shared)
        printer.body(kernel.body)
    formats, table = "".join(each.format for each in parameters), None
    if capacity is not None:
        printer.job_kernel(attributes, name, parameters, capacity)
        names = (*(each.name for each in parameters), "first_block")
        formats, table = "s", Table(capacity, names, f"{formats}I", fixed=len(signature.sizes) + 1)
    return KernelCode(name, "\n".join([*printer.lines, ""]), formats, (x, y, z), cluster, shared_bytes, table)


class _Parameter(NamedTuple):
    type: str
    name: str
    format: str


def _parameters(signature: Signature, index_type: str) -> Iterator[_Parameter]:
    for buffer in signature.tensors:
        element = f"{'' if buffer in signature.written else 'const '}{buffer.dtype.c_name}"
        yield _Parameter(f"Global<{element}>", buffer.name, "P")
    for symbol in (*signature.values, *signature.sizes):
        c_name = symbol.dtype.c_name
        yield _Parameter(c_name, symbol.name, _FORMATS[index_type if symbol.dtype is DataType.Index else c_name])


def _uses_data(x: Scalar) -> bool:
    return any(each.op in ("load", "checked") for each in walk([x]))


class _Printer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.depth = 0
        self.indices: dict[Scalar, str] = {}
        self.temporaries = itertools.count()

    def line(self, text: str) -> None:
        self.lines.append("  " * self.depth + text)

    @contextmanager
    def scope(self, header: str, end: str = "}") -> Iterator[None]:
        self.line(f"{header} {{")
        self.depth += 1
        yield
        self.depth -= 1
        self.line(end)

    def temporary(self, dtype: DataType, text: str) -> str:
        name = f"t{next(self.temporaries)}"
        self.line(f"const {dtype.c_name} {name} = {text};")
        return name

    def expressions(self, *roots: Scalar) -> Expressions:
        return Expressions(roots, self.indices, self.temporary)

    def job_kernel(self, attributes: str, name: str, parameters: list[_Parameter], capacity: int) -> None:
        """The entry point, in which a block finds its job and calls `run_job` on that row of the table."""
        self.line("")
        with self.scope("struct Jobs", end="};"):
            for each in parameters:
                self.line(f"{each.type} {each.name}[{capacity}];")
            self.line(f"u32 first_block[{capacity}];")
        self.lines += ["", attributes]
        cells = (
            ("in_global_memory({})" if x.format == "P" else "{}").format(f"jobs.{x.name}[job]") for x in parameters
        )
        with self.scope(f"void {name}(GRID_CONSTANT(Jobs) jobs)"):
            self.line("const int job = find_job(jobs.first_block, blockIdx.x);")
            self.line(",\n          ".join(["run_job(blockIdx.x - jobs.first_block[job]", *cells]) + ");")

    def launch_indices(self, kernel: Kernel, cluster: int, block: str) -> None:
        used = set(walk(scalars(kernel.body)))
        clustered = {ParallelType.cluster: f"{block} % {cluster}", ParallelType.grid_x: f"{block} / {cluster}"}
        builtins = _BUILTINS | (clustered if cluster > 1 else {ParallelType.grid_x: block})
        for dimension, index in kernel.launch.items():
            if index in used:
                self.indices[index] = index.name
                self.line(f"const index_t {index.name} = {builtins[dimension]};")
                if dimension in THREADS:
                    self.line(f"ASSUME({index.name} >= 0 && {index.name} < {index.args[0].value});")

    def shared_memory(self, buffers: tuple[Buffer, ...]) -> int:
        used = 0
        for buffer in buffers:
            element = buffer.dtype.c_name
            self.line(f"Shared<{element}> {buffer.name} = shared<{element}>({used}, {buffer.size.value});")
            used += math.ceil(buffer.size.value * buffer.dtype.itemsize / VECTOR_BYTES) * VECTOR_BYTES
        return used

    def body(self, block: Block) -> None:
        """The block, after a name for each quotient and remainder that is fixed in it and that it uses repeatedly."""
        uses = Counter(x for root in scalars(block) for x in walk([root], self.indices) if x.op in ("//", "%"))
        for x, count in uses.items():
            if count > 1 and x not in self.indices and x.variables <= self.indices.keys() and not _uses_data(x):
                self.indices[x] = self.temporary(x.dtype, self.expressions(x)[x])
        self.block(block)

    def block(self, block: Block) -> None:
        for statement in block:
            match statement:
                case For():
                    self.loop(statement)
                case If():
                    self.branch(statement)
                case Declare(buffer) if is_plain_variable(buffer):
                    self.line(f"{buffer.dtype.c_name} {buffer.name}{{}};")
                case Declare(buffer):
                    self.line(f"Registers<{buffer.dtype.c_name}, {buffer.size.value}> {buffer.name};")
                case Assign():
                    self.assign(statement)
                case Move():
                    self.move(statement)
                case Effect(function, arguments):
                    text = self.expressions(*(each for each in arguments if isinstance(each, Scalar)))
                    printed = (text[each] if isinstance(each, Scalar) else each.name for each in arguments)
                    self.line(f"{function}({', '.join(printed)});")
                case _:
                    raise AssertionError(f"{statement} was not lowered")

    def loop(self, loop: For) -> None:
        extent = loop.index.args[0]
        stem = _LOOP_NAMES[loop.kind]
        name = next(
            name
            for name in itertools.chain([stem], (f"{stem}{n}" for n in itertools.count(1)))
            if name not in self.indices.values()
        )
        bound = self.expressions(extent)[extent]
        outside, self.indices = self.indices, self.indices | {loop.index: name}
        is_short = extent.is_constant and extent.value <= _SHORT_LOOP
        unrolled = loop.kind is not ParallelType.serial or (is_short and indexes_registers(loop))
        self.line("#pragma unroll" if unrolled else "#pragma unroll 1")
        with self.scope(f"for (index_t {name} = 0; {name} < {bound}; ++{name})"):
            self.body(loop.body)
        self.indices = outside

    def branch(self, branch: If) -> None:
        with self.scope(f"if ({self.expressions(branch.test)[branch.test]})"):
            self.block(branch.body)
        if branch.otherwise:
            self.lines.pop()
            with self.scope("} else"):
                self.block(branch.otherwise)

    def assign(self, assign: Assign) -> None:
        text = self.expressions(*assign.values, *(place.args[0] for place in assign.places))
        values = [text[value] for value in assign.values]
        for number, value in enumerate(assign.values):
            overwritten = {place.attr for place in assign.places[:number]}
            if overwritten.intersection(buffers_in([value])):
                values[number] = self.temporary(value.dtype, values[number])
        for place, printed in zip(assign.places, values, strict=True):
            buffer, offset = place.attr, text[place.args[0]]
            if is_plain_variable(buffer):
                self.line(f"{buffer.name} = {printed};")
            elif buffer.memory is LOCAL:
                self.line(f"{buffer.name}.set({offset}, {printed});")
            elif buffer.accumulates:
                self.line(f"atomic_add({buffer.name}, {offset}, {printed});")
            else:
                self.line(f"{buffer.name}[{offset}] = {printed};")

    def move(self, move: Move) -> None:
        memory = move.source.attr
        limits = [as_index(memory.misalignment)] * (not move.aligned) + [memory.size] * move.clipped
        text = self.expressions(move.target.args[0], move.source.args[0], *limits)
        arguments = [f"{side.attr.name}, {text[side.args[0]]}" for side in (move.target, move.source)]
        loading = "load_unaligned" if not move.aligned else "load_clipped" if move.clipped else "load_vector"
        function = "store_vector" if memory.memory is LOCAL else loading
        self.line(f"{function}<{move.width}>({', '.join(arguments + [text[limit] for limit in limits])});")
