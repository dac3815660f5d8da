"""The signature of a fusion group: all that decides its graphs, as plain values.

A signature is the key of the caches, and its `repr` is how a custom op names its fusion group.
"""

from __future__ import annotations

import ast
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, get_args

from fusion.nn.op_defs import OpDef
from fusion.nn.schemes import Encoding, Scheme
from fusion.nn.tape import Settings

DYNAMIC_ROWS = -1
"""Stands in a shape for the number of rows, which is not compiled in. A multiple stands for that multiple."""


class Argument(NamedTuple):
    """The description of one tensor that a fusion group takes."""

    name: str
    """`input`, or an op's position and its own name for the tensor, as in `0.weight`."""
    shape: tuple[int, ...]
    dtype: str
    wants_gradient: bool = False
    is_listed: bool = False
    """True if the argument is a list with a tensor for each group. `shape` is then that of their stack."""
    encoding: Encoding | None = None
    same_as: str | None = None
    """The name of an earlier argument that is the very same tensor."""


class Signature(NamedTuple):
    """The ops of a fusion group, the settings that they run under, and their arguments."""

    op_defs: tuple[OpDef, ...]
    settings: Settings
    arguments: tuple[Argument, ...]
    returns_encoded: bool = False
    """True if a quantised result is returned as its arrays, and false if as the values that it stands for."""
    returns_encoded_gradient: bool = False
    """True if the input's gradient is returned as its arrays, should the first op quantise it."""


_KINDS: dict[str, Callable[..., object]] = {
    kind.__name__: kind for kind in (Argument, Encoding, Signature, Scheme, Settings, *get_args(OpDef))
}


@functools.lru_cache(maxsize=1024)
def parse_signature(text: str) -> Signature:
    """Rebuilds a signature from its `repr`, without `eval`."""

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
