"""The rows for ops that take or give complex numbers, which the IR does not have.

A complex tensor is held as real *pairs* along an extra last dim, like `torch.view_as_real`. A row splits the pairs,
computes with the parts, and joins them again. The simplifier cancels each join with the next row's split.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from fusion.frontend import complex_math
from fusion.frontend.complex_math import PART_TYPES, Complex, Real
from fusion.frontend.dynamo.ops import reductions
from fusion.frontend.dynamo.ops.elementwise import common_type
from fusion.frontend.dynamo.ops.table import TABLE, Result, Unsupported, Value, aten, filled, is_one, prims
from fusion.ir import DataType, Tensor
from fusion.ir.functions import sqrt
from fusion.ir.reshaping import join_pairs, split_pairs
from fusion.ir.tensor import OperandLike, elementwise


@dataclass(frozen=True)
class ComplexTensor:
    """A complex argument of an op."""

    pairs: Tensor

    def conjugate(self) -> ComplexTensor:
        x, y = split_pairs(self.pairs)
        return ComplexTensor(join_pairs(x, -y))


Argument: TypeAlias = ComplexTensor | Value

COMPLEX: dict[Any, Callable[..., Any]] = {}
"""The row of each op for a call with a complex argument or result. It returns a complex result as its pairs."""


def _imports(*ops: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(row: Callable[..., Any]) -> Callable[..., Any]:
        COMPLEX.update(dict.fromkeys(ops, row))
        return row

    return register


def _named(names: str) -> list[Any]:
    return [getattr(aten, name) for name in names.split()]


class _Part(Real):
    """A tensor of the IR as an operand of the complex formulas."""

    @staticmethod
    def apply(name: str, *operands: OperandLike) -> Tensor:
        return elementwise(name, *operands)

    def constant(self, number: float) -> Real:
        return _Part(filled(self.value.shape, number, self.value.dtype))


def _parts(value: Argument) -> tuple[Value, Value]:
    """The real and the imaginary part of any argument."""
    if isinstance(value, ComplexTensor):
        return split_pairs(value.pairs)
    if isinstance(value, complex):
        return value.real, value.imag
    return value, filled(value.shape, 0, value.dtype) if isinstance(value, Tensor) else 0


def _of_part(out: Result) -> Result:
    return replace(out, dtype=PART_TYPES.get(out.dtype, out.dtype))


def _operand(out: Result, value: Argument) -> Complex:
    """An operand of an elementwise op, with the shape of its result and the type of the result's parts."""
    return Complex(*(_Part(filled(out.shape, part, _of_part(out).dtype)) for part in _parts(value)))


def _pairs(z: Complex | Real) -> Tensor:
    found: Tensor = join_pairs(z.x.value, z.y.value) if isinstance(z, Complex) else z.value
    return found


def _formula(function: Callable[..., Complex | Real], out: Result, *values: Argument, **named: Argument) -> Tensor:
    operands = (_operand(out, each) for each in (*values, *named.values()))
    return _pairs(function(*operands))


_FORMULAS: dict[str, Callable[..., Complex | Real]] = {
    **{name: formula for name, formula in complex_math.FUNCTIONS.items() if hasattr(aten, name)},
    **dict.fromkeys(("_conj", "_conj_physical"), complex_math.conj),
    "_neg_view": complex_math.neg,
    "true_divide": complex_math.div,
    "sgn": complex_math.sign,
    "abs": complex_math.modulus,
    "angle": complex_math.phase,
    "complex": lambda x, y: Complex(x.x, y.x),
    "polar": lambda radius, angle: complex_math.polar(radius.x, angle.x),
}
COMPLEX.update((getattr(aten, name), functools.partial(_formula, each)) for name, each in _FORMULAS.items())
COMPLEX[aten.view_as_real] = lambda out, z: z.pairs
COMPLEX[aten.view_as_complex] = lambda out, pairs: pairs


def _scaled(out: Result, z: Complex, factor: Argument) -> Complex:
    is_plain = not isinstance(factor, ComplexTensor) and is_one(factor)
    return z if is_plain else complex_math.mul(z, _operand(out, factor))


def _scaled_sum(join: Callable[..., Complex], out: Result, a: Argument, b: Argument, alpha: Value = 1) -> Tensor:
    return _pairs(join(_operand(out, a), _scaled(out, _operand(out, b), alpha)))


COMPLEX[aten.add] = functools.partial(_scaled_sum, complex_math.add)
COMPLEX[aten.sub] = functools.partial(_scaled_sum, complex_math.sub)
COMPLEX[aten.rsub] = lambda out, a, b, alpha=1: _scaled_sum(complex_math.sub, out, b, a, alpha)


def _add_scaled(op: Callable[..., Complex], out: Result, *values: Argument, value: Argument = 1) -> Tensor:
    x, a, b = (_operand(out, each) for each in values)
    return _pairs(complex_math.add(x, _scaled(out, op(a, b), value)))


COMPLEX[aten.addcmul] = functools.partial(_add_scaled, complex_math.mul)
COMPLEX[aten.addcdiv] = functools.partial(_add_scaled, complex_math.div)


@_imports(aten.div)
def _divide(out: Result, a: Argument, b: Argument, rounding_mode: None = None) -> Tensor:
    return _formula(complex_math.div, out, a, b)


_POWERS: dict[complex, Callable[[Complex], Complex]] = {
    1: lambda z: z,
    2: lambda z: complex_math.mul(z, z),
    3: lambda z: complex_math.mul(complex_math.mul(z, z), z),
    0.5: complex_math.sqrt,
    -0.5: complex_math.rsqrt,
    -1: complex_math.reciprocal,
    -2: lambda z: complex_math.reciprocal(complex_math.mul(z, z)),
}
"""The exponents that eager also computes without a logarithm."""


@_imports(aten.pow)
def _power(out: Result, base: Argument, exponent: Argument) -> Tensor:
    if isinstance(exponent, int | float | complex) and exponent in _POWERS:
        return _formula(_POWERS[exponent], out, base)
    return _formula(complex_math.pow, out, base, exponent)


def _test(op: Any, join: str, out: Result, *values: Argument) -> Tensor:
    """A predicate, which tests both parts and joins the answers. The parts of the operands are promoted together."""
    parts = list(map(_parts, values))
    dtype = common_type(*(x for x, _ in parts))
    dtype = DataType.Double if dtype is DataType.Double else DataType.Float
    answers = (TABLE[op](out, *(filled(out.shape, each, dtype) for each in operands)) for operands in zip(*parts))
    return elementwise(join, *answers)


COMPLEX[aten.eq] = functools.partial(_test, aten.eq, "logical_and")
COMPLEX.update((op, functools.partial(_test, op, "logical_or")) for op in _named("ne isnan isinf"))


def _on_truth(op: Any, out: Result, *arguments: Any, **options: Any) -> Any:
    """An op that only asks whether each number is zero."""

    def truth(z: ComplexTensor) -> Tensor:
        return _test(aten.ne, "logical_or", Result(z.pairs.shape[:-1], DataType.Bool), z, 0)

    return TABLE[op](out, *(truth(x) if isinstance(x, ComplexTensor) else x for x in arguments), **options)


_LOGICAL = "logical_not logical_and logical_or logical_xor any all"
COMPLEX.update((op, functools.partial(_on_truth, op)) for op in _named(_LOGICAL))


def _part_by_part(op: Any, data: Sequence[int], out: Any, *arguments: Any, **options: Any) -> Any:
    """An op that is linear in the arguments at the positions `data`, and so runs once for each part.

    As in eager, a real result takes the real part, and a Bool one is true if either part is.
    """
    if options.get("reduce") not in (None, "add") or any(isinstance(each, complex) for each in options.values()):
        raise Unsupported("it multiplies complex numbers as it scatters them")

    def part(which: int) -> Any:
        def pick(x: Any) -> Any:
            return [*map(pick, x)] if isinstance(x, list) else _parts(x)[which]

        given = (pick(x) if position in data else x for position, x in enumerate(arguments))
        return TABLE[op]([*map(_of_part, out)] if isinstance(out, list) else _of_part(out), *given, **options)

    if isinstance(out, list):
        return list(map(join_pairs, part(0), part(1)))
    if out.dtype in PART_TYPES:
        return join_pairs(part(0), part(1))
    return part(0) | part(1) if out.dtype is DataType.Bool else part(0)


_LINEAR = {
    (): "zeros zeros_like new_zeros zero empty empty_like empty_strided empty_permuted new_empty new_empty_strided",
    (0,): """
        view _unsafe_view squeeze unsqueeze alias detach expand permute transpose t slice select split split_with_sizes
        unbind cat repeat flip _to_copy clone lift_fresh_copy scalar_tensor index_select embedding gather index
        _unsafe_index sum mean cumsum masked_scatter_backward
    """,
    (1,): "copy fill full full_like",
    (2,): "new_full",
    (0, 1): "slice_scatter select_scatter",
    (0, 2): "constant_pad_nd masked_fill masked_scatter index_put _unsafe_index_put",
    (0, 3): "index_copy index_add index_fill scatter scatter_add",
    (1, 2): "where",
}
"""The ops that only move or add numbers, by the positions of the arguments that hold those."""
COMPLEX.update((op, functools.partial(_part_by_part, op, at)) for at, ops in _LINEAR.items() for op in _named(ops))
COMPLEX[prims.convert_element_type] = functools.partial(_part_by_part, prims.convert_element_type, (0,))


def _real_constant(op: Any, out: Result, *arguments: Any, **options: Any) -> Tensor:
    real: Tensor = TABLE[op](_of_part(out), *arguments, **options)
    return _pairs(_operand(out, real)) if out.dtype in PART_TYPES else real


COMPLEX.update((op, functools.partial(_real_constant, op)) for op in _named("ones ones_like new_ones eye"))


@_imports(aten.linalg_vector_norm)
def _vector_norm(out: Result, z: ComplexTensor, order: Any = 2, *arguments: Any, **options: Any) -> Tensor:
    parts = _operand(replace(out, shape=z.pairs.shape[:-1]), z)
    return reductions.vector_norm(out, complex_math.modulus(parts).value, order, *arguments, **options)


@_imports(aten.var_mean)
def _variance_and_mean(outs: Sequence[Result], z: ComplexTensor, *dims: Any, **options: Any) -> list[Tensor]:
    results = [outs[0], outs[0]]
    x, y = (reductions.variance_and_mean(results, part, *dims, **options) for part in split_pairs(z.pairs))
    return [x[0] + y[0], join_pairs(x[1], y[1])]


@_imports(aten.std_mean)
def _deviation_and_mean(outs: Sequence[Result], *arguments: Any, **options: Any) -> list[Tensor]:
    variance, mean = _variance_and_mean(outs, *arguments, **options)
    return [sqrt(variance), mean]


@_imports(aten.var)
def _variance(out: Result, z: ComplexTensor, *dims: Any, **options: Any) -> Tensor:
    x, y = (reductions.variance(out, part, *dims, **options) for part in split_pairs(z.pairs))
    return x + y


COMPLEX[aten.std] = lambda *arguments, **options: sqrt(_variance(*arguments, **options))
