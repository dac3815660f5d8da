"""Makes a weight's MMA fragments from the words of codes that a lane holds.

An MMA gives the same sum for any order of K, if both operands have it. So a lane takes adjacent codes, however the
instruction numbers them, and no weight has to be shuffled beforehand.
"""

from __future__ import annotations

import itertools

from fusion.ir.arithmetic import apply, cast
from fusion.ir.dtypes import DataType
from fusion.ir.index import less, minimum
from fusion.ir.scalar import ZERO, Scalar, as_index, constant, node, walk
from fusion.lowering.programs.gemv.stream import RUN_WORDS
from fusion.lowering.programs.gemv.work import GemvCta
from fusion.lowering.tile.codes import Pairs, field_as_float, shifted
from fusion.scheduler.gemm.bit_fields import BitField
from fusion.scheduler.gemm.dequantization import FLOAT8S, CodedWeight
from fusion.scheduler.gemv.problem import MMA
from fusion.scheduler.schedule.buffers import Buffer, load

CHUNK_K = 8
"""A lane multiplies this many adjacent positions along K at a time, in two MMAs. A's values for them fill a vector."""
WORD_BITS = 32


def pair_positions(weight: CodedWeight) -> list[tuple[int, int]]:
    """The positions in a chunk that share each word of an operand. Nibbles pair up across the halves of their word."""
    half = CHUNK_K // 2
    return [(n, n + half) if weight.code_bits == 4 else (2 * n, 2 * n + 1) for n in range(half)]


class Unpacker:
    """One weight. Lanes load the scales of their own runs from global memory, one step ahead.

    Each load has a variable to itself, as packing it into an array would wait for it.
    """

    def __init__(self, cta: GemvCta, weight: CodedWeight) -> None:
        self._cta, self._weight, self._pairs = cta, weight, Pairs(weight.dtype)
        self._run_k = RUN_WORDS * WORD_BITS // weight.code_bits
        self._groups = {x: min(group, self._run_k) for x, group in weight.scales}
        self._scales: dict[Scalar, Buffer] = {}
        self._next: dict[tuple[Scalar, int, int], Scalar] = {}
        for x, group in self._groups.items():
            places = list(itertools.product(range(MMA.accumulator.rows_per_lane), range(0, self._run_k, group)))
            self._scales[x] = cta.declare("scales", x.dtype, len(places))
            self._next |= {(x, *place): load(cta.declare("next_scale", x.dtype), ZERO) for place in places}

    def load_scales(self, step: Scalar) -> None:
        """Past the last column or the end of K, the last one stands in."""
        cta = self._cta
        for (x, i, start), register in self._next.items():
            column, k = self._run_start(step, i)
            group = minimum((k + start) // self._groups[x], as_index((cta.problem.k - 1) // self._groups[x]))
            cta.assign(register, cta.at(column=column, k=group * self._groups[x])(x))

    def advance_scales(self, step: Scalar) -> None:
        """Takes the scales of this step, and starts to load those of the next."""
        for (x, i, start), register in self._next.items():
            self._cta.assign(self._scale(x, i, as_index(start)), register)
        self.load_scales(step + 1)

    def fragment(self, codes: Buffer, step: Scalar, chunk: Scalar, half: int) -> Buffer:
        """The A operand of the first or the second MMA of a chunk of the lane's runs."""
        fragment = self._cta.declare("weights", DataType.Int32, 4)
        pairs = pair_positions(self._weight)[2 * half : 2 * half + 2]
        for number, (positions, i) in enumerate(itertools.product(pairs, range(MMA.accumulator.rows_per_lane))):
            self._cta.assign(load(fragment, as_index(number)), self._pair(codes, step, i, chunk * CHUNK_K, positions))
        return fragment

    def _pair(self, codes: Buffer, step: Scalar, i: int, start: Scalar, positions: tuple[int, int]) -> Scalar:
        """The word with the weights at two positions of the chunk that begins at `start` in run `i`."""
        weight, problem, per_word = self._weight, self._cta.problem, WORD_BITS // self._weight.code_bits
        word = load(codes, i * RUN_WORDS + (start + positions[0]) // per_word)
        if weight.value is weight.codes:
            return word
        column, k = self._run_start(step, i)
        scales = {x: self._scale(x, i, start) for x in self._scales}

        def at(x: Scalar, position: int) -> Scalar:
            known = scales | self._code(word, position % per_word)
            return self._cta.at(column=column, k=k + start + position, known=known)(x)

        def as_pair(x: Scalar) -> Scalar | None:
            if fields := dict(weight.fields).get(x):
                return self._pairs.of_field(word, self._field(fields, positions[0]))
            is_shared = weight.codes not in walk([x]) and at(x, positions[0]) is at(x, positions[1])
            return self._pairs.rounded(*[at(x, positions[0])] * 2) if is_shared and self._pairs.is_exact(x) else None

        pair = self._pairs.evaluate(weight.value, as_pair) if weight.code_bits == 4 else None
        pair = pair or self._pairs.rounded(*(at(weight.value, position) for position in positions))
        if problem.k % problem.tile_k:  # The codes past K are zeros, whose values may not be finite.
            return apply("where", less(k + start, problem.k), pair, constant(0, pair.dtype))
        return pair

    def _code(self, word: Scalar, position: int) -> dict[Scalar, Scalar]:
        """The load of the code at a position in a word, and the floats that are only its bits."""
        weight, dtype = self._weight, self._weight.codes.dtype
        byte = position // weight.codes_per_element * dtype.itemsize
        element = cast(shifted(word, 8 * byte), DataType.Byte if dtype in FLOAT8S else dtype)
        known = {weight.codes: element}
        if dtype in FLOAT8S:
            known[weight.codes] = node("intrinsic", (element,), dtype, f"bit_cast<{dtype.c_name}>")
        if dtype is DataType.Float8_e4m3fn:
            wide = cast(weight.codes, DataType.Float)
            known[wide] = node("intrinsic", (word,), wide.dtype, f"widen_e4m3_byte<{byte}>")
        for x, fields in weight.fields:
            field = self._field(fields, position)
            known[x] = field_as_float(shifted(word, field.shift // 16 * 16), field._replace(shift=field.shift % 16))
        return known

    def _field(self, fields: tuple[BitField, BitField], position: int) -> BitField:
        """The field, in its whole word, of the code at this position."""
        field = fields[position % 2]
        return field._replace(shift=field.shift + position // 2 * 2 * self._weight.code_bits)

    def _run_start(self, step: Scalar, i: int) -> tuple[Scalar, Scalar]:
        """The column of the lane's run `i`, and its first position along K."""
        cta, layout = self._cta, MMA.accumulator
        k_tile = cta.k_tile(step)
        column = minimum(k_tile.column + layout.row(cta.lane, as_index(i)), cta.columns - 1)
        return column, k_tile.number * cta.problem.tile_k + cta.lane % layout.lanes_per_row * self._run_k

    def _scale(self, x: Scalar, i: int, position: Scalar) -> Scalar:
        return load(self._scales[x], (i * self._run_k + position) // self._groups[x])
