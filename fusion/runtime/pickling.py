"""Pickles the IR and plans. Loading a pickle runs code, so only one from the user's private cache may be loaded."""

from __future__ import annotations

import dataclasses
import io
import pickle
from typing import Any

from fusion.ir import Graph, Scalar, Tensor
from fusion.ir.generator import GENERATOR
from fusion.ir.scalar import node
from fusion.runtime.kernels import Builds, Lowered


class IrPickler(pickle.Pickler):
    """Keeps scalars interned, and leaves out cached properties, kernel IR, and builds that are under way."""

    def __init__(self) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file, pickle.HIGHEST_PROTOCOL)

    def dumps(self, value: object) -> bytes:
        self.dump(value)
        return self._file.getvalue()

    def reducer_override(self, x: Any) -> Any:
        match x:
            case Scalar():
                return node, (x.op, x.args, x.dtype, x.attr)
            case Tensor() if x in GENERATOR:
                return _generator_input, (GENERATOR.index(x),)
            case Tensor():
                return object.__new__, (type(x),), {each.name: getattr(x, each.name) for each in dataclasses.fields(x)}
            case Graph():
                return _graph, (x.nodes, x.inputs, x.outputs, x.checks)
            case Lowered():
                return type(None), ()
            case Builds():
                return Builds, ()
        return NotImplemented


def _generator_input(position: int) -> Any:
    return GENERATOR[position]


def _graph(_nodes: object, *fields: Any) -> Graph:
    """Makes a graph. Its nodes are pickled first, operands before users, so that a long chain needs no deep stack."""
    return Graph(*fields)
