"""Readable text for kernel IR, at any point between the passes."""

from __future__ import annotations

import dataclasses
import enum
import itertools
import re
from collections.abc import Iterator
from typing import Any

from fusion.ir.scalar import Scalar, ScalarTexts
from fusion.lowering.simt.kernel import Assign, Block, Declare, For, If, Kernel, Let, Statement

_LONGEST_INLINE = 60
_BLOCKS = ("body", "otherwise")


def format_kernel(kernel: Kernel) -> str:
    launch = (f"{index.name} < {index.args[0]} on {binding.name}" for binding, index in kernel.launch.items())
    lines = _block(kernel.body, itertools.count())
    return "\n".join([f"kernel({', '.join(launch)}):", *lines])


def _block(block: Block, numbers: Iterator[int]) -> Iterator[str]:
    return (f"  {line}" for statement in block for line in _statement(statement, numbers))


def _statement(statement: Statement, numbers: Iterator[int]) -> Iterator[str]:
    """The lines of one statement, after a numbered definition of each long subexpression."""
    fields = {x.name: getattr(statement, x.name) for x in dataclasses.fields(statement) if x.name != "stage"}
    blocks = {name: fields.pop(name) for name in _BLOCKS if name in fields}
    texts = ScalarTexts(list(_scalars(tuple(fields.values()))), numbers, _LONGEST_INLINE)
    yield from texts.definitions

    def text(value: Any) -> str:
        if isinstance(value, tuple):
            return ", ".join(map(text, value))
        if isinstance(value, Scalar):
            return texts.get(value) or str(value)
        return value.name if isinstance(value, enum.Enum) else str(getattr(value, "ops", value))

    match statement:
        case For(index, kind):
            yield f"for {text(index)} < {text(index.args[0])}, {kind.name}:"
        case If(test):
            yield f"if {text(test)}:"
        case Declare(buffer):
            yield f"{buffer.name}: {buffer.dtype.name}[{text(buffer.size)}]"
        case Let(index, value):
            yield f"let {text(index)} = {text(value)}"
        case Assign(places, values):
            yield f"{text(places)} = {text(values)}"
        case _:
            name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", type(statement).__name__).lower()
            yield f"{name}({'; '.join(f'{key}={text(x)}' for key, x in fields.items() if x not in (None, ()))})"
    for name, block in blocks.items():
        if block and name != "body":
            yield f"{name}:"
        yield from _block(block, numbers)


def _scalars(value: object) -> Iterator[Scalar]:
    if isinstance(value, Scalar):
        yield value
    elif isinstance(value, tuple):
        yield from (x for each in value for x in _scalars(each))
