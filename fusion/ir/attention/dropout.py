"""Dropout on attention's weights.

A Philox for each weight would cost several times the softmax. So two Philox draws seed a counter-based generator for
each query, which takes one wide multiplication a key: a Weyl sequence, times itself under an XOR, folded in half.
"""

from __future__ import annotations

from fusion.ir.attention import Modifiers
from fusion.ir.dtypes import DataType
from fusion.ir.primitives import cast, iota, narrow
from fusion.ir.scalar import ONE, ZERO, Scalar, constant
from fusion.ir.tensor import Tensor

WORD, LONG = DataType.Int32, DataType.Int
GOLDEN_RATIO = 0x9E3779B9 - 2**32
SPREAD = 0x2C1B3C6D
"""An odd factor that spreads the 24 bits of a draw over a word."""


def with_dropout(modifiers: Modifiers, draws: Tensor, keys: Scalar, probability: float) -> Modifiers:
    """`draws` has two uniform Float numbers for each query, as [batch, heads, queries, 2]."""
    seeds = cast(draws * 2.0**24, WORD) * SPREAD
    start, secret = (narrow(seeds, (ZERO, ZERO, ZERO, n), (*draws.shape[:3], ONE)) for n in (ZERO, ONE))
    counter = start + cast(iota(keys), WORD) * GOLDEN_RATIO
    product = cast(counter, LONG) * cast(counter ^ secret, LONG)
    number = cast(product >> 32, WORD) ^ cast(product, WORD)
    threshold = min(round(probability * 2**32), 2**32 - 1) - 2**31
    keep_scale = constant(1 / (1 - probability) if probability < 1 else 0, DataType.Float)
    return modifiers._replace(keep=number >= threshold, keep_scale=keep_scale)
