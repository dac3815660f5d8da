"""Turns a sum of products into one call, which a GEMM kernel runs as one matmul with a longer K.

Examples are LoRA's `x @ W + s * (h @ B)`, and the gradient `dq @ Wq + dk @ Wk + dv @ Wv` of an input that several
linear layers read. The terms then never go through memory. Differences stay apart, so that `x @ w - x @ w` is zero.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch.fx import Node

from fusion.frontend.dynamo.matmuls.editor import Editor, is_within_reach
from fusion.frontend.dynamo.matmuls.matrices import (
    RESHAPES,
    Product,
    are_equal,
    as_product,
    constant_factor,
    elements,
    have_one_layout,
    is_column_major,
)
from fusion.frontend.dynamo.nodes import example, first, operand
from fusion.frontend.dynamo.ops.table import aten
from fusion.frontend.dynamo.passes.pinning import is_pinned, mark_pinned
from fusion.ir.extern.matmuls import matmul_sum

MAX_TERMS = 8
MAX_DEPTH = 16
"""The most levels of a tree of additions that are looked at, so that a long sum takes linear time."""
SKINNY = 8
"""A term is skinny if its operands together are smaller than its result, and its K is this many times shorter than the
longest. Copying those operands costs next to nothing."""


class _Term(NamedTuple):
    product: Product
    factor: float = 1.0
    reshape: Node | None = None
    """The last view between the product and the sum, which gives the sum's shape."""


def join_sums(editor: Editor) -> None:
    sums = [
        node
        for node in editor.graph.find_nodes(op="call_function", target=aten.add.Tensor)
        if _is_sum(node) and elements(node) >= editor.least_elements and _count_terms(node) > 1
    ]
    if sums:
        mark_pinned(editor.graph)
    for root in sorted(sums, reverse=True):
        if root.users and not is_pinned(root):
            _join(editor, root)


def _join(editor: Editor, root: Node) -> None:
    """Replaces a tree of additions by the sum of the products that suit its longest one, plus its other summands."""
    summands = [(each, _terms(each)) for each in _summands(root)]
    near = [(each, terms) for each, terms in summands if terms and all(_is_near(x, root) for x in terms)]
    if not near:
        return
    longest = max((term for _, terms in near for term in terms), key=lambda term: term.product.k)
    taken = {each: terms for each, terms in near if all(_suits(term, longest.product) for term in terms)}
    terms = sorted((term for terms in taken.values() for term in terms), key=lambda term: term.product.node)
    biases = [term.product.bias for term in terms if term.product.bias is not None]
    if not 1 < len(terms) <= MAX_TERMS or len(biases) > 1 or longest not in terms:
        return
    with editor.graph.inserting_before(root):
        total = editor.call(matmul_sum, *_operands(editor, terms, longest.product), *biases)
        if longest.reshape is not None:
            total = editor.call(aten._unsafe_view.default, total, longest.reshape.args[1])
        if example(total).dtype is not example(root).dtype:
            total = editor.call(aten._to_copy.default, total, dtype=example(root).dtype)
        for each in (each for each, _ in summands if each not in taken):
            total = editor.call(aten.add.Tensor, total, each)
    editor.replace(root, total)


def _operands(editor: Editor, terms: Sequence[_Term], longest: Product) -> Iterator[Node]:
    """The matrices of each term. All skinny terms become one, in the memory order of the longest."""
    skinny = []
    for product, factor, _ in terms:
        pair = [product.a, product.b]
        if not _is_skinny(product, longest):
            yield from pair
            continue
        if factor != 1:
            smaller = 0 if elements(product.a) < elements(product.b) else 1
            pair[smaller] = editor.call(aten.mul.Tensor, pair[smaller], factor)
        skinny.append(pair)
    if skinny:
        lefts, rights = zip(*skinny, strict=True)
        yield editor.joined(lefts, 1, column_major=is_column_major(longest.a))
        yield editor.joined(rights, 0, column_major=is_column_major(longest.b))


def _summands(root: Node) -> Iterator[Node]:
    """The leaves of a tree of additions, from left to right.

    An addition that is out of reach is a leaf. Moving it to the root would hold all its operands until then.
    """

    def leaves(node: Node, depth: int) -> Iterator[Node]:
        for each in (first(node), operand(node, 1)):
            is_inner = depth < MAX_DEPTH and _is_private(each) and _is_sum(each) and is_within_reach(each, root)
            yield from leaves(each, depth + 1) if is_inner else (each,)

    return leaves(root, 1)


def _terms(node: Node, depth: int = 0) -> list[_Term]:
    """The products that a summand adds up, or none if it is anything more than those."""
    if depth == MAX_DEPTH or not _is_private(node):
        return []
    if (product := as_product(node)) is not None:
        return [_Term(product)]
    if _is_sum(node):
        left, right = (_terms(each, depth + 1) for each in (first(node), operand(node, 1)))
        return left + right if left and right else []
    if node.target in RESHAPES:
        return [term._replace(reshape=node) for term in _terms(first(node), depth + 1)]
    if (factor := constant_factor(node)) is not None:
        return [term._replace(factor=term.factor * factor) for term in _terms(first(node), depth + 1)]
    return _terms(first(node), depth + 1) if _widens(node) else []


def _count_terms(root: Node) -> int:
    return sum(len(_terms(each)) for each in _summands(root))


def _is_sum(node: Node) -> bool:
    if node.target is not aten.add.Tensor or node.kwargs or not all(isinstance(each, Node) for each in node.args):
        return False
    are_tensors = all(isinstance(example(each), torch.Tensor) for each in node.all_input_nodes)
    return are_tensors and all(have_one_layout(each, node) for each in node.all_input_nodes)


def _is_private(node: Node) -> bool:
    """Whether only one operand of one node is this value, and its rounding may be skipped."""
    return len(node.users) == 1 and next(iter(node.users)).args.count(node) == 1 and not is_pinned(node)


def _widens(node: Node) -> bool:
    """Whether the node casts BF16 to FP32, as autocast does with each gradient. FP16 lacks the range for their sum."""
    if node.target is not aten._to_copy.default:
        return False
    narrow, wide = example(first(node)), example(node)
    is_plain = narrow.device == wide.device and are_equal(narrow.stride(), wide.stride())
    return is_plain and (narrow.dtype, wide.dtype) == (torch.bfloat16, torch.float32)


def _is_near(term: _Term, root: Node) -> bool:
    return is_within_reach(term.product.node, root)


def _suits(term: _Term, longest: Product) -> bool:
    """Whether a term can share the longest one's accumulator and stages. Only BF16 has the range to take a factor."""
    product = term.product
    if not have_one_layout(product.node, longest.node):
        return False
    if _is_skinny(product, longest):
        return term.factor == 1 or (example(product.node).dtype is torch.bfloat16 and product.bias is None)
    sides = (product.a, longest.a), (product.b, longest.b)
    return term.factor == 1 and all(is_column_major(own) == is_column_major(other) for own, other in sides)


def _is_skinny(product: Product, longest: Product) -> bool:
    return SKINNY * product.k <= longest.k and elements(product.a) + elements(product.b) < elements(product.node)
