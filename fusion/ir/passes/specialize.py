"""Specialises a graph for a class of calls.

A declared graph knows little of its sizes. Specialising it for one call settles everything that decides the generated
code, and nothing more: which extents are 0 or 1, which are equal, what divides them, and how each input lies in memory.
Calls that agree on these are in one *class*: they have the same key, and share their kernels.
"""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from networkx.utils import UnionFind

from fusion.ir import primitives
from fusion.ir.arithmetic import Rewriter, rebuild, symbols
from fusion.ir.binding import is_host_scalar
from fusion.ir.dtypes import DataType
from fusion.ir.evaluate import Evaluator
from fusion.ir.graph import Graph
from fusion.ir.index import bounds, known_divisor, product, terms
from fusion.ir.layout import VECTOR_BYTES, order_of_strides
from fusion.ir.scalar import ONE, ZERO, Scalar, as_index, find, symbol
from fusion.ir.tensor import Broadcast, ExternMatmul, Input, Matmul, Operand, Search, Tensor

CONSTANT_LENGTHS = 2
"""How many values of a row length are compiled in as constants. Any further one becomes a kernel argument."""
PROBES_IN_CLASS = 4
"""A search among a symbolic number of boundaries takes a multiple of this many probes, so that sizes share kernels."""


def given_stride(position: int, dim: int) -> Scalar:
    """The symbol that stands for a stride of an argument, which a declared graph has no name for."""
    return symbol(f"argument{position}.stride{dim}", low=0)


class Specializer:
    """What all the specialisations of one graph share, including the row lengths that it has made constant."""

    def __init__(
        self, graph: Graph, *, batch_invariant: bool = False, few_kernels: bool = False, fixes_lengths: bool = True
    ) -> None:
        self.graph = graph
        # A constant length is reduced in another order, so a row's bits would depend on which lengths came before.
        self.fixes_lengths = fixes_lengths and not (batch_invariant or few_kernels)
        self.few_kernels = few_kernels
        """Whether symbolic extents always stay symbolic, with nothing assumed of their alignment."""
        self.inputs = {position: each for position, each in enumerate(graph.inputs) if isinstance(each, Input)}
        self.matmuls = [each for each in graph.nodes if isinstance(each, ExternMatmul | Matmul)]
        self.searches = [each for each in graph.nodes if isinstance(each, Search)]
        starts = (scalar for each in graph.nodes for scalar in each.scalars if scalar.dtype is DataType.Index)
        self.sizes = tuple(dict.fromkeys([*(extent for each in graph.nodes for extent in each.shape), *starts]))
        self.representative = _unify(graph, self.sizes)
        self.forced, self.factors = _solve_products(graph, self.representative)
        self.batch_invariant = batch_invariant
        self.batch = self._leading_symbols() if batch_invariant and not few_kernels else set()
        """The extents of which nothing is assumed, not even that they exceed 1, so that one kernel serves any batch."""
        self.constant_lengths: dict[Scalar, set[int]] = {}

    def _leading_symbols(self) -> set[Scalar]:
        """The extents that may count rows: each input's first two, as in a batch of sequences, but never its last."""
        leading = (extent for each in self.inputs.values() for extent in each.shape[:-1][:2])
        return {x for extent in leading if (x := self.representative.get(extent, extent)).op == "symbol"}

    def shaping_inputs(self) -> set[int]:
        """The positions of the scalar inputs that a size or a check depends on."""
        used = {found for x in (*self.sizes, *(check.condition for check in self.graph.checks)) for found in symbols(x)}
        return {position for position, each in enumerate(self.graph.inputs) if each in used}


def _unify(graph: Graph, sizes: Sequence[Scalar]) -> dict[Scalar, Scalar]:
    """Maps each size that a check makes equal to others to the simplest of them."""
    equal: UnionFind[Scalar] = UnionFind()
    for check in graph.checks:
        if check.condition.op == "eq" and check.condition.args[0].dtype is DataType.Index:
            equal.union(*check.condition.args)
    first_use = {size: number for number, size in enumerate(sizes)}
    representative = {}
    for group in equal.to_sets():
        best = min(group, key=lambda x: (not x.is_constant, x.op != "symbol", first_use.get(x, math.inf), x.digest))
        if best.op in ("const", "symbol"):
            representative.update(dict.fromkeys(group, best))
    return representative


def _solve_products(graph: Graph, representative: dict[Scalar, Scalar]) -> tuple[set[Scalar], dict[Scalar, Scalar]]:
    """Finds the extents that reshapes force to a few values, and those that reshapes make products of other extents.

    Without this, the two sides of a reshape would seem to have different numbers of elements, and could not fuse.
    """
    forced: set[Scalar] = set()
    factors: dict[Scalar, Scalar] = {}
    plainest = Rewriter({size: best for size, best in representative.items() if size.op == "symbol"})
    for check in graph.checks:
        if check.condition.op != "eq" or check.condition.args[0].dtype is not DataType.Index:
            continue
        sides = [list(terms(plainest(side)).items()) for side in check.condition.args]
        if any(len(side) != 1 or any(atom.op != "symbol" for atom in side[0][0]) for side in sides):
            continue
        for ((ours, our_factor),), ((theirs, their_factor),) in (sides, sides[::-1]):
            own, other = (list((Counter(a) - Counter(b)).elements()) for a, b in ((ours, theirs), (theirs, ours)))
            if not other:
                forced.update(own)
            elif len(own) == 1 and their_factor % our_factor == 0 and not factors.keys() & {*own, *other}:
                factors[own[0]] = product(other) * (their_factor // our_factor)
    return forced, factors


class Specialization:
    """The class of one call, and the graph for that class. The constructor binds the new symbols in `evaluate`."""

    def __init__(self, specializer: Specializer, arguments: Sequence[Any], evaluate: Evaluator, on_host: bool) -> None:
        self._owner, self.declared = specializer, specializer.graph
        self.definitions: dict[Scalar, Scalar] = {}
        """What each new symbol stands for, in terms of earlier ones, declared symbols and `given_stride`."""
        self.divisors: dict[Scalar, int] = {}
        """For each new symbol, the number whose common divisor with it the class records."""
        self._evaluate = evaluate
        self._alignment = 1 if specializer.few_kernels else VECTOR_BYTES
        self._symbols: dict[Scalar, Scalar] = {}
        self._row_lengths: set[Scalar] = set()
        self._single_blocks: set[Scalar] = set()
        self._wanted_divisor: dict[Scalar, int] = {}
        self._study_layouts(arguments)

        self._sizes = {size: self._size(size) for size in specializer.sizes}
        targets = {output.target for output in specializer.graph.outputs}
        self._inputs: dict[Operand, Operand] = {}
        for position, declared in specializer.inputs.items():
            given = arguments[position]
            if is_host_scalar(given) and not on_host:
                if position in targets:
                    raise RuntimeError(f"input {position} is on the CPU, but it is written in place on a CUDA device")
                self._inputs[declared] = by_value = symbol(f"in{position}", declared.dtype)
                evaluate.bind(by_value, given.item())
            else:
                self._inputs[declared] = self._input(position, declared, given)
        layouts = ((x.operands, x.order, x.misalignment) if isinstance(x, Input) else x for x in self._inputs.values())
        self.key: Hashable = (*self._sizes.values(), *layouts, *map(self._probes, self.searched_lengths()))

    def graph(self) -> Graph:
        """The specialised graph. Its checks have passed, so it has none."""
        values, declared = self.values, self._owner.graph
        outputs = (replace(output, value=values[output.value]) for output in declared.outputs)
        return Graph(tuple(self._inputs.get(each, each) for each in declared.inputs), tuple(outputs))

    def extent(self, declared: Scalar) -> Scalar:
        """What an extent of the declared graph has become."""
        return self._sizes[declared]

    def searched_lengths(self) -> Iterator[Scalar]:
        """The number of boundaries of each binary search."""
        return (self._sizes[each.source.shape[-1]] for each in self._owner.searches)

    def equalities(self) -> Iterator[tuple[Scalar, Scalar]]:
        """Each size of the declared graph and each stride that places elements, with what the class takes it for."""
        yield from self._sizes.items()
        for position, declared in self._owner.inputs.items():
            if isinstance(x := self._inputs[declared], Input) and ZERO not in x.shape:
                dims = (dim for dim, extent in enumerate(x.shape) if extent is not ONE)
                yield from ((given_stride(position, dim), x.scalars[dim]) for dim in dims)

    @functools.cached_property
    def values(self) -> dict[Tensor, Tensor]:
        """What each value of the declared graph has become."""
        in_scalars = Rewriter({size: fixed for size, fixed in self._sizes.items() if size.op == "symbol"})

        def fit(x: Tensor) -> Tensor:
            if (given := self._inputs.get(x)) is not None:
                return given if isinstance(given, Tensor) else primitives.full((), given)
            operands = (
                each if isinstance(each, Tensor) else self._sizes.get(each) or in_scalars(each) for each in x.operands
            )
            x = replace(x, operands=tuple(operands), shape=tuple(self._sizes[extent] for extent in x.shape))
            return replace(x, probes=self._probes(x.source.shape[-1])) if isinstance(x, Search) else x

        return self._owner.graph.mapping(fit)

    def _probes(self, length: Scalar) -> int:
        """The steps of a binary search among `length` boundaries, where that is a specialised extent."""
        bits: int = self._evaluate(length).bit_length()
        return bits if length.is_constant else bits + -bits % PROBES_IN_CLASS

    def _study_layouts(self, arguments: Sequence[Any]) -> None:
        """Finds the row lengths, and the extents whose divisibility decides if vectors are aligned."""
        scattered = {position for position, declared in self._owner.inputs.items() if declared.scattered}
        for position, declared in self._owner.inputs.items():
            order = () if position in scattered else self._order(declared, arguments[position])
            inner = self._inner_extents(declared.shape[dim] for dim in order)
            self._row_lengths.update(inner[-1:], inner[1:])
        for result in self._owner.matmuls:
            self._row_lengths.update(self._inner_extents(result.shape)[-1:])
        for output in self._owner.graph.outputs:
            self._inner_extents(() if output.target in scattered else output.value.shape)
        plainest, inner_extents = self._owner.representative.get, set(self._wanted_divisor)
        for quotient in find("//", self._owner.sizes):
            x, divisor = (plainest(arg, arg) for arg in quotient.args)
            # The quotient will be the constant 1, and the two sides of a reshape must still agree.
            if divisor.is_constant and self._evaluate(x) == divisor.value:
                self._single_blocks.add(x)
            if self._owner.few_kernels and () in terms(x):
                continue  # A count of blocks that is rounded up suits any length.
            # Where a whole tensor is cut into blocks, its inner extents hold whole blocks, and its batch need not.
            for size in {x, *inner_extents.intersection(plainest(each, each) for each in symbols(x))}:
                self._want(size, known_divisor(divisor) or 1)
        for size, factors in self._owner.factors.items():
            for factor in symbols(factors):
                self._want(factor, self._wanted_divisor.get(size, 1))

    def _order(self, declared: Input, given: torch.Tensor) -> tuple[int, ...]:
        """The memory order of an argument. A batch dim of size 1 counts only if the rows are not contiguous."""
        telling = given.dim() and given.stride(-1) != 1
        sizes = [2 if telling and self._is_batch(extent) else size for extent, size in zip(declared.shape, given.shape)]
        return order_of_strides(sizes, given.stride())

    def _is_batch(self, size: Scalar) -> bool:
        """Whether `size` is a batch extent that `batch_invariant` keeps symbolic in this call."""
        batch, plainest = self._owner.batch, self._owner.representative.get
        if not batch or size in self._stretched or not self._evaluate(size):
            return False
        factors = size.args if size.op == "product" else (size,)
        return all(plainest(factor, factor) in batch for factor in factors)

    @functools.cached_property
    def _stretched(self) -> set[Scalar]:
        """The extents that this call broadcasts to a different size."""
        broadcasts = (x for x in self._owner.graph.nodes if isinstance(x, Broadcast))
        pairs = ((extent, x.shape[dim]) for x in broadcasts for extent, dim in zip(x.source.shape, x.dims))
        return {extent for extent, result in pairs if self._evaluate(extent) != self._evaluate(result)}

    def _inner_extents(self, extents: Iterable[Scalar]) -> list[Scalar]:
        """The extents above 1, without the outermost. It notes which divisor of each would keep vectors aligned."""
        real = [x for x in extents if self._evaluate(x) > 1 or self._is_batch(x)]
        inner = [self._owner.representative.get(x, x) for x in real[1:]]
        stride = 1
        for extent in reversed(inner):
            self._want(extent, self._alignment // math.gcd(VECTOR_BYTES, stride) or 1)
            stride *= self._evaluate(extent)
        return inner

    def _want(self, size: Scalar, divisor: int) -> None:
        """Notes that the class should record whether `divisor` divides `size`."""
        self._wanted_divisor[size] = math.lcm(self._wanted_divisor.get(size, 1), divisor)

    def _size(self, size: Scalar) -> Scalar:
        """Specialises an extent or a start, to a constant, a symbol, or a product or exact quotient of symbols."""
        size = self._owner.representative.get(size, size)
        value = self._evaluate(size)
        if size.is_constant or size in self._owner.forced:
            return as_index(value)
        if self._is_batch(size):
            return self._batch_size(size, value)
        if value in (0, 1) or (size.op == "symbol" and size in self._single_blocks):
            return as_index(value)
        if size.op == "symbol":
            return self._length(size, value)
        if size.op in ("min", "max", "where"):
            return self._size(next(arg for arg in size.args[-2:] if self._evaluate(arg) == value))
        if size.op not in ("sum", "product", "//", "%"):
            return self._run_time_size(size, value)
        resolved = rebuild(size, tuple(map(self._size, size.args)))
        inexact = [x for x in find("//", [resolved]) if not x.args[1].is_constant or x * x.args[1] is not x.args[0]]
        single_term = resolved.op != "%" and (resolved.op != "sum" or len(resolved.args) == 1)
        if resolved.is_constant or (single_term and not inexact and bounds(resolved)[0] >= 0):
            return resolved
        # A padded extent must stay a multiple of its count of blocks, or a reshape into those could not fuse.
        if (unit := math.gcd(*terms(resolved).values())) > 1 and (count := size // unit) in self._owner.sizes:
            return self._size(count) * unit
        return self._symbol(resolved, value, math.lcm(self._alignment, known_divisor(resolved)))

    def _batch_size(self, size: Scalar, value: int) -> Scalar:
        if size.op == "product":
            return product(map(self._size, size.args))
        made = symbol(size.name, low=1)
        self._evaluate.bind(made, value)
        self.definitions[made] = size
        return made

    def _length(self, size: Scalar, value: int) -> Scalar:
        # The factors that the two sides of its check share may be zero, and then the check says nothing.
        if (factors := self._owner.factors.get(size)) is not None and self._evaluate(factors) == value:
            return Rewriter({each: self._size(each) for each in symbols(factors)})(factors)
        if size in self._row_lengths and self._is_constant(size, value):
            return as_index(value)
        return self._symbol(size, value, self._wanted_divisor.get(size, 1), size.name)

    def _run_time_size(self, size: Scalar, value: int) -> Scalar:
        """Specialises a size that comes from a scalar input.

        If it equals an input's extent, it is taken to be that extent.
        """
        for declared in self._owner.inputs.values():
            for extent in declared.shape:
                if self._evaluate(extent) == value:
                    return self._size(extent)
        return as_index(value) if self._is_constant(size, value) else self._symbol(size, value, self._alignment)

    def _is_constant(self, size: Scalar, value: int) -> bool:
        """Whether to compile `value` in, which is so for the first `CONSTANT_LENGTHS` values that a size takes."""
        if not self._owner.fixes_lengths:
            return False
        seen = self._owner.constant_lengths.setdefault(size, set())
        if len(seen) < CONSTANT_LENGTHS:
            seen.add(value)
        return value in seen

    def _symbol(self, identity: Scalar, value: int, wanted_divisor: int, name: str | None = None) -> Scalar:
        if identity not in self._symbols:
            divisor = math.gcd(value, wanted_divisor)
            made = symbol(name or f"size{len(self._symbols)}", low=min(abs(value), 2), multiple_of=divisor)
            self._evaluate.bind(made, abs(value))
            self._symbols[identity] = made if value > 0 else -made
            self.definitions[made], self.divisors[made] = identity if value > 0 else -identity, wanted_divisor
        return self._symbols[identity]

    def _input(self, position: int, declared: Input, given: torch.Tensor) -> Input:
        """The specialised input, with each stride as 0, 1, a dense stride or a new symbol."""
        shape = tuple(self._sizes[extent] for extent in declared.shape)
        order = self._order(declared, given)
        strides, dense = [ZERO] * declared.rank, ONE
        for dim in reversed(order):
            stride = given.stride(dim)
            if given.size(dim) == 1 and shape[dim] is not ONE and dense is not ONE:
                strides[dim], dense = dense, dense * shape[dim]
            elif shape[dim] is not ONE and stride and given.numel():
                if stride == 1 or (stride == self._evaluate(dense) and (dense.is_constant or not declared.scattered)):
                    strides[dim] = ONE if stride == 1 else dense
                else:
                    divisor, name = 1 if declared.scattered else VECTOR_BYTES, f"in{position}.stride{dim}"
                    strides[dim] = self._symbol(given_stride(position, dim), stride, divisor, name)
                dense = strides[dim] * shape[dim]
        misalignment = given.data_ptr() % VECTOR_BYTES // given.element_size() if given.numel() > 1 else 0
        specialized = Input(tuple(strides), shape, declared.dtype, order, misalignment=misalignment)
        return replace(specialized, donated=declared.donated, steady=declared.steady)
