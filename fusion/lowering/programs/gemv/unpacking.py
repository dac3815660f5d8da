"""Makes a weight's MMA fragments from the words of codes that a lane holds.

An MMA gives the same sum for any order of K, if both operands have it. So a lane takes adjacent codes, however the
instruction numbers them, and no weight has to be shuffled beforehand.
"""

from __future__ import annotations

import itertools

from fusion.ir.arithmetic import apply, cast
from fusion.ir.dtypes import DataType
from fusion.ir.index import less
from fusion.ir.scalar import Scalar, as_index, constant, node
from fusion.lowering.programs.gemv.stream import LAYOUT, RUN_WORDS, Runs
from fusion.lowering.programs.gemv.work import GemvCta
from fusion.lowering.tile.codes import field_as_float, reinterpreted, shifted
from fusion.lowering.tile.pairs import PairFormula, pair_of
from fusion.scheduler.gemm.bit_fields import BitField
from fusion.scheduler.gemm.dequantization import FLOAT8S, CodedWeight
from fusion.scheduler.schedule.buffers import Buffer, load

CHUNK_K = 8
"""A lane multiplies this many adjacent positions along K at a time, in two MMAs. A's values for them fill a vector."""
WORD_BITS = 32


def pair_positions(weight: CodedWeight) -> list[tuple[int, int]]:
    """The positions in a chunk that share each word of an operand. They lie at one place in the halves of a word."""
    half = WORD_BITS // weight.code_bits // 2
    return [(n, n + half) for n in range(CHUNK_K) if n // half % 2 == 0]


class Unpacker:
    """Computes one weight: in pairs if its formula allows that, and otherwise one float at a time."""

    def __init__(self, cta: GemvCta, weight: CodedWeight) -> None:
        self._cta, self._weight, self._run_k = cta, weight, RUN_WORDS * WORD_BITS // weight.code_bits
        self._in_pairs = PairFormula.of(weight, cta.problem.contraction.k.index)

    @property
    def factor(self) -> int:
        """The power of two by which the products of its fragments must be multiplied."""
        return self._in_pairs.shortfall if self._in_pairs else 1

    def fragment(self, runs: Runs, step: Scalar, chunk: Scalar, half: int) -> Buffer:
        """The A operand of the first or the second MMA of a chunk of the lane's runs."""
        fragment = self._cta.declare("weights", DataType.Int32, 4)
        pairs = pair_positions(self._weight)[2 * half : 2 * half + 2]
        for number, (positions, i) in enumerate(itertools.product(pairs, range(LAYOUT.rows_per_lane))):
            self._cta.assign(load(fragment, as_index(number)), self._pair(runs, step, i, chunk * CHUNK_K, positions))
        return fragment

    def _pair(self, runs: Runs, step: Scalar, i: int, start: Scalar, positions: tuple[int, int]) -> Scalar:
        """The word with the weights at two positions of the chunk that begins at `start` in run `i`."""
        cta, weight, per_word = self._cta, self._weight, WORD_BITS // self._weight.code_bits
        word = load(runs.codes, i * RUN_WORDS + (start + positions[0]) // per_word)
        if weight.value is weight.codes:
            return word
        column = cta.column(step, LAYOUT.row(cta.lane, as_index(i)))
        k = cta.k_tile(step).number * cta.problem.tile_k + cta.lane % LAYOUT.lanes_per_row * self._run_k + start
        scales = {x: load(own, (i * self._run_k + start) // self._group(own)) for x, own in runs.scales.items()}
        if formula := self._in_pairs:
            field = self._field(formula.fields, positions[0] % per_word)
            pair = formula.evaluate(word, field, cta.at(column=column, known=scales))
        else:
            points = (cta.at(column=column, k=k + n, known=scales | self._code(word, n % per_word)) for n in positions)
            pair = pair_of(weight.dtype, *(at(weight.value) for at in points))
        if cta.problem.k % cta.problem.tile_k:  # The codes past K are zeros, whose values may not be finite.
            return apply("where", less(k, cta.problem.k), pair, constant(0, pair.dtype))
        return pair

    def _group(self, scales: Buffer) -> int:
        """The length of the part of a run that shares one of these scales."""
        return LAYOUT.rows_per_lane * self._run_k // int(scales.size.value)

    def _code(self, word: Scalar, position: int) -> dict[Scalar, Scalar]:
        """The load of the code at a position in a word, and the floats that are only its bits."""
        weight, dtype = self._weight, self._weight.codes.dtype
        byte = position // weight.codes_per_element * dtype.itemsize
        element = cast(shifted(word, 8 * byte), DataType.Byte if dtype in FLOAT8S else dtype)
        known = {weight.codes: element}
        if dtype in FLOAT8S:
            known[weight.codes] = reinterpreted(element, dtype)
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
