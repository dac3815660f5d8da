"""Dropout on attention's weights.

A Philox for each weight would cost several times the softmax. So two Philox draws seed a counter-based generator for
each query, which takes one wide multiplication: a Weyl sequence, times itself under an XOR, folded in half.
Two keys share each number, and the second takes one more step of a linear congruential generator. They are 8 apart,
because a thread's fragment holds both whether the scores are transposed or not.
"""

from __future__ import annotations

from fusion.ir.attention import Modifiers
from fusion.ir.dtypes import DataType
from fusion.ir.index import ceil_divide
from fusion.ir.primitives import broadcast, cast, iota, narrow, reshape
from fusion.ir.scalar import ONE, ZERO, Scalar, as_index, constant
from fusion.ir.tensor import Tensor

WORD, LONG = DataType.Int32, DataType.Int
GOLDEN_RATIO = 0x9E3779B9 - 2**32
SPREAD = 0x2C1B3C6D
"""An odd factor that spreads the 24 bits of a draw over a word."""
CONGRUENTIAL = 1664525
"""A multiplier whose consecutive results fill the unit square evenly."""
PAIR_DISTANCE = 8


def with_dropout(modifiers: Modifiers, draws: Tensor, keys: Scalar, probability: float) -> Modifiers:
    """`draws` has two uniform Float numbers for each query, as [batch, heads, queries, 2]."""
    seeds = cast(draws * 2.0**24, WORD) * SPREAD
    start, secret = (narrow(seeds, (ZERO, ZERO, ZERO, n), (*draws.shape[:3], ONE)) for n in (ZERO, ONE))
    pair, member = _pairs(keys)
    counter = start + pair * GOLDEN_RATIO
    product = cast(counter, LONG) * cast(counter ^ secret, LONG)
    number = (cast(product >> 32, WORD) ^ cast(product, WORD)) * (member * (CONGRUENTIAL - 1) + 1)
    threshold = min(round(probability * 2**32), 2**32 - 1) - 2**31
    keep_scale = constant(1 / (1 - probability) if probability < 1 else 0, DataType.Float)
    return modifiers._replace(keep=number >= threshold, keep_scale=keep_scale)


def _pairs(keys: Scalar) -> tuple[Tensor, Tensor]:
    """For each key, the number of its pair, and 0 or 1 for its place in that pair."""
    runs, two, distance = ceil_divide(keys, 2 * PAIR_DISTANCE), as_index(2), as_index(PAIR_DISTANCE)

    def by_key(numbers: Tensor, dims: tuple[int, ...]) -> Tensor:
        spread = broadcast(cast(numbers, WORD), (runs, two, distance), dims)
        return narrow(reshape(spread, (runs * two * distance,)), (ZERO,), (keys,))

    return by_key(reshape(iota(runs * distance), (runs, distance)), (0, 2)), by_key(iota(two), (1,))
