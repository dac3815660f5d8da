"""What all GEMMs share: the checks of `a`, `b`, `c` and `d`, and the graph of `d = c + a · b`."""

from __future__ import annotations

import enum
from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from fusion import ir
from fusion.frontend.inlining import is_traced
from fusion.gemm.calls import InTorch, Prepare, Runner, call, compiled
from fusion.gemm.checks import (
    Argument,
    checked_pair,
    expect_addressable,
    expect_dtype,
    expect_no_overlap,
    expect_output,
    expect_rows_or_columns,
    expect_tensor,
    matched_sizes,
)
from fusion.gemm.encodings import FP8, Encoding, Recipes, Stored, checked_blocks, matmul_of, scaled_operand
from fusion.gemm.graphs import Constants, Equation, accumulate, constants_of, writing
from fusion.gemm.settings import LIMITS
from fusion.runtime import Fallback

RESULT_BLOCK = 128
"""The number of columns that share a scale in a quantised result."""


class Addend(enum.IntEnum):
    """What the matmul's result is added to: nothing, the old contents of `d`, or a separate `c`."""

    NOTHING = enum.auto()
    D = enum.auto()
    C = enum.auto()


class RequiredDims(str):
    """A `compiled_dims` that the kernel needs, so that `set_ignore_compile_dims` does not apply to it."""


class Problem(NamedTuple):
    """A checked GEMM: all that its graph needs to know about `a`, `b` and `d`."""

    equation: Equation
    a: Encoding
    b: Encoding
    d: Encoding
    constants: Constants

    def declare(self) -> tuple[Stored, Stored, Stored]:
        """The graph inputs for `a`, `b` and `d`."""
        return self.a.declare(self.constants), self.b.declare(self.constants), self.d.declare(self.constants)


def call_gemm(
    prepare: Prepare, options: tuple[Hashable, ...], read: tuple[Argument, ...], d: Argument, c: Tensor | None
) -> None:
    """Runs a GEMM that may add `c`. `prepare` gets an `Addend` after the options, and `c` only if that is not `d`."""
    if c is None:
        call(prepare, (*options, Addend.NOTHING), (*read, d))
    elif c is d or _is_same_view(c, d):
        call(prepare, (*options, Addend.D), (*read, d))
    else:
        call(prepare, (*options, Addend.C), (*read, d, c))


def _is_same_view(c: object, d: object) -> bool:
    if not (isinstance(c, Tensor) and isinstance(d, Tensor) and c.layout is d.layout is torch.strided):
        return False
    is_alike = (c.shape, c.stride(), c.dtype) == (d.shape, d.stride(), d.dtype)
    return is_alike and not is_traced(c) and c.data_ptr() == d.data_ptr()


def prepare_dense(
    equation: Equation,
    recipes: Recipes | None,
    compiled_dims: str,
    addend: Addend,
    a: Argument,
    b: Argument,
    d: Argument,
    c: Tensor | None = None,
) -> Runner:
    """Checks and compiles a GEMM without groups."""
    if addend is not Addend.NOTHING and isinstance(d, tuple | list):
        raise RuntimeError("nothing is added to a quantised d, so c must be None")
    problem, sizes = checked_problem(equation, recipes, compiled_dims, a, b, d, c)
    if 0 in sizes.values() and problem.d.scales is None:
        return empty_gemm(addend, data_of(d))
    expect_readable(equation, a, b)
    return compiled(_graph, problem, addend)


def checked_problem(
    equation: Equation,
    recipes: Recipes | None,
    compiled_dims: str,
    a: Argument,
    b: Argument,
    d: Argument,
    c: Tensor | None = None,
    **others: tuple[Tensor, str],
) -> tuple[Problem, dict[str, int]]:
    """Checks a GEMM's arguments, and returns its problem and the size of each letter.

    With recipes the operands are pairs of data and scales, and without they are BF16. `others` are further tensors,
    each with the letters of its dims, whose sizes must match too.
    """
    left, right = checked_encodings(equation, recipes, a, b)
    result = _checked_result(equation.d, d)
    sizes = matched_sizes(
        a=(data_of(a), left.dims),
        b=(data_of(b), right.dims),
        d=(data_of(d), equation.d),
        **_named(c, equation.d),
        **others,
    )
    if result.scales is None:
        expect_result(data_of(d), c)
    for name, x, encoding in (("sfa", a, left), ("sfb", b, right), ("sfd", d, result)):
        if encoding.scales is not None:
            encoding.expect_scales(name, x[1], sizes)
    return Problem(equation, left, right, result, checked_constants(equation, sizes, compiled_dims)), sizes


def checked_encodings(
    equation: Equation, recipes: Recipes | None, a: Argument, b: Argument
) -> tuple[Encoding, Encoding]:
    if recipes is None:
        matched_sizes(a=(a, equation.a), b=(b, equation.b))  # type: ignore[arg-type]
        expect_operands(data_of(a), data_of(b), torch.bfloat16)
        return Encoding(equation.a, torch.bfloat16), Encoding(equation.b, torch.bfloat16)
    a, b = checked_pair("a", a), checked_pair("b", b)
    block_a, block_b = checked_blocks(recipes, packs_b=b[1].dtype is torch.int32)
    return (
        scaled_operand("a", a, equation.a, equation.m, equation.k, block_a),
        scaled_operand("b", b, equation.b, equation.n, equation.k, block_b),
    )


def _checked_result(dims: str, d: Argument) -> Encoding:
    if not isinstance(d, tuple | list):
        expect_tensor("d", d)
        return Encoding(dims, d.dtype)
    data, scales = checked_pair("d", d)
    expect_dtype("d", data, torch.float8_e4m3fn)
    expect_dtype("sfd", scales, torch.float32)
    if data.dim() == len(dims):
        expect_output("d", data)
    expect_no_overlap("sfd", scales)
    return Encoding(dims, data.dtype, scales.dtype, (*[1] * (len(dims) - 1), RESULT_BLOCK))


def checked_constants(equation: Equation, sizes: Mapping[str, int], compiled_dims: str) -> Constants:
    """The sizes to compile in: those that `compiled_dims` names, and always the number of groups."""
    if not isinstance(compiled_dims, str) or not set(compiled_dims) <= set("".join(equation)):
        raise RuntimeError(f"compiled_dims is {compiled_dims!r}, but it must be a string of the letters m, n and k")
    is_ignored = LIMITS.ignores_compiled_dims and not isinstance(compiled_dims, RequiredDims)
    return constants_of(sizes, "g" if is_ignored else compiled_dims + "g")


def checked_sizes(equation: Equation, a: Tensor, b: Tensor, d: Tensor, c: Tensor | None) -> dict[str, int]:
    """Checks the shapes and the result of a GEMM without scales, and returns the size of each letter."""
    sizes = matched_sizes(a=(a, equation.a), b=(b, equation.b), d=(d, equation.d), **_named(c, equation.d))
    expect_result(d, c)
    return sizes


def _named(c: Tensor | None, dims: str) -> dict[str, tuple[Tensor, str]]:
    return {} if c is None else {"c": (c, dims)}


def expect_result(d: Tensor, c: Tensor | None) -> None:
    expect_dtype("d", d, torch.bfloat16, torch.float32)
    expect_output("d", d)
    if c is not None and c.dtype != d.dtype:
        raise RuntimeError(f"c has dtype {c.dtype}, but it must have that of d, {d.dtype}")


def expect_operands(a: Tensor, b: Tensor, *dtypes: torch.dtype) -> None:
    expect_dtype("a", a, *dtypes)
    expect_dtype("b", b, a.dtype)
    expect_rows_or_columns("a", a)
    expect_rows_or_columns("b", b)


def expect_readable(equation: Equation, a: Argument, b: Argument) -> None:
    """Raises unless TMA can read the operands. FP4, and FP8 that is not K-major, are copied, so any address will do."""
    for name, x, dims in (("a", data_of(a), equation.a), ("b", data_of(b), equation.b)):
        is_k_major = x.stride(dims.index(equation.k[-1])) == 1
        if x.numel() and (x.dtype is torch.bfloat16 or (x.dtype in FP8 and is_k_major)):
            expect_addressable(name, x, [dims.index(letter) for letter in equation.batch])


def data_of(x: Argument) -> Tensor:
    return x if isinstance(x, Tensor) else x[0]


def empty_gemm(addend: Addend, d: Tensor) -> Runner:
    """Runs a GEMM in which some size is 0, so that `d` becomes the addend, or zeros."""
    if addend is Addend.D or not d.numel():
        return InTorch(lambda *_: None)
    if addend is Addend.C:
        return InTorch(lambda *tensors: tensors[-2].copy_(tensors[-1]), (Fallback("copy", "the sum has no terms"),))
    return InTorch(lambda *tensors: tensors[-1].zero_(), (Fallback("zero", "the sum has no terms"),))


def _graph(problem: Problem, addend: Addend) -> ir.Graph:
    a, b, d = problem.declare()
    return adding(matmul_of(problem.equation, a, b), (*a.inputs, *b.inputs), d, addend)


def adding(value: ir.Tensor, read: tuple[ir.Tensor, ...], d: Stored, addend: Addend) -> ir.Graph:
    """The graph that writes `value` plus the addend into `d`. Its inputs are `read`, then `d`, then any `c`."""
    target = d.inputs[0]
    c = (replace(target),) if addend is Addend.C else ()
    total = accumulate(value, None if addend is Addend.NOTHING else (*d.inputs, *c)[-1])
    return writing((*read, *d.inputs, *c), d.encode(total))
