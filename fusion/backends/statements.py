"""Prints the statements of kernel IR as C++. The printers for CUDA and for CPUs add loops and entry points."""

from __future__ import annotations

import itertools
import textwrap
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

from fusion.backends.expressions import Expressions, is_plain_variable
from fusion.ir.dtypes import DataType
from fusion.ir.ops import REDUCTIONS
from fusion.ir.scalar import Scalar, walk
from fusion.lowering.simt.kernel import Assign, Block, Declare, For, If, Let, Statement, scalars
from fusion.lowering.simt.signature import Signature
from fusion.scheduler.schedule.buffers import LOCAL, buffers_in
from fusion.scheduler.schedule.intrinsics import TRAPPING_OPS
from fusion.scheduler.schedule.nest import ParallelType

_FORMATS = dict(zip(("bool", "u8", "i8", "i16", "i32", "i64", "u64", "float", "double"), "?BbhiqQfd", strict=True))
_LOOP_NAMES = {
    ParallelType.serial: "i",
    ParallelType.unroll: "u",
    ParallelType.unswitch: "u",
    ParallelType.vectorize: "lane",
}


class Parameter(NamedTuple):
    """A kernel parameter: its C++ type, its name and its `struct` format character."""

    type: str
    name: str
    format: str


def parameters_of(signature: Signature, index_type: str) -> Iterator[Parameter]:
    for buffer in signature.tensors:
        element = f"{'' if buffer in signature.written else 'const '}{buffer.dtype.c_name}"
        yield Parameter(f"Global<{element}>", buffer.name, "P")
    for symbol in (*signature.values, *signature.sizes):
        c_name = symbol.dtype.c_name
        yield Parameter(c_name, symbol.name, _FORMATS[index_type if symbol.dtype is DataType.Index else c_name])


def _uses_data(x: Scalar) -> bool:
    return any(each.op in ("load", *TRAPPING_OPS) for each in walk([x]))


class StatementPrinter:
    """Prints statements into `lines`. A subclass prints loops, and the statements that only its device has."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.depth = 0
        self.indices: Mapping[Scalar, str] = {}
        """The names in scope. It is replaced and never changed, so that the end of a scope can put the old one back."""
        self.temporaries = itertools.count()
        self.callees: Mapping[Scalar, str] = {}
        """The name of the out-of-line function that computes each expression which is not inlined."""

    def line(self, text: str) -> None:
        self.lines.append("  " * self.depth + text)

    @contextmanager
    def scope(self, header: str, end: str = "}") -> Iterator[None]:
        self.line(f"{header} {{".lstrip())
        self.depth += 1
        yield
        self.depth -= 1
        self.line(end)

    def remember(self, x: Scalar, name: str) -> None:
        self.indices = {**self.indices, x: name}

    def temporary(self, dtype: DataType, text: str) -> str:
        name = f"t{next(self.temporaries)}"
        self.line(f"const {dtype.c_name} {name} = {text};")
        return name

    def expressions(self, *roots: Scalar) -> Expressions:
        return Expressions(roots, self.indices, self.temporary, self.callees)

    @property
    def text(self) -> str:
        return "\n".join([*self.lines, ""])

    def comment(self, text: str) -> None:
        self.lines += [f"// {line}" for paragraph in text.splitlines() for line in textwrap.wrap(paragraph, 117)]

    def body(self, block: Block) -> None:
        """Prints a block, after a temporary for each invariant quotient and remainder that it uses repeatedly."""
        uses = Counter(x for root in scalars(block) for x in walk([root], self.indices) if x.op in ("//", "%"))
        for x, count in uses.items():
            if count > 1 and x not in self.indices and x.variables <= self.indices.keys() and not _uses_data(x):
                self.remember(x, self.temporary(x.dtype, self.expressions(x)[x]))
        self.block(block)

    def block(self, block: Block) -> None:
        outside = self.indices, self.callees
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
                case Let(index, value):
                    self.line(f"const index_t {index.name} = {self.expressions(value)[value]};")
                    self.remember(index, index.name)
                case Assign():
                    self.assign(statement)
                case _:
                    self.other(statement)
        self.indices, self.callees = outside

    def other(self, statement: Statement) -> None:
        raise AssertionError(f"{statement} was not lowered")

    def loop(self, loop: For) -> None:
        raise NotImplementedError

    def loop_name(self, loop: For) -> str:
        return _LOOP_NAMES[loop.kind]

    def counted_loop(self, loop: For, bound: str, body: Block, pragma: str | None = None) -> None:
        stem = self.loop_name(loop)
        names = itertools.chain([stem], (f"{stem}{n}" for n in itertools.count(1)))
        name = next(name for name in names if name not in self.indices.values())
        outside = self.indices
        self.remember(loop.index, name)
        if pragma:
            self.line(f"#pragma {pragma}")
        with self.scope(f"for (index_t {name} = 0; {name} < {bound}; ++{name})"):
            self.body(body)
        self.indices = outside

    def branch(self, branch: If) -> None:
        with self.scope(f"if ({self.expressions(branch.test)[branch.test]})"):
            self.block(branch.body)
        if branch.otherwise:
            self.lines.pop()
            with self.scope("} else"):
                self.block(branch.otherwise)

    def assign(self, assign: Assign) -> None:
        """Prints a simultaneous assignment. A value that reads an earlier target goes through a temporary."""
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
            elif buffer.atomic:
                self.line(f"atomic_{REDUCTIONS[buffer.atomic].combine}({buffer.name}, {offset}, {printed});")
            else:
                self.line(f"{buffer.name}[{offset}] = {printed};")
