"""Readable text for scalars and graphs."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from fusion.ir.dtypes import DataType
from fusion.ir.generator import GENERATOR
from fusion.ir.graph import Graph
from fusion.ir.scalar import ONE, Scalar, walk
from fusion.ir.tensor import Assert, Input, Operand, Scan, Tensor

_COMPOUND = ("sum", "product", "//", "%", "negative", "all")
_LONGEST_PART = 200


def format_sum(x: Scalar, text: Callable[[Scalar], str]) -> str:
    """A `sum` node, its terms from the largest step to the smallest, with `text` printing each monomial."""
    ordered = sorted(
        zip(x.args, x.attr, strict=True),
        key=lambda term: (term[1] < 0, term[0] is ONE, term[0].op != "product", -abs(term[1])),
    )
    result = ""
    for monomial, factor in ordered:
        size = abs(factor)
        term = str(size) if monomial is ONE else text(monomial) if size == 1 else f"{text(monomial)} * {size}"
        result += f" {'-' if factor < 0 else '+'} {term}" if result else f"-{term}" if factor < 0 else term
    return result


def format_scalar(x: Scalar) -> str:
    """Long parts get names, so the text grows with the number of nodes however they are shared."""
    texts = ScalarTexts([x], itertools.count(), longest=_LONGEST_PART)
    return texts[x] + (f" where {', '.join(texts.definitions)}" if texts.definitions else "")


class ScalarTexts(dict[Scalar, str]):
    """The text of each node under `roots`. One that is longer than `longest` is a number, with a definition."""

    def __init__(self, roots: Sequence[Scalar], numbers: Iterator[int], longest: int) -> None:
        self.definitions: list[str] = []
        for x in walk(roots):
            self[x] = _format_node(x, self)
            if len(self[x]) > longest and x not in roots:
                name = f"%{next(numbers)}"
                self.definitions.append(f"{name} = {self[x]}")
                self[x] = name


def _format_node(x: Scalar, texts: Mapping[Scalar, str]) -> str:
    text = texts.__getitem__

    def operand(arg: Scalar) -> str:
        return f"({text(arg)})" if arg.op in _COMPOUND else text(arg)

    match x.op:
        case "const":
            return repr(x.value)
        case "symbol" | "variable":
            return x.name
        case "sum":
            return format_sum(x, lambda arg: text(arg) if arg.op == "product" else operand(arg))
        case "product" | "//" | "%" | "all":
            return f" { {'product': '*', 'all': 'and'}.get(x.op, x.op) } ".join(map(operand, x.args))
        case "negative":
            return f"{text(x.args[0])} < 0"
    name = x.dtype.name if x.op == "cast" else x.op if x.attr is None else f"{x.op}[{x.attr}]"
    return f"{name}({', '.join(map(text, x.args))})"


def format_type(value: Operand) -> str:
    if isinstance(value, Scalar):
        return value.dtype.name
    return f"{value.dtype.name}[{', '.join(map(format_scalar, value.shape))}]"


def op_name(x: Tensor) -> str:
    if isinstance(x, Assert):
        return "assert"
    return f"cum{x.op}" if isinstance(x, Scan) else getattr(x, "op", type(x).__name__.lower())


def format_graph(graph: Graph) -> str:
    """One line a value. Graphs that differ in anything but their checks, or their symbols' facts, print apart."""
    names: dict[Operand, str] = {each: f"t{number}" for number, each in enumerate(_shown(graph.nodes))}

    def name(value: Operand) -> str:
        if isinstance(value, Tensor):
            return names[value]
        plain = not value.is_constant or value.dtype in (DataType.Index, DataType.Float, DataType.Bool)
        return format_scalar(value) if plain else f"{value.dtype.name}({value.value!r})"

    parameters = (f"{name(each)}: {format_type(each)}{_layout(each)}" for each in _shown(graph.inputs))
    lines = [f"fusion({', '.join(parameters)}):"]
    for each in graph.nodes:
        if not isinstance(each, Input):
            fields = {field.name: getattr(each, field.name) for field in dataclasses.fields(each)[3:]}
            shown = {key: value for key, value in fields.items() if key not in ("op", "origin", "reason")}
            options = [f"{key}={value}" for key, value in shown.items() if value is not None and value is not False]
            arguments = ", ".join([*map(name, _shown(each.operands)), *options])
            lines.append(f"  {name(each)}: {format_type(each)} = {op_name(each)}({arguments})")
    written = [output for output in graph.outputs if output.target is not None]
    lines += [f"  {name(graph.inputs[output.target or 0])} <- {name(output.value)}" for output in written]
    lines.append(f"  return {', '.join(name(output.value) for output in graph.outputs if output.returned)}".rstrip())
    return "\n".join(lines)


def _shown(values: Iterable[Operand]) -> list[Operand]:
    return [value for value in values if value not in GENERATOR]


def _layout(value: Operand) -> str:
    if not isinstance(value, Input) or not value.operands:
        return ""
    offset = f" + {value.misalignment}" if value.misalignment else ""
    return f" strides ({', '.join(map(format_scalar, value.scalars))}){offset}"
