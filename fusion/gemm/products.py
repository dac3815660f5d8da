"""`d = c + a · b` without scales, which is what the dense functions and `einsum` all compute."""

from __future__ import annotations

import enum
from collections.abc import Hashable, Mapping

import torch
from torch import Tensor

from fusion.gemm.calls import InTorch, Prepare, Work, call, compiled
from fusion.gemm.checks import expect_addressable, expect_dtype, expect_output, matched_sizes
from fusion.gemm.graphs import Constants, Form, accumulate, constants_of, contract, declare
from fusion.ir import Graph, Output
from fusion.runtime import Fallback


class Addend(enum.IntEnum):
    """What the product is added to."""

    NOTHING = enum.auto()
    D = enum.auto()
    C = enum.auto()


def call_product(
    prepare: Prepare, options: tuple[Hashable, ...], a: Tensor, b: Tensor, d: Tensor, c: Tensor | None
) -> None:
    """`prepare` takes an `Addend` after the options, and `c` only if that has memory of its own."""
    if c is None:
        call(prepare, (*options, Addend.NOTHING), (a, b, d))
    elif c is d or _is_same_view(c, d):
        call(prepare, (*options, Addend.D), (a, b, d))
    else:
        call(prepare, (*options, Addend.C), (a, b, d, c))


def _is_same_view(c: object, d: object) -> bool:
    if not (isinstance(c, Tensor) and isinstance(d, Tensor) and c.layout is d.layout is torch.strided):
        return False
    return c.data_ptr() == d.data_ptr() and (c.shape, c.stride(), c.dtype) == (d.shape, d.stride(), d.dtype)


def checked_sizes(form: Form, a: Tensor, b: Tensor, d: Tensor, c: Tensor | None) -> dict[str, int]:
    """The checks that every product needs."""
    sizes = matched_sizes(a=(a, form.a), b=(b, form.b), d=(d, form.d), **({} if c is None else {"c": (c, form.d)}))
    expect_dtype("d", d, torch.bfloat16, torch.float32)
    expect_output("d", d)
    if c is not None and c.dtype != d.dtype:
        raise RuntimeError(f"c has dtype {c.dtype}, but it must have that of d, {d.dtype}")
    return sizes


def in_kernels(
    form: Form, sizes: Mapping[str, int], compiled_dims: str, addend: Addend, a: Tensor, b: Tensor, d: Tensor
) -> Work:
    if 0 in sizes.values():
        return of_no_terms(addend, d)
    for name, x, dims in (("a", a, form.a), ("b", b, form.b)):
        expect_addressable(name, x, [dims.index(letter) for letter in form.batch])
    return compiled(_graph, form, constants_of(sizes, compiled_dims), addend, a.dtype, d.dtype)


def of_no_terms(addend: Addend, d: Tensor) -> Work:
    if addend is Addend.D or not d.numel():
        return InTorch(lambda *_: None)
    if addend is Addend.C:
        return InTorch(lambda a, b, d, c: d.copy_(c), (Fallback("copy", "the sum has no terms"),))
    return InTorch(lambda a, b, d: d.zero_(), (Fallback("zero", "the sum has no terms"),))


def _graph(form: Form, constants: Constants, addend: Addend, operands: torch.dtype, result: torch.dtype) -> Graph:
    a, b = declare(form.a, operands, constants), declare(form.b, operands, constants)
    d, c = declare(form.d, result, constants), declare(form.d, result, constants)
    value = accumulate(contract(form, a, b), {Addend.D: d, Addend.C: c}.get(addend), d.dtype)
    return Graph((a, b, d, c) if addend is Addend.C else (a, b, d), (Output(value, target=2, returned=False),))
