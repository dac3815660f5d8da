import math

import pytest
import torch

from fusion import DataType, ops

INF, NAN = math.inf, math.nan
SPECIAL = [0.0, -0.0, INF, -INF, NAN, 1.0, -1.0, 0.5, -0.5, 1.5, 2.5]
FLOATS = [torch.float64, torch.float32, torch.bfloat16]
INTEGERS = [torch.int32, torch.int64]


def from_torch(names, **others):
    """Cases for the ops that torch has under the same name, and for `others`, given by their references."""
    references = {name: getattr(torch, name) for name in names.split()} | others
    return {name: (getattr(ops, name), reference) for name, reference in references.items()}


def floats(dtype):
    return torch.cat([torch.randn(90) * 2, torch.tensor(SPECIAL)]).to(dtype)


def float_pairs(dtype):
    special = torch.cartesian_prod(torch.tensor(SPECIAL), torch.tensor(SPECIAL))
    return torch.cat([torch.randn(60, 2) * 2, special]).to(dtype).T.contiguous().unbind()


def integers(dtype, low=-50, high=50):
    return torch.randint(low, high, (77,), dtype=dtype)


def same_bits(actual, expected):
    return actual.view(torch.uint8).equal(expected.view(torch.uint8))


UNARY = {
    "trigonometric": from_torch("acos acosh asin asinh atan atanh cos cosh sin sinh tan tanh"),
    "exponential": from_torch(
        "exp exp2 expm1 log log10 log1p log2 erf erfc erfinv lgamma reciprocal rsqrt sqrt sigmoid",
        erfcinv=lambda x: torch.erfinv(1 - x),
        silu=torch.nn.functional.silu,
    ),
    "exact": from_torch(
        "ceil floor trunc round frac relu abs neg sign real isfinite isinf isnan isneginf isposinf isreal logical_not",
        set=torch.clone,
    ),
}


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("group", UNARY)
def test_unary_ops_on_floats(check, group, dtype):
    check(UNARY[group], floats(dtype))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_binary_ops_on_floats(check, dtype):
    names = "add sub mul div pow minimum maximum atan2 fmod remainder eq ne lt le gt ge logical_and logical_or"
    check(from_torch(names, truediv=torch.true_divide), *float_pairs(dtype))


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_unary_ops_on_integers(check, dtype):
    cases = from_torch(
        "ceil floor trunc round relu abs neg sign signbit isfinite isinf isnan isneginf isposinf isreal bitwise_not",
        frac=torch.zeros_like,
        sqrt=lambda x: x.double().sqrt(),
        reciprocal=lambda x: 1 / x.double(),
    )
    check(cases, integers(dtype))


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_binary_ops_on_integers(check, dtype):
    cases = from_torch(
        "add sub mul minimum maximum fmod remainder gcd bitwise_and bitwise_or bitwise_xor eq lt ge",
        div=lambda a, b: (a.double() / b).trunc().long(),
        mod=torch.fmod,
        truediv=lambda a, b: a.double() / b,
    )
    divisor = integers(dtype, -9, 9)
    check(cases, integers(dtype), torch.where(divisor == 0, 9, divisor))


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_shifts(check, dtype):
    bits = torch.iinfo(dtype).bits

    def logical(x, count):
        return torch.tensor([a % 2**bits >> b if b else a for a, b in zip(x.tolist(), count.tolist())])

    cases = from_torch("bitwise_left_shift bitwise_right_shift", logical_right_shift=logical)
    check(cases, integers(dtype), integers(dtype, 0, bits))


def test_integer_powers(backend, define):
    inputs = torch.tensor([2, -3, 0, 2, 1, -1, -1]), torch.tensor([10, 3, 0, -1, -5, -3, -2])
    (out,) = backend.run(define(lambda a, b: [ops.pow(a, b)], *inputs), inputs)
    assert out.tolist() == [1024, -27, 1, 0, 1, -1, 1]


def test_ops_on_bools(check):
    cases = from_torch("add mul minimum maximum bitwise_and bitwise_or bitwise_xor logical_and logical_or eq lt")
    cases["bitwise_not"] = (lambda a, _: ops.bitwise_not(a), lambda a, _: ~a)
    cases["signbit"] = (lambda a, _: ops.signbit(a), lambda a, _: torch.zeros_like(a))
    cases["abs"] = (lambda a, _: ops.abs(a), lambda a, _: a)
    check(cases, torch.rand(40) < 0.5, torch.rand(40) < 0.5)


def test_signs_of_zero_and_neighbours_are_exact(backend, define):
    x, y = torch.tensor([0.0, -0.0, 1.0, -0.25, INF]), torch.tensor([-1.0, 1.0, 2.0, 0.0, 0.0])
    fd = define(lambda x, y: [ops.neg(x), ops.ceil(x), ops.add(x, 0.0), ops.signbit(x), ops.nextafter(x, y)], x, y)
    expected = [-x, x.ceil(), x + 0.0, x.signbit(), x.nextafter(y)]
    assert all(same_bits(*pair) for pair in zip(backend.run(fd, [x, y]), expected, strict=True))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_selections(check, dtype):
    cases = {
        "clamp": (lambda x: ops.clamp(x, -0.5, 1), lambda x: x.clamp(-0.5, 1)),
        "lower bound only": (lambda x: ops.clamp(x, 0, None), lambda x: x.clamp(min=0)),
        "upper bound only": (lambda x: ops.clamp(x, None, 0.25), lambda x: x.clamp(max=0.25)),
        "crossed bounds": (lambda x: ops.clamp(x, 1, -1), lambda x: x.clamp(1, -1)),
        "no bounds": (lambda x: ops.clamp(x, None, None), torch.clone),
        "threshold": (lambda x: ops.threshold(x, 0.5, 7), lambda x: torch.threshold(x, 0.5, 7)),
        "where": (lambda x: ops.where(ops.gt(x, 0), x, -2), lambda x: torch.where(x > 0, x, -2)),
        "where of numbers": (lambda x: ops.where(ops.gt(x, 0), 1.0, 2.0), lambda x: torch.where(x > 0, 1.0, 2.0)),
        "where on a number": (lambda x: ops.where(False, 3.0, x), torch.clone),
    }
    check(cases, floats(dtype))


def test_three_operand_formulas(check):
    cases = {
        "lerp": (ops.lerp, torch.lerp),
        "lerp by a number": (lambda a, b, _: ops.lerp(a, b, 0.75), lambda a, b, _: a.lerp(b, 0.75)),
        "addcmul": (lambda *abc: ops.addcmul(*abc, 3), lambda *abc: torch.addcmul(*abc, value=3)),
    }
    check(cases, torch.randn(5, 7), torch.randn(7).half(), torch.randn(5, 1))


def test_lerp_ends_exactly(backend, define):
    inputs = torch.full((9,), 1e8), torch.randn(9)
    (out,) = backend.run(define(lambda a, b: [ops.lerp(a, b, 1.0)], *inputs), inputs)
    assert out.equal(inputs[1])


def test_casts(backend, define):
    x = torch.randn(64) * 30
    x[0] = 0
    names = "Double Float Half BFloat16 Int Int32 Bool Float8_e4m3fn Float8_e5m2"
    dtypes = [DataType[name] for name in names.split()]
    outputs = backend.run(define(lambda x: [ops.cast(x, dtype) for dtype in dtypes], x), [x])
    for dtype, output in zip(dtypes, outputs, strict=True):
        assert output.dtype == dtype.torch_dtype
        assert same_bits(output, x.to(dtype.torch_dtype)), dtype


def test_a_number_meets_a_narrow_tensor_as_a_float(backend, define):
    x = torch.randn(33).half()
    (out,) = backend.run(define(lambda x: [ops.mul(x, 0.1)], x), [x])
    assert out.equal(x.float() * 0.1)


def test_run_time_scalars(check):
    cases = {
        "float": (lambda x, a, n, flag: ops.mul(x, ops.sqrt(a)), lambda x, a, n, flag: x * a**0.5),
        "integer": (lambda x, a, n, flag: ops.add(x, ops.remainder(n, 4)), lambda x, a, n, flag: x + n % 4),
        "bool": (lambda x, a, n, flag: ops.where(flag, x, a), lambda x, a, n, flag: x if flag else x * 0 + a),
        "size": (lambda x, a, n, flag: ops.div(x, ops.add(x.size(0), n)), lambda x, a, n, flag: x / (len(x) + n)),
        "bound": (lambda x, a, n, flag: ops.clamp(x, ops.neg(a), a), lambda x, a, n, flag: x.clamp(-a, a)),
    }
    check(cases, torch.randn(13), 0.5, -7, True, also=[(torch.randn(6), 2.0, 9, False)])
