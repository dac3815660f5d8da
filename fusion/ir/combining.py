"""The function by which a scan over tuples combines two of them, as scalar expressions."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass

from fusion.ir.arithmetic import Rewriter
from fusion.ir.dtypes import DataType
from fusion.ir.ops import OPS
from fusion.ir.scalar import Scalar, node, symbol, walk


def parameters(dtypes: Sequence[DataType]) -> tuple[Scalar, ...]:
    """The symbols for the components of the earlier tuple, then for those of the later one."""
    return tuple(symbol(f"{side}{n}", dtype) for side in ("earlier", "later") for n, dtype in enumerate(dtypes))


@dataclass(frozen=True, repr=False)
class CombineFunction:
    """An associative function of two tuples. It need not commute, nor have an identity."""

    results: tuple[Scalar, ...]
    """Each component of the result, in terms of the `parameters`."""

    @property
    def parameters(self) -> tuple[Scalar, ...]:
        return parameters([x.dtype for x in self.results])

    @property
    def ops(self) -> tuple[str, ...]:
        """The rows of the op table that it uses."""
        return tuple(dict.fromkeys(x.op for x in walk(self.results) if x.op in OPS))

    def __call__(self, earlier: Sequence[Scalar], later: Sequence[Scalar]) -> tuple[Scalar, ...]:
        return tuple(map(Rewriter(dict(zip(self.parameters, (*earlier, *later), strict=True))), self.results))

    def __repr__(self) -> str:
        return f"({', '.join(f'{x.dtype.name} {x}' for x in self.results)})"

    def to_json(self) -> str:
        """A text that `from_json` reads, so that the function can be an argument of a torch op."""
        numbers = {x: number for number, x in enumerate(walk(self.results))}
        rows = [
            (x.op, [numbers[arg] for arg in x.args], x.dtype.name, x.name if x.op == "symbol" else x.attr)
            for x in numbers
        ]
        return json.dumps([rows, [numbers[x] for x in self.results]])

    @staticmethod
    def from_json(text: str) -> CombineFunction:
        rows, results = json.loads(text)
        made: list[Scalar] = []
        for op, numbers, type_name, attr in rows:
            args, dtype = tuple(made[number] for number in numbers), DataType[type_name]
            made.append(symbol(attr, dtype) if op == "symbol" else node(op, args, dtype, attr))
        return CombineFunction(tuple(made[number] for number in results))
