"""Makes max pooling save a byte for each window, in place of its indices and its input."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import fx

from fusion.frontend.dynamo.nodes import example
from fusion.frontend.dynamo.ops.max_pool_codes import radix
from fusion.frontend.dynamo.ops.pooling import MAX_PLACES, sides_of
from fusion.frontend.dynamo.ops.table import aten

MAX_CODES = 256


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


def _rewrite(pool: fx.Node, indices: list[fx.Node], gradients: list[fx.Node], dims: int) -> None:
    arguments: Any = gradients[0].args
    *lists, ceil_mode = arguments[2:7]
    plane = list(example(gradients[0]).shape[-dims:])
    if not all(isinstance(each, int) for numbers in (plane, *lists) for each in numbers):
        return
    sides = sides_of(dims, *lists)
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
