"""Pickles the functions that run compiled graphs, with all that they refer to."""

from __future__ import annotations

import importlib
import marshal
import operator
import sys
import types
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import fx

from fusion.frontend.dynamo.caching.internals import FakeTensor, HigherOrderOperator
from fusion.frontend.dynamo.caching.keys import Uncacheable
from fusion.frontend.dynamo.internals import OpOverload, OpOverloadPacket, unset_fake_temporarily
from fusion.frontend.dynamo.nodes import SYMBOLIC
from fusion.runtime import PlanStore
from fusion.runtime.fingerprints import PACKAGE
from fusion.runtime.pickling import IrPickler

LOCAL_OPS = "fusion.attention"
"""The prefix of the ops that name their score function by a number, which means nothing in another process."""
_GENERATED = "<fusion "
"""The prefix of the file name of the code that fusion generates."""


class GraphPickler(IrPickler):
    """Pickles fusion's closures and generated functions by value. Only the same source of fusion may load them."""

    def __init__(self) -> None:
        super().__init__()
        self.stores: list[PlanStore] = []
        """The store of each region that has been met."""

    def dumps(self, value: object) -> bytes:
        """Pickles the value, and after it the list of its stores. Raises `Uncacheable` if that cannot be done."""
        try:
            with unset_fake_temporarily():
                return super().dumps((value, self.stores))
        except Uncacheable:
            raise
        except Exception as error:  # Any object may refuse, in any way.
            raise Uncacheable(f"a part of it cannot be pickled ({error})") from error

    def reducer_override(self, x: Any) -> Any:
        match x:
            case types.FunctionType() if _is_ours(x) and not _is_importable(x):
                is_generated = x.__code__.co_filename.startswith(_GENERATED)
                names = {name: each for name, each in x.__globals__.items() if is_generated and name != "__builtins__"}
                parts = marshal.dumps(x.__code__), None if is_generated else x.__globals__["__name__"], x.__closure__
                return _function, parts, (names, x.__defaults__, x.__kwdefaults__, vars(x)), None, None, _fill_function
            case types.CellType():
                return _cell, (), (x.cell_contents,), None, None, _fill_cell
            case types.ModuleType():
                return importlib.import_module, (x.__name__,)
            case OpOverload() | OpOverloadPacket():
                if str(x).startswith(LOCAL_OPS):
                    raise Uncacheable("ATen evaluates one of its score functions")
                return _op, (str(x),)
            case HigherOrderOperator():
                return _op, (f"higher_order.{x.__name__}", type(x).__module__)
            case fx.GraphModule():
                return _graph_module, _parts_of(x)
            case PlanStore():
                self.stores.append(x)
            case _ if isinstance(x, (fx.Node, fx.Graph, FakeTensor, *SYMBOLIC)):
                raise Uncacheable(f"it refers to a {type(x).__name__} of its trace")
        return super().reducer_override(x)


def _is_ours(function: types.FunctionType) -> bool:
    file = function.__code__.co_filename
    return file.startswith(_GENERATED) or Path(file).is_relative_to(PACKAGE)


def _is_importable(function: types.FunctionType) -> bool:
    try:
        return operator.attrgetter(function.__qualname__)(sys.modules[function.__module__]) is function
    except (AttributeError, KeyError):
        return False


def _function(code: bytes, module: str | None, closure: tuple[types.CellType, ...] | None) -> types.FunctionType:
    names = vars(importlib.import_module(module)) if module else {"__builtins__": __builtins__}
    return types.FunctionType(marshal.loads(code), names, closure=closure)


def _fill_function(function: types.FunctionType, state: tuple[Any, ...]) -> None:
    names, function.__defaults__, function.__kwdefaults__, attributes = state
    function.__globals__.update(names)
    vars(function).update(attributes)


def _cell() -> types.CellType:
    return types.CellType()


def _fill_cell(cell: types.CellType, state: tuple[Any]) -> None:
    (cell.cell_contents,) = state


def _op(name: str, defining_module: str = "torch") -> Any:
    importlib.import_module(defining_module)
    return operator.attrgetter(name)(torch.ops)


@dataclass(frozen=True)
class _Result:
    """Stands for a node among the arguments of another."""

    name: str


def _reference(node: fx.Node) -> Any:
    return _Result(node.name)


def _parts_of(module: fx.GraphModule) -> tuple[Any, ...]:
    """A graph's attributes and nodes. Torch would pickle its source and trace that again, which few graphs survive."""
    held = (str(node.target) for node in module.graph.nodes if node.op in ("get_attr", "call_module"))
    nodes = []
    for node in module.graph.nodes:
        arguments = fx.map_arg((node.args, node.kwargs), _reference)
        nodes.append((node.name, node.op, node.target, arguments, node.meta.get("example_value") is not None))
    return {name: operator.attrgetter(name)(module) for name in held}, nodes


def _graph_module(attributes: dict[str, Any], nodes: list[tuple[Any, ...]]) -> fx.GraphModule:
    graph, made = fx.Graph(), dict[str, fx.Node]()
    for name, op, target, arguments, has_example in nodes:
        args, kwargs = fx.node.map_aggregate(arguments, lambda x: made[x.name] if isinstance(x, _Result) else x)
        made[name] = graph.create_node(op, target, args, kwargs, name)
        made[name].meta["example_value"] = ... if has_example else None
    return fx.GraphModule(attributes, graph)
