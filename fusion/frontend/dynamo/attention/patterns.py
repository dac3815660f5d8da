"""Finds the nodes of `softmax(f(q @ k.mT)) @ v` in Dynamo's graph, starting from the softmax."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import fx

from fusion.frontend.dynamo.attention.contractions import MATMULS
from fusion.frontend.dynamo.attention.elementwise import is_cast, is_step, plain_name
from fusion.frontend.dynamo.attention.examples import Mismatch, is_tensor, name_of, named, same, static, value_of
from fusion.frontend.dynamo.tracing.identities import is_dropout, is_idle_dropout

_REGROUPINGS = ("view", "reshape", "flatten", "unflatten")
_SHAPE_QUERIES = ("size", "shape", "dim", "numel")


@dataclass
class Softmax:
    """A softmax over keys, and all that lies between it and the matmul with the values."""

    node: fx.Node
    scores: fx.Node
    """The modified scores, from before a sink is appended or the maximum is subtracted."""
    sink: fx.Node | None = None
    """A score for each query that takes part in the softmax, and has no value."""
    dropout: float = 0.0
    before: list[fx.Node] = field(default_factory=list)
    """The nodes between `scores` and the softmax."""
    after: list[fx.Node] = field(default_factory=list)
    """The nodes after the softmax, up to the weights that multiply the values."""

    @staticmethod
    def of(node: fx.Node) -> Softmax:
        given = named(node, "input", dim=None)
        if not is_tensor(node) or value_of(node).dim() < 2 or not _is_last(given["dim"], node):
            raise Mismatch
        found = Softmax(node, given["input"])
        found._skip_maximum()
        found._take_sink()
        return found

    @property
    def weights(self) -> fx.Node:
        return self.after[-1] if self.after else self.node

    def follow_weights(self) -> fx.Node:
        """Fills in what comes after the softmax, and returns the matmul."""
        has_sink = self.sink is not None
        while len(users := readers(self.weights)) == 1:
            (user,) = users
            if name_of(user) in MATMULS and not has_sink:
                return user
            if user.args[:1] != (self.weights,):
                break
            if has_sink and self._drops_sink(user):
                has_sink = False
            elif is_dropout(user) and not self.dropout:
                self.dropout = 0.0 if is_idle_dropout(user) else static(named(user, "input", p=0.5)["p"])
            elif not (is_cast(user) or is_regrouping(user)):
                break
            self.after.append(user)
        raise Mismatch("its weights are used for more than the product with the values")

    def _skip_maximum(self) -> None:
        """Subtracting each row's maximum changes neither a softmax nor its gradient."""
        difference = self.scores
        if name_of(difference) != "sub" or difference.kwargs or not all(map(is_tensor, difference.args)):
            return
        operands: Any = difference.args
        source, *steps = operands
        while name_of(steps[-1]) in ("detach", "values") or (
            name_of(steps[-1]) == "getitem" and steps[-1].args[1] == 0
        ):
            steps.append(steps[-1].args[0])
        if name_of(steps[-1]) in ("max", "amax"):
            given = named(steps[-1], "input", dim=None, keepdim=False)
            if given["input"] is source and _is_last(given["dim"], source) and given["keepdim"] is True:
                # Dynamo also picks the indices of a maximum, whether or not the program reads them.
                unused = [user for user in steps[-1].users if not user.users]
                self.scores, self.before = source, [difference, *steps, *unused]

    def _take_sink(self) -> None:
        if name_of(joined := self.scores) in ("cat", "concat", "concatenate"):
            given = named(joined, "tensors", dim=0)
            parts = given["tensors"]
            if len(parts) == 2 and _is_last(given["dim"], joined) and same(value_of(parts[1]).size(-1), 1):
                self.scores, self.sink = parts
                self.before.append(joined)

    def _drops_sink(self, node: fx.Node) -> bool:
        if name_of(node) != "getitem" or not isinstance(index := node.args[1], tuple):
            return False
        are_prefixes = all(
            x is Ellipsis or (isinstance(x, slice) and x.start in (None, 0) and x.step in (None, 1)) for x in index
        )
        return are_prefixes and same(value_of(node).shape, value_of(self.scores).shape)


def products_behind(scores: fx.Node) -> Iterator[fx.Node]:
    """The matmuls that the scores are an elementwise function of."""
    seen, frontier = {scores}, [scores]
    while frontier:
        node = frontier.pop()
        if name_of(node) in MATMULS:
            yield node
        elif is_step(node) or is_regrouping(node):
            operands = [x for x in node.all_input_nodes if is_tensor(x) and _has_same_rows(x, scores) and x not in seen]
            seen.update(operands)
            frontier += reversed(operands)


def steps_after(product: fx.Node, softmax: Softmax) -> list[fx.Node]:
    """The nodes of the score function, in order. Nothing else may read the scores."""
    ends, steps, frontier = {*softmax.before, softmax.node}, {product}, [product]
    while frontier:
        for user in {*readers(frontier.pop())} - ends - steps:
            fits = (is_step(user) or is_regrouping(user)) and _has_same_rows(user, product)
            if not fits or user > min(ends):
                raise Mismatch("its scores are used for more than an elementwise function and the softmax")
            steps.add(user)
            frontier.append(user)
    if any(user not in ends for node in softmax.before for user in readers(node)):
        raise Mismatch("its scores are used for more than an elementwise function and the softmax")
    if softmax.scores not in steps:
        raise Mismatch
    return sorted(steps - {product})


def is_scaling(node: fx.Node) -> bool:
    """Whether the node multiplies or divides its only tensor by a number."""
    name, tensors = plain_name(node), [is_tensor(x) for x in node.args]
    is_product = name in ("mul", "multiply") and sorted(tensors) == [False, True]
    return not node.kwargs and (is_product or (name in ("div", "divide", "truediv") and tensors == [True, False]))


def is_regrouping(node: fx.Node) -> bool:
    """Whether the node only splits or merges the dims before the queries, as code for `bmm` does."""
    if name_of(node) not in _REGROUPINGS or not is_tensor(node):
        return False
    source = node.all_input_nodes[0]
    return _has_same_rows(node, source) and value_of(node).dtype is value_of(source).dtype


def readers(node: fx.Node) -> list[fx.Node]:
    """The users that need a tensor's values."""
    return [user for user in node.users if name_of(user) not in _SHAPE_QUERIES and not _reads_only_type(user, node)]


def _reads_only_type(user: fx.Node, node: fx.Node) -> bool:
    return name_of(user) in ("to", "type_as") and user.args[0] is not node


def _has_same_rows(a: fx.Node, b: fx.Node) -> bool:
    return same(value_of(a).shape[-2:], value_of(b).shape[-2:]) and same(value_of(a).numel(), value_of(b).numel())


def _is_last(dim: Any, node: fx.Node) -> bool:
    return isinstance(dim, int) and dim in (-1, value_of(node).dim() - 1)
