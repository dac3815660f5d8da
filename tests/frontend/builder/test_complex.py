"""Complex tensors and scalars, against torch's own complex kernels in FP64."""

import re

import pytest
import torch
from support import Backend

from fusion import DataType, FusionDefinition, ops

on_kernels = pytest.mark.parametrize("backend", ["aten", "cpu", "cuda"], indirect=True)
everywhere = pytest.mark.parametrize("backend", ["aten", "cpu", "emulator", "replay", "cuda", "nvfuser"], indirect=True)

UNARY = (
    "neg abs real imag reciprocal sqrt rsqrt exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh "
    "asin acos atan asinh acosh atanh sigmoid isnan isinf isfinite isreal logical_not"
)


def numbers(*shape, dtype=torch.complex64):
    return torch.randn(shape, dtype=dtype)


def widened(x):
    is_inexact = torch.is_tensor(x) and (x.is_complex() or x.is_floating_point())
    return x.to(torch.complex128 if x.is_complex() else torch.float64) if is_inexact else x


def check(backend, cases, *inputs):
    """A case is a program and its reference. Errors count against the modulus, as either part may cancel."""
    with backend.define() as fd:
        handles = [
            fd.from_pytorch(x) if torch.is_tensor(x) else fd.define_scalar(DataType.ComplexDouble) for x in inputs
        ]
        for program, _ in cases.values():
            fd.add_output(program(*handles))
    results = backend.run(fd, inputs)
    for (name, (_, reference)), handle, result in zip(cases.items(), fd.fusion.outputs(), results, strict=True):
        assert result.dtype == handle.dtype().torch_dtype, name
        step = 64 * torch.finfo(result.dtype).eps if result.is_complex() or result.is_floating_point() else 0
        expected = reference(*map(widened, inputs))
        torch.testing.assert_close(widened(result), expected, rtol=step, atol=step / 8, msg=f"{name}: {{}}".format)
    return results


@pytest.mark.parametrize(
    ("backend", "dtype"),
    [("aten", torch.complex128), ("aten", torch.complex64), ("cpu", torch.complex64), ("cuda", torch.complex64)],
    indirect=["backend"],
)
def test_functions_of_one_number(backend, dtype):
    on_cuts = [complex(x, y) for x in (-3.0, -0.5, 0.25, 2.0) for y in (0.0, -0.0)]
    on_cuts += [complex(z.imag, z.real) for z in on_cuts]
    z = torch.cat([numbers(100, dtype=dtype) * 2, numbers(10, dtype=dtype) * 1e-6, torch.tensor(on_cuts, dtype=dtype)])
    cases = {name: (getattr(ops, name), getattr(torch, name)) for name in UNARY.split()}
    check(backend, cases | {"sign": (ops.sign, torch.sgn), "silu": (ops.silu, lambda z: z * z.sigmoid())}, z)


@on_kernels
def test_a_function_gives_its_limit_at_infinity(backend):
    parts = 0.0, -0.0, 1.0, -2.0, 1000.0, torch.inf, -torch.inf
    z = torch.tensor([complex(x, y) for x in parts for y in parts], dtype=torch.complex128)
    names = UNARY[UNARY.index("reciprocal") : UNARY.index("isnan")].split()
    with backend.define() as fd:
        x = fd.from_pytorch(z)
        for name in names:
            fd.add_output(getattr(ops, name)(x))
    for name, result in zip(names, backend.run(fd, [z]), strict=True):
        expected = torch.stack([getattr(torch, name)(each) for each in z])  # Torch's vector code gives more NaNs.
        pair = (torch.view_as_real(each[~expected.isnan()]) for each in (result, expected))
        torch.testing.assert_close(*pair, msg=f"{name}: {{}}".format)


@pytest.mark.parametrize("backend", ["aten", pytest.param("cpu", marks=pytest.mark.long), "cuda"], indirect=True)
def test_the_functions_of_c_follow_its_table_at_infinities_and_nan(backend):
    parts = 0.0, -0.0, 0.5, -2.0, torch.inf, -torch.inf, torch.nan
    z = torch.tensor([complex(x, y) for x in parts for y in parts], dtype=torch.complex128)
    names = ["sqrt", "exp", "log", *UNARY[UNARY.index("sin") : UNARY.index("sigmoid")].split()]
    with backend.define() as fd:
        x = fd.from_pytorch(z)
        for name in names:
            fd.add_output(getattr(ops, name)(x))
    for name, result in zip(names, backend.run(fd, [z]), strict=True):
        expected = torch.stack([getattr(torch, name)(each) for each in z])  # Torch's scalar code calls the C library.
        pair = map(torch.view_as_real, (result, expected))
        torch.testing.assert_close(*pair, equal_nan=True, msg=f"{name}: {{}}".format)


def test_no_intermediate_leaves_the_range_that_the_result_is_in():
    z = torch.tensor([3e30 + 4e30j, 3e-30 - 4e-30j, -200 + 1j, 200 + 1j])
    with FusionDefinition(backend="aten") as fd:
        x = fd.from_pytorch(z)
        for result in (ops.abs(x), ops.div(x, x), ops.sqrt(x), ops.log(x), ops.reciprocal(x)):
            fd.add_output(result)
        fd.add_output(ops.tanh(ops.slice(x, [2], [4])))
    wide = widened(z)
    expected = wide.abs(), wide / wide, wide.sqrt(), wide.log(), 1 / wide, wide[2:].tanh()
    for result, reference in zip(fd.execute([z]), expected, strict=True):
        torch.testing.assert_close(widened(result), reference, rtol=1e-6, atol=0)


@everywhere
def test_arithmetic_broadcasts_and_promotes(backend):
    cases = {
        "mul": (lambda a, b, x, s: ops.mul(a, b), lambda a, b, x, s: a * b),
        "div": (lambda a, b, x, s: ops.div(x, b), lambda a, b, x, s: x / b),
        "scalar": (lambda a, b, x, s: ops.sub(ops.mul(x, ops.mul(s, s)), 2j), lambda a, b, x, s: x * s * s - 2j),
        "where": (lambda a, b, x, s: ops.where(ops.gt(x, 0), b, 1), lambda a, b, x, s: torch.where(x > 0, b, 1)),
        "ne": (lambda a, b, x, s: ops.ne(a, ops.real(a)), lambda a, b, x, s: a != a.real),
        "complex": (lambda a, b, x, s: ops.complex(x, ops.imag(a)), lambda a, b, x, s: torch.complex(x, a.imag)),
    }
    results = check(backend, cases, numbers(5, 8), numbers(8), torch.randn(5, 8), 0.5 - 1j)
    assert [result.dtype for result in results].count(torch.complex64) == 5


def test_the_other_ops():
    index = torch.tensor([[2, 0, 1]]).expand(4, 3)
    cases = {
        "pow": (lambda a, b, _: ops.pow(a, b), lambda a, b, _: a**b),
        "lerp": (lambda a, b, _: ops.lerp(a, b, 0.25), lambda a, b, _: a.lerp(b, 0.25)),
        "addcmul": (lambda a, b, _: ops.addcmul(a, b, b, 1j), lambda a, b, _: a + b * b * 1j),
        "sum": (lambda a, b, _: ops.sum(a, [0], True), lambda a, b, _: a.sum(0, True)),
        "prod": (lambda a, b, _: ops.prod(a, dim=1), lambda a, b, _: a.prod(1)),
        "var": (lambda a, b, _: ops.var(a, [1]), lambda a, b, _: a.var(1)),
        "mean": (lambda a, b, _: ops.var_mean(a, [0])[1], lambda a, b, _: a.mean(0)),
        "cumsum": (lambda a, b, _: ops.cumsum(a, 1), lambda a, b, _: a.cumsum(1)),
        "cumprod": (lambda a, b, _: ops.cumprod(a, 0), lambda a, b, _: a.cumprod(0)),
        "matmul": (lambda a, b, _: ops.matmul(a, ops.permute(b, [1, 0])), lambda a, b, _: a @ b.T),
        "linear": (lambda a, b, _: ops.linear(a, b, ops.sum(b, 1)), lambda a, b, _: a @ b.T + b.sum(1)),
        "cat": (lambda a, b, _: ops.reshape(ops.cat([a, b], 1), [-1]), lambda a, b, _: torch.cat([a, b], 1).flatten()),
        "pad": (lambda a, b, _: ops.pad(a, [1, 0], 2j), lambda a, b, _: torch.cat([a[:, :1] * 0 + 2j, a], 1)),
        "triu": (lambda a, b, _: ops.triu(a), lambda a, b, _: a.triu()),
        "gather": (lambda a, b, i: ops.gather(a, i, 1), lambda a, b, i: a.gather(1, i)),
        "embedding": (lambda a, b, i: ops.embedding_fwd(i, a), lambda a, b, i: a[i]),
        "scatter": (lambda a, b, i: ops.scatter(a, i, b, 1), lambda a, b, i: a.scatter(1, i, b)),
        "full": (lambda a, b, _: ops.full(a.shape(), 1j, DataType.ComplexFloat), lambda a, b, _: a * 0 + 1j),
        "cast": (lambda a, b, i: ops.cast(i, DataType.ComplexDouble), lambda a, b, i: i.to(a.dtype)),
    }
    check(Backend("aten"), cases, numbers(4, 3), numbers(4, 3), index)


@pytest.mark.parametrize(
    ("tensor", "other", "expected"),
    [
        (DataType.Float, 1j, DataType.ComplexFloat),
        (DataType.Half, 1j, DataType.ComplexFloat),
        (DataType.Int, 1j, DataType.ComplexDouble),
        (DataType.ComplexFloat, 2.0, DataType.ComplexFloat),
        (DataType.ComplexFloat, DataType.Double, DataType.ComplexDouble),
        (DataType.ComplexFloat, DataType.Int, DataType.ComplexFloat),
    ],
)
def test_promotion(fd, tensor, other, expected):
    operand = fd.define_tensor([2], dtype=other) if isinstance(other, DataType) else other
    assert ops.mul(fd.define_tensor([2], dtype=tensor), operand).dtype() is expected


@on_kernels
def test_layouts_views_and_writes_in_place(backend):
    with backend.define() as fd:
        x, y = (fd.define_tensor([-1, -1], dtype=DataType.ComplexFloat) for _ in range(2))
        fd.add_output(ops.mul(x, y), alias_input=x)
        fd.add_output(ops.stride_order(y, [0, 1]))
    for y in (numbers(3, 4).conj(), numbers(4, 3).T, numbers(4).expand(3, 4), numbers(3, 0)):
        x, y = backend.move_all([numbers(*y.shape), y])
        expected = x * y
        (turned,) = fd.execute([x, y])
        torch.testing.assert_close(x, expected)
        assert turned.equal(y) and turned.T.is_contiguous()
    with pytest.raises(RuntimeError, match="input 0 is written in place, so it cannot be a conjugate view"):
        fd.execute([x.conj(), y])


@on_kernels
def test_a_complex_cpu_scalar_tensor(backend):
    x, scale = backend.move(torch.randn(6)), torch.tensor(1 + 2j)
    with backend.define() as fd:
        fd.add_output(ops.mul(fd.from_pytorch(scale), fd.from_pytorch(x)))
    torch.testing.assert_close(fd.execute([scale, x])[0], x * scale)


def test_elementwise_work_is_one_kernel_of_whole_vectors():
    z = numbers(64, 64)
    with FusionDefinition() as fd:
        x = fd.from_pytorch(z)
        fd.add_output(ops.mul(x, ops.add(x, 1j)))
    (kernel,) = fd.explain([z], backend="cuda").kernels
    assert (kernel.scheduler, kernel.bytes_moved) == ("pointwise", 2 * z.nbytes)


def test_a_cast_to_a_real_type_warns(fd):
    with pytest.warns(UserWarning, match="drops the imaginary part") as caught:
        assert ops.cast(fd.define_tensor([2], dtype=DataType.ComplexFloat), DataType.Half).dtype() is DataType.Half
    assert caught[0].filename == __file__


REFUSED = {
    "lt: operand 0 cannot be complex": lambda z, x: ops.lt(z, z),
    "max: arg cannot be complex": lambda z, x: ops.max(z),
    "floor: operand 0 cannot be complex": lambda z, x: ops.floor(1j),
    "normal: dtype cannot be complex": lambda z, x: ops.normal(0, 1, [2], dtype=DataType.ComplexFloat),
    "cat: the operands must all be complex or all real": lambda z, x: ops.cat([z, x]),
    "pad: the operands must all be complex or all real": lambda z, x: ops.pad(x, [1, 1], 1j),
    "matmul: the operands must have one dtype": lambda z, x: ops.matmul(z, x),
    "complex: the parts must both be Float or both Double": lambda z, x: ops.complex(x, ops.cast(x, DataType.Double)),
    "two scalars or two tensors of one rank": lambda z, x: ops.complex(x, ops.sum(x)),
    "a complex tensor cannot be scheduled by hand": lambda z, x: z.split(0, 2),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_has_no_complex_meaning_is_refused(fd, message):
    with pytest.raises(RuntimeError, match=re.escape(message)):
        REFUSED[message](fd.define_tensor([2], dtype=DataType.ComplexFloat), fd.define_tensor([2]))


def test_arguments_are_checked_in_the_users_terms():
    with FusionDefinition(backend="aten") as fd:
        fd.add_output(ops.mul(fd.from_pytorch(z := numbers(3)), fd.define_scalar(DataType.ComplexFloat)))
    for inputs, message in (
        ([z], "has 2 inputs, but 1 were given"),
        ([z.real, 1j], "input 0 has dtype torch.float32, but torch.complex64 was declared"),
        ([z[None], 1j], "input 0 has rank 2, but rank 1 was declared"),
        ([z, 1.0], "input 1 is a float, but a scalar of type ComplexFloat was declared"),
    ):
        with pytest.raises(RuntimeError, match=message):
            fd.execute(inputs)
