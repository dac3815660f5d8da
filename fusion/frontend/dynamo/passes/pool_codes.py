"""Makes max pooling save a byte for each window, in place of its indices and its input."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import fx

from fusion.frontend.dynamo.nodes import example
from fusion.frontend.dynamo.ops.max_pool_codes import radix
from fusion.frontend.dynamo.ops.pooling import MAX_PLACES, Side, sides_of
from fusion.frontend.dynamo.ops.table import aten

MAX_CODES = 256
_DEFAULTS: tuple[Any, ...] = ((), (0,), (1,), False)
"""The default stride, padding, dilation and ceil mode."""


def save_codes(joint: fx.Graph) -> None:
    """Rewrites each max pooling whose indices serve only its gradient, which then no longer reads its input either."""
    for dims in (2, 3):
        gradient_op = getattr(aten, f"max_pool{dims}d_with_indices_backward").default
        pool_op = getattr(aten, f"max_pool{dims}d_with_indices").default
        for pool in joint.find_nodes(op="call_function", target=pool_op):
            indices = [each for each in pool.users if each.args[1:] == (1,)]
            gradients = [user for each in indices for user in each.users]
            if gradients and all(each.target is gradient_op and not each.kwargs for each in gradients):
                _rewrite(pool, indices, gradients, dims)


def _windows(dims: int, x: Any, *arguments: Any) -> tuple[list[Side], bool, list[int]] | None:
    """The sides, the ceil mode and the plane that these arguments of a pooling give, unless a size is symbolic."""
    *lists, ceil_mode = [*arguments, *_DEFAULTS[len(arguments) - 1 :]]
    plane = list(example(x).shape[-dims:])
    is_static = all(isinstance(each, int) for numbers in (plane, *lists) for each in numbers)
    return (sides_of(dims, *lists), ceil_mode, plane) if is_static else None


def _rewrite(pool: fx.Node, indices: list[fx.Node], gradients: list[fx.Node], dims: int) -> None:
    windows = None if pool.kwargs else _windows(dims, *pool.args)
    if windows is None or any(_windows(dims, *each.args[1:7]) != windows for each in gradients):
        return
    sides, ceil_mode, plane = windows
    if math.prod(map(radix, sides)) > MAX_CODES or math.prod(side.size for side in sides) > MAX_PLACES:
        return
    window = [number for side in sides for number in side[1:]]
    pool.target, pool.args, pool.kwargs = torch.ops.fusion.max_pool.default, (pool.args[0], window, ceil_mode), {}
    values, positions = example(pool)
    with values.fake_mode:
        pool.meta["val"] = values, positions.to(torch.uint8)
    for each in indices:
        each.meta["val"] = example(pool)[1]
    for each in gradients:
        each.target = torch.ops.fusion.max_pool_gradient.default
        each.args = each.args[0], each.args[7], window, plane, list(example(each).dim_order()), ceil_mode
