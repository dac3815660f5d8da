"""Prints scalar expressions as C++."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

import numpy
import torch

from fusion.ir.dtypes import DataType, Kind
from fusion.ir.index import bounds, polynomial, terms, within
from fusion.ir.ops import OPS, Promotion, convert
from fusion.ir.scalar import TRUE, Scalar, format_sum, walk
from fusion.lowering.simt.kernel import WARP_OPS
from fusion.scheduler.schedule.buffers import LOCAL, SHARED, Buffer
from fusion.scheduler.schedule.intrinsics import TRAPPING_OPS

LONGEST_INLINE = 56
"""A subexpression with more characters than this gets a line and a name of its own."""


class Expressions:
    """The C++ text of the expressions of one statement, which `self[x]` gives.

    A subexpression that is shared or long becomes a temporary: `name` declares it and returns its name. `indices` maps
    the expressions that have names already. `callees` names the out-of-line function for each op that has one. Such a
    function takes only the operands that are not constants.
    """

    def __init__(
        self,
        roots: Sequence[Scalar],
        indices: Mapping[Scalar, str],
        name: Callable[[DataType, str], str],
        callees: Mapping[Scalar, str],
    ) -> None:
        self._text, self._callees = dict(indices), callees
        self._compound: set[Scalar] = set()
        nodes = [x for x in walk(roots, indices) if x not in indices]
        uses = Counter([*roots, *(arg for x in nodes for arg in x.args)])
        compared = {x.args[0] for x in nodes if x.op == "negative"}
        for x in nodes:
            text = self._print(x)
            if x.op in ("const", "symbol", "product"):
                self._text[x] = text
            # All lanes must reach a shuffle, and a check must trap, whatever `?:` or `&&` would skip.
            elif (
                uses[x] > 1
                or x.op in (*WARP_OPS, *TRAPPING_OPS)
                or (len(text) > LONGEST_INLINE and x not in roots and x not in compared)
            ):
                self._text[x] = name(x.dtype, text)
                self._compound.discard(x)
            else:
                self._text[x] = text

    def __getitem__(self, x: Scalar) -> str:
        return self._text[x]

    def _operand(self, x: Scalar) -> str:
        return f"({self[x]})" if x in self._compound else self[x]

    def _infix(self, x: Scalar, text: str) -> str:
        self._compound.add(x)
        return text

    def _print(self, x: Scalar) -> str:
        if x.op in OPS:
            return self._table_op(x)
        args = [self[arg] for arg in x.args]
        match x.op:
            case "const":
                text = literal(x)
                return self._infix(x, text) if text.startswith("-") else text
            case "symbol":
                return x.name
            case "sum":
                return self._infix(x, format_sum(x, self._operand))
            case "product":
                return " * ".join(map(self._operand, x.args))
            case "%" if x.args[1].is_constant and x.args[1].value.bit_count() > 1 and within(x.args[0], 2 * x.args[1]):
                return f"wrapped({args[0]}, {args[1]})"
            case "//" | "%" if min(bounds(x.args[0])[0], bounds(x.args[1])[0]) >= 0:
                return f"{'udiv' if x.op == '//' else 'umod'}({args[0]}, {args[1]})"
            case "//" | "%" | "min" | "max":
                function = {"//": "floored_div", "%": "floored_mod", "min": "minimum", "max": "maximum"}[x.op]
                return f"{function}(index_t({args[0]}), index_t({args[1]}))"
            case "negative":
                return self._infix(x, self._comparison(x.args[0]))
            case "all":
                return self._infix(x, " && ".join(self[a] if a.op == "negative" else self._operand(a) for a in x.args))
            case "cast":
                return f"convert<{x.dtype.c_name}>({args[0]})"
            case "checked":
                return f"checked_index({', '.join(args)})"
            case "bounded":
                return f"index_t({args[0]})"
            case "asserted":
                return f"asserted({', '.join(args)}, {string_literal(x.attr)})"
            case "intrinsic":
                return f"{x.attr}({', '.join(args)})"
            case "warp_reduce" | "warp_scan":
                return f"{x.op}<{x.attr[0].title()}, {x.attr[1]}, {x.attr[2]}>({', '.join(args)})"
            case "shuffle":
                return f"{x.attr or 'shuffle'}({', '.join(args)})"
            case "load" if x.args[1] is not TRUE:
                return self._infix(x, f"{self._operand(x.args[1])} ? {element(x.attr, args[0])} : {x.dtype.c_name}{{}}")
            case "load":
                return element(x.attr, args[0])
        raise AssertionError(f"{x} has no C++ form")

    def _table_op(self, x: Scalar) -> str:
        if x in self._callees:
            return f"{self._callees[x]}({', '.join(self[arg] for arg in x.args if not arg.is_constant)})"
        op = OPS[x.op]
        code = op.approximate if x.attr and op.approximate else op.code
        if x.dtype.kind is Kind.INTEGER and x.op in ("where", "abs") and not _selects_constants(x):
            return f"unchained({code.format(*map(self._operand, x.args))})"
        if x.dtype.kind is Kind.INTEGER and x.op in ("add", "sub", "mul", "neg"):
            # Integers wrap, as in torch. In C++, only unsigned ones are sure to.
            operands = (f"Wrapping<{x.dtype.c_name}>({self[arg]})" for arg in x.args)
            return f"{x.dtype.c_name}({code.format(*operands)})"
        if code[0].isalpha():
            return code.format(*(self[arg] for arg in x.args))
        text = code.format(*map(self._operand, x.args))
        widens = x.dtype.itemsize < 4 and op.promote is Promotion.COMMON  # C computes with nothing less than an int.
        return f"{x.dtype.c_name}({text})" if widens else self._infix(x, text)

    def _comparison(self, difference: Scalar) -> str:
        """`difference < 0`, with the negative terms moved to the right."""
        if difference.op != "sum" or self[difference].isidentifier():
            return f"{self[difference]} < 0"
        sides = (
            polynomial({atoms: factor * sign for atoms, factor in terms(difference).items() if factor * sign > 0})
            for sign in (1, -1)
        )
        return " < ".join(self._text.get(side) or self._print(side) for side in sides)


def _selects_constants(x: Scalar) -> bool:
    return x.op == "where" and x.args[1].is_constant and x.args[2].is_constant


def is_plain_variable(buffer: Buffer) -> bool:
    """True for a buffer of one register, which is printed as a C++ variable and not as an array."""
    return buffer.memory is LOCAL and buffer.size.value == 1


def element(buffer: Buffer, offset: str) -> str:
    if buffer.memory is LOCAL:
        return buffer.name if is_plain_variable(buffer) else f"{buffer.name}.get({offset})"
    return f"{buffer.dtype.c_name}({buffer.name}[{offset}])" if buffer.memory is SHARED else f"{buffer.name}[{offset}]"


def string_literal(text: str) -> str:
    """A C++ string literal. Any byte that could mean something to the compiler is written in octal."""
    escaped = re.sub(rb"[^\w ,.:;()\[\]<>=+-]", lambda found: b"\\%03o" % ord(found[0]), text.encode())
    return f'"{escaped.decode()}"'


def literal(x: Scalar) -> str:
    value, dtype = x.value, x.dtype
    if dtype.kind is Kind.BOOL:
        return "true" if value else "false"
    if dtype is DataType.Index:
        return str(value)
    if dtype.kind is Kind.INTEGER:
        return f"{dtype.c_name}({value})" if abs(value) < 2**31 else f"{dtype.c_name}({value % 2**64}ull)"
    if dtype.is_narrow:
        stored = convert(torch.tensor([value], dtype=torch.float32, device="cpu"), dtype)
        bits = int(stored.view(torch.uint8 if dtype.itemsize == 1 else torch.int16)) & 0xFFFF
        return f"{dtype.c_name}{{{bits:#x}}}"
    if not math.isfinite(value):
        return f"quiet_nan<{dtype.c_name}>()" if math.isnan(value) else f"{'-' * (value < 0)}infinity<{dtype.c_name}>()"
    return repr(value) if dtype is DataType.Double else f"{numpy.float32(value)!s}f"
