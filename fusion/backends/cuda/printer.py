"""Prints kernel IR as CUDA C++."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from fusion.backends.code import KernelCode
from fusion.backends.cuda.outlining import ends_calls, outlined_calls
from fusion.backends.job_table import JobTable
from fusion.backends.statements import Parameter, StatementPrinter, parameters_of
from fusion.ir.scalar import Scalar, as_index, walk
from fusion.lowering.simt.dependent_launch import has_wait
from fusion.lowering.simt.kernel import Effect, For, Kernel, Move, Statement, scalars
from fusion.lowering.simt.signature import Signature
from fusion.lowering.simt.unrolling import is_unrolled
from fusion.scheduler.schedule.buffers import LOCAL, Buffer
from fusion.scheduler.schedule.nest import THREADS, ParallelType

_BUILTINS = {
    ParallelType.block_x: "threadIdx.x",
    ParallelType.block_y: "threadIdx.y",
    ParallelType.block_z: "threadIdx.z",
    ParallelType.grid_y: "blockIdx.y",
    ParallelType.grid_z: "blockIdx.z",
}


def print_kernel(
    kernel: Kernel, signature: Signature, name: str, comment: str, *, wide_indices: bool, capacity: int | None = None
) -> KernelCode:
    """With a `capacity`, the kernel runs up to that many jobs, and takes a table of their arguments."""
    printer, (block, cluster) = _Printer(kernel, signature), _launch_shape(kernel)
    index_type = "i64" if wide_indices else "i32"
    parameters = list(parameters_of(signature, index_type))
    declared = [f"{each.type} {each.name}" for each in parameters]
    declared += (f"TENSOR_MAP {name}" for name in printer.maps.values())

    printer.comment(comment)
    printer.preamble(index_type, has_jobs=capacity is not None)
    printer.outline()
    if capacity is None:
        printer.line(_attributes(kernel))
        printer.function(f"void {name}({', '.join(declared)})", "blockIdx.x")
    else:
        printer.function(f"INLINE void run_job({', '.join(['u32 block', *declared])})", "block")
    formats, table = "".join(each.format for each in parameters), None
    if capacity is not None:
        printer.job_kernel(_attributes(kernel), name, parameters, capacity)
        names = (*(each.name for each in parameters), "first_block")
        formats, table = "s", JobTable(capacity, names, f"{formats}I", fixed=len(signature.sizes) + 1)
    code = KernelCode(
        name, printer.text, formats, block, cluster, signature.shared_bytes, table=table, maps=len(signature.maps)
    )
    return _with_dependent_launch(code, [(kernel, signature)])


def print_siblings(parts: Sequence[tuple[Kernel, Signature, str]], name: str, *, wide_indices: bool) -> KernelCode:
    """Each tile program becomes a function. The entry point calls the one that the block belongs to.

    Its parameters are the tensors of all the programs, then their values, their sizes, the first block of each program
    after the first, and their tensor maps. All the programs lay out shared memory from its start.
    """
    first, index_type = parts[0][0], "i64" if wide_indices else "i32"
    assert all(_launch_shape(kernel) == _launch_shape(first) for kernel, _, _ in parts)
    entry = _Printer(first, parts[0][1])
    entry.comment(f"Runs {len(parts)} independent GEMMs side by side, each in blocks of its own.")
    entry.preamble(index_type, has_jobs=False)
    tensors, values, sizes, maps = (list[Parameter]() for _ in range(4))
    calls = []
    for number, (kernel, signature, comment) in enumerate(parts):
        printer = _Printer(kernel, signature)
        printer.outline(f"gemm{number}_", len(parts))
        own = [*parameters_of(signature, index_type)]
        own += (Parameter("const TensorMap&", each, "") for each in printer.maps.values())
        printer.comment(comment)
        declared = ", ".join(["u32 block", *(f"{each.type} {each.name}" for each in own)])
        printer.function(f"INLINE void gemm{number}({declared})", "block")
        entry.lines += (*printer.lines, "")

        passed = [each._replace(name=f"gemm{number}_{each.name}") for each in own]
        block = "blockIdx.x" + f" - gemm{number}_first_block" * (number > 0)
        calls.append(f"gemm{number}({', '.join([block, *(each.name for each in passed)])});")
        remaining = iter(passed)
        tensors += itertools.islice(remaining, len(signature.tensors))
        values += itertools.islice(remaining, len(signature.values))
        sizes += itertools.islice(remaining, len(signature.sizes))
        maps += (each._replace(type="TENSOR_MAP") for each in remaining)
    starts = [Parameter("i32", f"gemm{number}_first_block", "i") for number in range(1, len(parts))]
    parameters = [*tensors, *values, *sizes, *starts, *maps]
    tests = [*(f"if (i32(blockIdx.x) < {each.name}) " for each in starts), ""]
    entry.line(_attributes(first))
    with entry.scope(f"void {name}({', '.join(f'{each.type} {each.name}' for each in parameters)})"):
        for number, (test, call) in enumerate(zip(tests, calls, strict=True)):
            entry.line("else " * (number > 0) + test + call)
    formats, shared_bytes = "".join(x.format for x in parameters), max(x.shared_bytes for _, x, _ in parts)
    code = KernelCode(name, entry.text, formats, *_launch_shape(first), shared_bytes, maps=len(maps))
    return _with_dependent_launch(code, [(kernel, signature) for kernel, signature, _ in parts])


def _with_dependent_launch(code: KernelCode, parts: Sequence[tuple[Kernel, Signature]]) -> KernelCode:
    """Adds whether the kernel that consists of these parts may start early, and what it may load by then."""
    tensors = [(buffer, buffer in signature.written) for _, signature in parts for buffer in signature.tensors]
    return replace(
        code,
        starts_early=all(has_wait(kernel) for kernel, _ in parts),
        steady=tuple(n for n, (buffer, is_written) in enumerate(tensors) if buffer.steady and not is_written),
        written=tuple(n for n, (_, is_written) in enumerate(tensors) if is_written),
    )


def _launch_shape(kernel: Kernel) -> tuple[tuple[int, int, int], int]:
    """The threads of a block along each dimension, and the blocks of a cluster."""
    x, y, z = (int(kernel.extent(dimension).value) for dimension in THREADS)
    return (x, y, z), int(kernel.extent(ParallelType.cluster).value)


def _attributes(kernel: Kernel) -> str:
    block, cluster = _launch_shape(kernel)
    return f"KERNEL({math.prod(block)}, {kernel.schedule.min_blocks})" + f" CLUSTER({cluster})" * (cluster > 1)


class _Printer(StatementPrinter):
    def __init__(self, kernel: Kernel, signature: Signature) -> None:
        super().__init__()
        self.kernel, self.signature = kernel, signature
        self.maps = {each: f"{each.view.buffer.name}_map{number}" for number, each in enumerate(signature.maps)}

    def preamble(self, index_type: str, *, has_jobs: bool) -> None:
        self.lines += ["#define USES_WGMMA"] * (self.kernel.is_tile_program and bool(self.maps))
        self.lines += ['#include "prelude.cuh"', *['#include "jobs.cuh"'] * has_jobs]
        self.lines += ['#include "tile.cuh"'] * (self.kernel.is_tile_program or bool(self.maps))
        self.lines += [f"using index_t = {index_type};", ""]

    def outline(self, prefix: str = "", parts: int = 1) -> None:
        """Defines the functions that the kernel calls. Each of the `parts` of a source has its own, with a `prefix`."""
        calls = outlined_calls(self.kernel, parts)
        names = {each: f"{prefix}{each.op}_call{number}" for number, each in enumerate(dict.fromkeys(calls.values()))}
        self.callees = {x: names[function] for x, function in calls.items()}
        self.lines += [function.definition(name) for function, name in names.items()] + [""] * bool(names)

    def function(self, header: str, block: str) -> None:
        """The kernel's body. `block` is the expression that gives the block's index along the grid's x dimension."""
        with self.scope(header):
            self.launch_indices(self.kernel, _launch_shape(self.kernel)[1], block)
            self.shared_memory(self.signature.shared)
            self.body(self.kernel.body)

    def job_kernel(self, attributes: str, name: str, parameters: list[Parameter], capacity: int) -> None:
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
                self.remember(index, index.name)
                self.line(f"const index_t {index.name} = {builtins[dimension]};")
                if dimension in THREADS:
                    self.line(f"ASSUME({index.name} >= 0 && {index.name} < {index.args[0].value});")

    def shared_memory(self, starts: Mapping[Buffer, int]) -> None:
        for buffer, start in starts.items():
            element = buffer.dtype.c_name
            self.line(f"Shared<{element}> {buffer.name} = shared<{element}>({start}, {buffer.size.value});")

    def loop_name(self, loop: For) -> str:
        """A tile program names its loops. Names in a loop nest spell out its transforms, and are too long."""
        return loop.index.name if self.kernel.is_tile_program else super().loop_name(loop)

    def loop(self, loop: For) -> None:
        extent = loop.index.args[0]
        pragma = "unroll" if is_unrolled(loop) else f"unroll {loop.unroll}"
        self.counted_loop(loop, self.expressions(extent)[extent], loop.body, pragma)

    def other(self, statement: Statement) -> None:
        match statement:
            case Move():
                self.move(statement)
            case Effect(function, arguments):
                text = self.expressions(*(each for each in arguments if isinstance(each, Scalar)))
                printed = (
                    text[x] if isinstance(x, Scalar) else x.name if isinstance(x, Buffer) else self.maps[x]
                    for x in arguments
                )
                self.line(f"{function}({', '.join(printed)});")
                if ends_calls(statement):
                    self.callees = {}
            case _:
                super().other(statement)

    def move(self, move: Move) -> None:
        memory = move.source.attr
        limits = [as_index(memory.misalignment)] * (not move.aligned) + [memory.size] * move.clipped
        text = self.expressions(move.target.args[0], move.source.args[0], *limits)
        arguments = [f"{side.attr.name}, {text[side.args[0]]}" for side in (move.target, move.source)]
        loading = "load_unaligned" if not move.aligned else "load_clipped" if move.clipped else "load_vector"
        storing = "atomic_add_vector" if move.target.attr.atomic else "store_vector"
        function = storing if memory.memory is LOCAL else loading
        self.line(f"{function}<{move.width}>({', '.join(arguments + [text[limit] for limit in limits])});")
