"""What each op means for complex operands, in terms of real ops. An op that has no rule here refuses them."""

from __future__ import annotations

import functools
import inspect
import numbers
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

from fusion.frontend import complex_math
from fusion.frontend.builder.arguments import ValLike, as_handle, as_val, of_this_definition
from fusion.frontend.builder.complex_pairs import joined
from fusion.frontend.builder.handles import TensorView, Val
from fusion.frontend.builder.literals import as_constant
from fusion.frontend.builder.ops import elementwise, factories, reductions, scans
from fusion.frontend.builder.ops.broadcasting import common_shape
from fusion.frontend.builder.ops.promotion import common_type, convert
from fusion.frontend.builder.ops.table import TABLE_OPS
from fusion.frontend.builder.recording import recorded
from fusion.frontend.complex_math import PART_TYPES, Complex, Real
from fusion.ir import DataType, Kind, primitives
from fusion.ir.scalar import constant

Op: TypeAlias = Callable[..., Any]
Rule: TypeAlias = Callable[..., Any]
"""A rule takes the op for real operands, and then the arguments of the call."""


class _Part(Real):
    """A handle as an operand of the complex formulas."""

    @staticmethod
    def apply(name: str, *operands: ValLike) -> Val:
        return TABLE_OPS[name](*operands)

    def constant(self, number: float) -> Real:
        return _Part(Val(constant(number, self.value._dtype)))


def is_complex(value: object) -> bool:
    if isinstance(value, Val):
        return value._parts is not None
    if isinstance(value, list | tuple):
        return any(map(is_complex, value))
    if isinstance(value, DataType):
        return value.kind is Kind.COMPLEX
    return isinstance(value, numbers.Complex) and not isinstance(value, numbers.Real)


def with_complex_operands(op: Op) -> Op:
    """Wraps a builder op, so that a call with any complex argument goes to the op's rule."""
    rule = RULES[op.__name__]

    @functools.wraps(op)
    def call(*args: Any, **kwargs: Any) -> Any:
        return rule(op, *args, **kwargs) if is_complex((*args, *kwargs.values())) else op(*args, **kwargs)

    return recorded(call)


@recorded
def complex(re: Val, im: Val, /) -> Val:
    """Two tensors of one rank, or two scalar handles. Both are Float, or both Double."""
    re, im = as_handle(re, "re"), as_handle(im, "im")
    if re._dtype is not im._dtype or re._dtype not in PART_TYPES.values():
        raise RuntimeError(f"the parts must both be Float or both Double, but are {re} and {im}")
    if not (re.is_tensor() or im.is_tensor()):
        return joined(re, im)
    if not (isinstance(re, TensorView) and isinstance(im, TensorView) and re.ndim == im.ndim):
        raise RuntimeError(f"the parts must be two scalars or two tensors of one rank, but are {re} and {im}")
    shape = common_shape([re._value.shape, im._value.shape])
    return joined(*(TensorView(primitives.broadcast(x._value, shape, range(x.ndim))) for x in (re, im)))


def parts(value: object) -> tuple[Val, Val]:
    """The real and imaginary parts of any operand. A real operand gets zeros of its own type."""
    if isinstance(value, Val) and value._parts is not None:
        of_this_definition(value, "an operand")
        return value._parts
    if not isinstance(value, Val) and is_complex(value):
        assert isinstance(value, numbers.Complex)
        return Val(as_constant(value.real, "an operand")), Val(as_constant(value.imag, "an operand"))
    x = as_val(value)
    if isinstance(x, TensorView):
        zeros = factories.full(x.shape(), 0, x._dtype)
        return x, TensorView(zeros._value, x._dtype, x._expanded)
    return x, Val(constant(0, x._dtype))


def _promoted(operands: Iterable[object]) -> list[tuple[Val, Val]]:
    """The parts of each operand in their common type. Complex types promote as the types of their parts do."""
    pairs = [*map(parts, operands)]
    dtype = common_type([x for x, _ in pairs]).compute_type
    return [(convert(x, dtype), convert(y, dtype)) for x, y in pairs]


def _number(pair: Iterable[Val]) -> Complex:
    return Complex(*map(_Part, pair))


def _handle(z: Complex) -> Val:
    return joined(z.x.value, z.y.value)


def _by_formula(op: Op, *operands: ValLike) -> Val:
    formula = complex_math.FUNCTIONS[op.__name__]
    if len(operands) != (arity := len(inspect.signature(formula).parameters)):
        raise TypeError(f"takes {arity} operand{'s' * (arity > 1)}, but got {len(operands)}")
    return _handle(formula(*map(_number, _promoted(operands))))


def _part_by_part(*names: str) -> Rule:
    """The rule for an op that is linear in the arguments with these names: it runs once on each part.

    Each of those arguments is a handle, a number or a list.
    """

    def rule(op: Op, *args: Any, **kwargs: Any) -> Val:
        bound = inspect.signature(op).bind(*args, **kwargs)
        given = {name: bound.arguments[name] for name in names if bound.arguments.get(name) is not None}
        tensors = (each for value in given.values() for each in _entries(value) if isinstance(each, TensorView))
        if not all(map(is_complex, tensors)):
            raise RuntimeError(f"the operands must all be complex or all real, but are {list(given.values())}")
        results = []
        for which in (0, 1):
            for name, value in given.items():
                taken = [parts(each)[which] for each in _entries(value)]
                bound.arguments[name] = taken if isinstance(value, list | tuple) else taken[0]
            results.append(op(*bound.args, **bound.kwargs))
        return joined(*results)

    return rule


def _entries(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else [value]


def _cast(op: Op, arg: ValLike, dtype: DataType) -> Val:
    x, y = parts(arg)
    if dtype in PART_TYPES:
        return joined(*(op(part, PART_TYPES[dtype]) for part in (x, y)))
    if dtype is DataType.Bool:
        return TABLE_OPS["logical_or"](x, y)
    warnings.warn(f"a cast to {dtype} drops the imaginary part", UserWarning, stacklevel=4)
    result: Val = op(x, dtype)
    return result


def _full(op: Op, shape: Any, fill_value: ValLike, dtype: DataType) -> Any:
    if dtype not in PART_TYPES:
        return op(shape, _cast(elementwise.cast, fill_value, dtype), dtype)
    return joined(*(op(shape, part, PART_TYPES[dtype]) for part in parts(fill_value)))


def _tests(combine: str) -> Rule:
    """The rule for a predicate: it tests both parts, and joins the answers with the row `combine`."""

    def rule(op: Op, *operands: ValLike) -> Val:
        return TABLE_OPS[combine](*(op(*each) for each in zip(*_promoted(operands))))

    return rule


def _logical(op: Op, *operands: ValLike) -> Any:
    return op(*(TABLE_OPS["logical_or"](*parts(each)) for each in operands))


def _where(op: Op, condition: ValLike, a: ValLike, b: ValLike, /) -> Val:
    return joined(*(op(condition, *each) for each in zip(*_promoted((a, b)))))


def _in_reduced_type(arg: TensorView, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Val, list[Any]]:
    """Applies a reduction's `dtype`, wherever that stands, and takes it out of the arguments."""
    dtype = kwargs.pop("dtype", next((each for each in args if isinstance(each, DataType)), DataType.Null))
    x = arg if dtype is DataType.Null else _cast(elementwise.cast, arg, dtype)
    return x, [each for each in args if not isinstance(each, DataType)]


def _sum(op: Op, arg: TensorView, *args: Any, **kwargs: Any) -> Any:
    x, rest = _in_reduced_type(arg, args, kwargs)
    return joined(*(op(part, *rest, **kwargs) for part in x._parts)) if x._parts else op(x, *rest, **kwargs)


def _multiplied(z: Val, multiply: Callable[[Val], Val], add: Callable[[Val], Val]) -> Val:
    """A product or a running product, in polar form. It is computed in Double, as a long sum of angles loses digits."""
    x, y = parts(z)
    wide = _number(convert(part, DataType.Double) for part in (x, y))
    radius, angle = multiply(complex_math.modulus(wide).value), add(complex_math.phase(wide).value)
    return joined(*(convert(part.value, x._dtype) for part in complex_math.polar(_Part(radius), _Part(angle))))


def _prod(op: Op, arg: TensorView, *args: Any, **kwargs: Any) -> Any:
    x, rest = _in_reduced_type(arg, args, kwargs)
    if x._parts is None:
        return op(x, *rest, **kwargs)
    return _multiplied(x, lambda x: op(x, *rest, **kwargs), lambda x: reductions.sum(x, *rest, **kwargs))


def _cumprod(op: Op, arg: TensorView, dim: int, init: Val | None = None) -> Val:
    if not is_complex(arg):
        raise RuntimeError(f"init is complex, but the tensor is {arg}")
    product = _multiplied(arg, lambda x: op(x, dim), lambda x: scans.cumsum(x, dim))
    return product if init is None else _handle(complex_math.mul(*map(_number, _promoted((product, init)))))


def _var(op: Op, arg: TensorView, *args: Any, **kwargs: Any) -> Val:
    return TABLE_OPS["add"](*(op(part, *args, **kwargs) for part in parts(arg)))


def _var_mean(op: Op, arg: TensorView, *args: Any, **kwargs: Any) -> tuple[Val, Val]:
    variances, means = zip(*(op(part, *args, **kwargs) for part in parts(arg)))
    return TABLE_OPS["add"](*variances), joined(*means)


def _welford(op: Op, arg: TensorView, dims: Sequence[int]) -> tuple[Val, Val, Val]:
    means, squares, counts = zip(*(op(part, dims) for part in parts(arg)))
    return joined(*means), TABLE_OPS["add"](*squares), counts[0]


def _matmul(op: Op, arg1: TensorView, arg2: TensorView, bias: TensorView | None = None) -> Val:
    given = [each for each in (arg1, arg2, bias) if each is not None]
    if len({getattr(each, "_dtype", None) for each in given}) > 1:
        raise RuntimeError(f"the operands must have one dtype, but are {given}")
    (a, b), (c, d), *addends = map(parts, given)
    real, imaginary = ([each[which] for each in addends] for which in (0, 1))
    return joined(TABLE_OPS["sub"](op(a, c, *real), op(b, d)), TABLE_OPS["add"](op(a, d, *imaginary), op(b, c)))


def _embedding(op: Op, *args: Any, **kwargs: Any) -> Any:
    if inspect.signature(op).bind(*args, **kwargs).arguments.get("max_norm") is not None:
        raise RuntimeError("max_norm needs real operands")
    return _part_by_part("weight")(op, *args, **kwargs)


_MOVES = "broadcast broadcast_in_dim expand squeeze reshape permute stride_order slice triu"
_READS = "gather take_along_axis index_select select"

RULES: dict[str, Rule] = {
    **dict.fromkeys(complex_math.FUNCTIONS, _by_formula),
    **dict.fromkeys(f"{_MOVES} {_READS}".split(), _part_by_part("arg")),
    **dict.fromkeys(("set", "segment_set"), _part_by_part("x")),
    **dict.fromkeys(("eq", "isfinite"), _tests("logical_and")),
    **dict.fromkeys(("ne", "isnan", "isinf"), _tests("logical_or")),
    **dict.fromkeys(("logical_not", "logical_and", "logical_or"), _logical),
    "size": lambda op, arg, dim: op(parts(arg)[0], dim),
    "shape": lambda op, arg: op(parts(arg)[0]),
    "real": lambda op, z: op(parts(z)[0]),
    "imag": lambda _, z: elementwise.set(parts(z)[1]),
    "isreal": lambda _, z: TABLE_OPS["eq"](parts(z)[1], 0),
    "abs": lambda _, z: complex_math.modulus(_number(parts(z))).value,
    "cast": _cast,
    "where": _where,
    "full": _full,
    "pad": _part_by_part("arg", "value"),
    "cat": _part_by_part("tensors"),
    "scatter": _part_by_part("arg", "src"),
    "embedding_fwd": _embedding,
    "sum": _sum,
    "prod": _prod,
    "cumsum": _part_by_part("arg", "init"),
    "cumprod": _cumprod,
    "var": _var,
    "var_mean": _var_mean,
    "welford": _welford,
    "matmul": _matmul,
    "linear": _matmul,
}
