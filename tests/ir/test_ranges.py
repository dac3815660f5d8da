"""The bounds that let a lookup go unchecked."""

import pytest

from fusion.ir import DataType, primitives
from fusion.ir.functions import clamp, where
from fusion.ir.ranges import value_range
from fusion.ir.scalar import ONE, constant

BYTE, CHAR, INT = (primitives.placeholder([ONE], dtype) for dtype in (DataType.Byte, DataType.Char, DataType.Int32))
WIDE = primitives.cast(BYTE, DataType.Int32)


@pytest.mark.parametrize(
    ("x", "expected"),
    [
        (WIDE + 1, (1, 256)),
        (BYTE + 1, (0, 255)),
        (primitives.cast(BYTE, DataType.Char), (-128, 127)),
        (clamp(INT, -2, 9), (-2, 9)),
        (where(INT < 0, constant(64, DataType.Int32), 3), (3, 64)),
        (INT & 15, (0, 15)),
        (CHAR & -2, (-128, 127)),
        (WIDE >> 4, (0, 15)),
        (CHAR >> 4, (-128, 127)),
        (primitives.cast(primitives.cast(BYTE, DataType.Float) * 2, DataType.Short), (-(2**15), 2**15 - 1)),
    ],
)
def test_a_range_holds_every_value_even_where_it_wraps(x, expected):
    assert value_range(x) == expected
