"""A change of shape."""

from __future__ import annotations

import math
from typing import NamedTuple

from fusion.ir.primitives import reshape
from fusion.ir.scalar import as_index
from fusion.nn.tape import Backward, OpContext, Value


class Reshape(NamedTuple):
    """Gives its input another shape. Ops in a fusion group pass matrices on, so there `shape` is `(-1, features)`."""

    name: str
    shape: tuple[int, ...]

    def result_shape(self, given: tuple[int, ...]) -> tuple[int, ...]:
        count, known = math.prod(given), math.prod([size for size in self.shape if size != -1])
        if not (known > 0 and count % known == 0 if -1 in self.shape else count == known):
            raise ValueError(f"{self.name} cannot give the shape {list(self.shape)} to an input of {list(given)}")
        return tuple(count // known if size == -1 else size for size in self.shape)

    def forward(self, x: Value, ctx: OpContext) -> tuple[Value, Backward]:
        features = as_index(self.shape[1])
        if features is x.dense.shape[1]:
            return x, lambda gradient: gradient
        y = reshape(x.dense, (x.dense.numel // features, features))
        return Value(y), lambda gradient: Value(reshape(gradient.dense, x.dense.shape))
