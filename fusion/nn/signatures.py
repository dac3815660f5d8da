"""All that decides the graphs of a window, as plain values. Their `repr` is how a custom op names its window."""

from __future__ import annotations

import ast
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, get_args

from fusion.nn.forms import Encoding
from fusion.nn.op_defs import OpDef
from fusion.nn.schemes import Scheme
from fusion.nn.tape import Settings

ANY = -1
"""In a shape, the number of rows."""


class Argument(NamedTuple):
    name: str
    """`input`, or a step's number and its own name for the tensor, as in `0.weight`."""
    shape: tuple[int, ...]
    dtype: str
    wants_gradient: bool = False
    is_listed: bool = False
    """Whether each group has a tensor of its own. The shape is that of their stack."""
    encoding: Encoding | None = None
    same_as: str | None = None
    """An earlier argument that is the very same tensor."""


class Signature(NamedTuple):
    op_defs: tuple[OpDef, ...]
    settings: Settings
    arguments: tuple[Argument, ...]
    returns_encoded: bool = False
    """If its result is quantised, whether it returns that, and not the values that it stands for."""


_KINDS: dict[str, Callable[..., object]] = {
    kind.__name__: kind for kind in (Argument, Encoding, Signature, Scheme, Settings, *get_args(OpDef))
}


@functools.lru_cache(maxsize=1024)
def parsed(text: str) -> Signature:
    """Undoes `repr`, and runs nothing."""

    def value(node: ast.expr) -> Any:
        match node:
            case ast.Call(func=ast.Name(id=kind), args=[]):
                return _KINDS[kind](**{str(field.arg): value(field.value) for field in node.keywords})
            case ast.Tuple():
                return tuple(map(value, node.elts))
            case ast.UnaryOp(op=ast.USub()):
                return -value(node.operand)
            case ast.Name(id="inf" | "nan"):
                return getattr(math, node.id)
        return ast.literal_eval(node)

    signature: Signature = value(ast.parse(text, mode="eval").body)
    return signature
