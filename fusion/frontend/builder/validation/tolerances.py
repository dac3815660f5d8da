"""How far a right result may lie from its reference, element by element.

`allowance` covers the result's last roundings, in proportion to its own scale. What earlier roundings add depends on
the program and its inputs, as terms may cancel. That is measured, as in Monte Carlo arithmetic: `perturbed` moves each
inexact value of a graph by about one rounding error, and the results show the effect.
"""

from __future__ import annotations

import math
import random
from dataclasses import replace

import torch

from fusion.ir import DataType, Graph, Kind, Tensor
from fusion.ir.arithmetic import is_exact_cast
from fusion.ir.evaluate import Evaluator
from fusion.ir.extern import EXTERN_OPS
from fusion.ir.graph import topological
from fusion.ir.ops import OPS, Promotion, convert
from fusion.ir.primitives import cast
from fusion.ir.scalar import as_index, constant
from fusion.ir.tensor import ExternCall, ExternMatmul, Matmul, Pointwise, Reduce, Scan, Scatter, producer
from fusion.scheduler.partition.dispatch import allows_tf32

_WIDE_TOLERANCE = 2e-6
_NARROW_TOLERANCE = 2**-7
"""For narrow floats. nvFuser allows Half this much too, as a reference may round after each op."""
_MOST_TOLERANCE = 0.25
"""The largest relative tolerance, which is one ulp of E5M2."""
_LARGEST_PART = 4
"""The size allowed for in one rank's part of a sum, as a multiple of the median size of the totals."""
_LONG_ROW = 16
"""A row with at least this many elements is also judged by its own largest element."""
_WIDE_ROUNDINGS = 16
"""The error of one op in FP32 or FP64, in units of its last place. Fast math functions need several."""
_TENSOR_CORE_ERROR = 2**-11
"""The relative error of an operand in TF32, and about that of a sum of FP8 products."""
_EXACT_OPS = ("neg", "abs", "minimum", "maximum", "where")


def allowance(reference: torch.Tensor, terms: int, epsilon: float, *, is_sharded: bool) -> torch.Tensor:
    """The error allowed in each element of a sum of this many terms, rounded to a type with this `epsilon`.

    Each rank of a sharded sum rounds its own part, and the parts may be large where their total is small.
    """
    relative = _WIDE_TOLERANCE * math.sqrt(terms + 1)
    if epsilon > torch.finfo(torch.float32).eps:
        relative = max(relative, _NARROW_TOLERANCE, min(2 * epsilon, _MOST_TOLERANCE))
    sizes, stored = widened(reference).abs().nan_to_num(0, 0), torch.finfo(reference.dtype)
    # An outlier cannot inflate a median, but a mask's fill value can be the median, so the other values count too.
    nonzero = sizes[sizes > 0]
    median = nonzero.median()
    scale = median.minimum(nonzero[nonzero != median].median()).nan_to_num(0)
    # Large rows must not hide an error in a small one.
    if sizes.dim() and sizes.size(-1) >= _LONG_ROW:
        scale = scale.minimum(sizes.amax(-1, keepdim=True))
    # Fast math flushes FP32's subnormals, which are BF16's too.
    underflow = max(stored.tiny * stored.eps, min(stored.tiny, torch.finfo(torch.float32).tiny))
    of_parts = _LARGEST_PART * min(relative, _NARROW_TOLERANCE) if is_sharded and terms else 0
    return relative * sizes + (relative / 2 + of_parts) * scale + underflow


def widened(x: torch.Tensor) -> torch.Tensor:
    return x.float() if x.is_floating_point() and x.itemsize < 4 else x


def terms_added(result: Tensor, sizes: Evaluator) -> int:
    """The most terms that go into one element, along any path of sums and matmuls."""
    terms: dict[Tensor, int] = {}
    for x in topological([result]):
        terms[x] = _own_terms(x, sizes) + max((terms[operand] for operand in x.tensors), default=0)
    return terms[result]


def coarsest_epsilon(result: Tensor) -> float:
    """The epsilon of the narrowest float that is computed on the way to `result`."""
    return max((_epsilon(x.dtype) for x in topological([result]) if _rounds(x)), default=0.0)


def perturbed(graph: Graph, sizes: Evaluator, sample: int, *, as_in_eager: bool) -> Graph:
    """The graph with a random error in each inexact value. Each `sample` has other errors.

    With `as_in_eager`, the errors are those of a reference that may skip a rounding to a narrow float, or may round
    after each op on 16-bit floats that leads to a narrow result.
    """
    originals, seeds = iter(graph.nodes), random.Random(sample)
    eager_errors = _eager_errors(graph) if as_in_eager else {}

    def noisy(x: Tensor, error: float, *, least: float = 0.0, mixes_rows: bool = False) -> Tensor:
        options = (
            constant(error, DataType.Double),
            constant(least, DataType.Double),
            constant(mixes_rows, DataType.Bool),
        )
        return ExternCall((x, *options, as_index(seeds.getrandbits(31))), x.shape, x.dtype, "perturb")

    def rule(x: Tensor) -> Tensor:
        if _needs_exact_operands(original := next(originals)):
            return original
        if not _rounds(x):
            return x
        if isinstance(x, Pointwise) and x.op == "cast":
            # Both sides make this rounding, but a tiny difference before it can tip it either way.
            error = _epsilon(x.dtype) / 2 if as_in_eager else min(_epsilon(x.dtype), _NARROW_TOLERANCE) / 2
            wide = cast(x.source, x.source.dtype.compute_type)
            return cast(noisy(wide, error, least=torch.finfo(x.dtype.torch_dtype).tiny), x.dtype)
        terms, is_matmul = _own_terms(x, sizes), isinstance(x, ExternMatmul | Matmul)
        error = _epsilon(x.dtype.compute_type) * (_WIDE_ROUNDINGS + math.sqrt(terms))
        if is_matmul and (x.source.dtype.itemsize == 1 or (x.source.dtype is DataType.Float and allows_tf32())):
            error = max(error, _TENSOR_CORE_ERROR)
        if terms and x.source.dtype is x.dtype.compute_type:  # The error of a sum follows its terms, which may cancel.
            x = replace(x, operands=(noisy(x.source, error), *x.operands[1:]))
        error = max(error, _epsilon(x.dtype) / 2, eager_errors.get(original, 0.0))
        return noisy(x, error, mixes_rows=isinstance(producer(x), Matmul | ExternCall))

    return graph.rewritten(rule)


def _perturb(x: torch.Tensor, error: float, least: float, mixes_rows: bool, seed: int) -> torch.Tensor:
    """Moves each element up or down by `error` times its size, which counts as no less than `least`.

    With `mixes_rows`, the mean size in the element's row is added, as the terms of a matmul are about that large.
    """
    generator = torch.Generator(x.device).manual_seed(seed)
    signs = torch.randint(2, x.shape, generator=generator, device=x.device, dtype=torch.int8) * 2 - 1
    sizes = widened(x).abs().nan_to_num(0, 0).clamp(min=least)
    if mixes_rows:
        sizes += sizes.mean(-1, keepdim=True)
    return convert(widened(x) + signs * sizes * error, DataType.from_torch(x.dtype))


EXTERN_OPS["perturb"] = _perturb


def _eager_errors(graph: Graph) -> dict[Tensor, float]:
    """The rounding error of each value that leads to a narrow result, in the type that eager PyTorch would give it."""
    errors: dict[Tensor, float] = {}
    for x in topological(output.value for output in graph.outputs if output.value.dtype.is_narrow):
        floats = [errors[each] for each in x.tensors if each in errors]
        if x.dtype.is_narrow:
            errors[x] = min(_epsilon(x.dtype), _NARROW_TOLERANCE) / 2
        elif x.dtype.kind is Kind.FLOAT and (floats or not x.operands):
            errors[x] = min(floats, default=0.0)
    return errors


def _rounds(x: Tensor) -> bool:
    """Whether it is a float that right implementations may compute differently from the same operands."""
    if x.dtype.kind is not Kind.FLOAT:
        return False
    match x:
        case Pointwise(op="cast"):
            return x.source.dtype.kind is Kind.FLOAT and not is_exact_cast(x.source.dtype, x.dtype)
        case Pointwise():
            return OPS[x.op].continuous and x.op not in _EXACT_OPS
        case Reduce() | Scan():
            return x.op in ("sum", "prod")
    return isinstance(producer(x), Matmul | ExternCall) or (isinstance(x, Scatter) and x.op in ("sum", "prod"))


def _needs_exact_operands(x: Tensor) -> bool:
    """True if `x` turns floats into bits or integers, where a small error could change the result entirely."""
    if isinstance(x, Pointwise) and x.op != "cast":
        return OPS[x.op].promote is Promotion.REINTERPRET
    return isinstance(x, Pointwise) and x.dtype.kind is Kind.INTEGER


def _own_terms(x: Tensor, sizes: Evaluator) -> int:
    """The number of terms that `x` itself sums into each element."""
    if isinstance(x, Reduce) and _rounds(x):
        return int(math.prod(sizes(x.source.shape[dim]) for dim in x.dims))
    if isinstance(x, Scan | Matmul | ExternCall) and _rounds(x) and x.source.rank:
        return int(sizes(x.source.shape[x.dim if isinstance(x, Scan) else -1]))
    return 0


def _epsilon(dtype: DataType) -> float:
    return torch.finfo(dtype.torch_dtype).eps
