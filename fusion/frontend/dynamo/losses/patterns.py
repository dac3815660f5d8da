"""Follows the logits of a linear layer through Dynamo's graph, to the loss and to all else that reads them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import fx

from fusion.frontend.dynamo.attention.effects import is_ever_written, is_in_place, may_be_written
from fusion.frontend.dynamo.attention.elementwise import is_cast, varies_with_sizes
from fusion.frontend.dynamo.attention.examples import Mismatch, is_tensor, name_of, named, same, value_of
from fusion.frontend.dynamo.attention.patterns import is_scaling, readers
from fusion.frontend.dynamo.attention.replacing import permutation
from fusion.frontend.dynamo.internals import is_expected_to_vary
from fusion.frontend.dynamo.losses.readers import Window
from fusion.frontend.dynamo.losses.softmax import Squash
from fusion.frontend.dynamo.nodes import SYMBOLIC, traced_value

RESHAPES = ("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "view_as", "reshape_as")
LINEAR_LAYERS = ("linear", "matmul", "mm")
_LOSS = {"weight": None, "size_average": None, "ignore_index": -100, "reduce": None, "reduction": "mean"}


@dataclass(frozen=True)
class Path:
    """What has been done to the logits on the way to some node. The classes are still its last dim."""

    squash: Squash = field(default_factory=Squash)
    window: Window = ()
    is_reshaped: bool = False
    is_normalised: bool = False
    """Whether it has been through `log_softmax`."""


@dataclass(frozen=True)
class Reader:
    """A node that needs only a few numbers of each row: a cross-entropy, a gather of one class, or a log-sum-exp."""

    node: fx.Node
    path: Path
    labels: fx.Node | None = None
    loss: dict[str, Any] | None = None
    """The settings of a cross-entropy."""

    @property
    def shape(self) -> tuple[int | None, ...]:
        """The shape of its result. A symbolic size is -1 after a reshape, and otherwise None."""
        unknown = -1 if self.path.is_reshaped else None
        return tuple(size if isinstance(size, int) else unknown for size in value_of(self.node).shape)


@dataclass
class LinearLoss:
    """A linear layer whose logits go to a loss."""

    linear: fx.Node
    x: fx.Node
    weight: fx.Node
    bias: fx.Node | None
    is_transposed: bool
    """Whether the weight is [features, classes]."""
    readers: list[Reader] = field(default_factory=list)
    steps: dict[fx.Node, Path] = field(default_factory=dict)
    """The linear layer, and the nodes between it and the readers."""
    others: list[tuple[fx.Node, Path]] = field(default_factory=list)
    """The nodes that need the logits themselves, such as the graph's output."""
    numbers: list[Any] = field(default_factory=list)
    """The arguments that were taken for constants. They need guards if the loss is fused."""

    @staticmethod
    def of(node: fx.Node) -> LinearLoss:
        """Raises `Mismatch`, with a reason if there is a loss that cannot be fused."""
        is_linear = name_of(node) == "linear"
        given = named(node, "input", "weight", bias=None) if is_linear else named(node, "input", "other", "out_dtype")
        x, weight = given.pop("input", None), given.pop("weight" if is_linear else "other", None)
        bias = given.pop("bias", None)
        if given or not (is_tensor(x) and is_tensor(weight) and value_of(node).is_floating_point()):
            raise Mismatch
        if value_of(x).dim() < 2 or value_of(weight).dim() != 2:
            raise Mismatch
        found = LinearLoss(node, x, weight, bias, is_transposed=not is_linear)
        found._follow(node, Path())
        found._check()
        return found

    @property
    def operands(self) -> list[fx.Node]:
        return [each for each in (self.x, self.weight, self.bias) if each is not None]

    @property
    def labelled(self) -> Reader:
        return next(each for each in self.readers if each.labels is not None)

    def _follow(self, node: fx.Node, path: Path) -> None:
        self.steps[node] = path
        for user in readers(node):
            if (reader := _reader(user, node, path, self._constant)) is not None:
                self.readers.append(reader)
            elif (further := self._step(user, node, path)) is not None:
                self._follow(user, further)
            else:
                self.others.append((user, path))

    def _step(self, node: fx.Node, source: fx.Node, path: Path) -> Path | None:
        if not is_tensor(node) or "out" in node.kwargs:
            return None
        name, new, old = name_of(node), value_of(node), value_of(source)
        if is_scaling(node) and not path.is_normalised:
            number = self._constant(next(x for x in node.args if x is not source))
            if not number or is_in_place(node):
                return None
            return replace(path, squash=path.squash.times(number if name.startswith("mul") else 1 / number))
        if node.args[:1] != (source,) or not new.dim() or not same(new.size(-1), old.size(-1)):
            return None
        if is_cast(node):
            return path if new.dtype in (old.dtype, torch.float32, value_of(self.linear).dtype) else None
        if name in RESHAPES and new.dtype is old.dtype:
            return replace(path, is_reshaped=True)
        if name == "getitem" and not path.window and same(old.shape, value_of(self.linear).shape):
            window = _window(node.args[1], old.dim())
            return None if window is None else replace(path, window=window)
        if name == "tanh" and path.squash.cap is None and not path.is_normalised:
            return replace(path, squash=replace(path.squash, cap=1.0))
        if name == "log_softmax" and _is_last(named(node, "input", dim=None)["dim"], source) and not path.is_normalised:
            return replace(path, is_normalised=True)
        return None

    def _constant(self, number: Any) -> Any:
        """The traced value of a number, or None if it depends on data or on sizes."""
        if varies_with_sizes(value := value_of(number)) or not isinstance(value, (int, float, *SYMBOLIC)):
            return None
        self.numbers.append(number)
        return traced_value(value)

    def _check(self) -> None:
        labelled = [each for each in self.readers if each.labels is not None]
        if not labelled:
            raise Mismatch
        if len(labelled) > 1:
            raise Mismatch("its logits meet more than one set of labels")
        path, end = labelled[0].path, self.linear.graph.output_node()
        if len(self.readers) == 1 and labelled[0].loss is None and not path.is_normalised:
            raise Mismatch  # It takes no softmax.
        if any((each.path.squash, each.path.window) != (path.squash, path.window) for each in self.readers):
            raise Mismatch("its softmaxes differ in their rows or their scale")
        if any(map(is_ever_written, self.steps)):
            raise Mismatch("its logits are written in place")
        if value_of(self.linear).requires_grad and may_be_written(self.operands, self.linear, end):
            raise Mismatch("an operand is overwritten before the backward pass")
        if any(map(is_expected_to_vary, (*value_of(self.weight).shape, *map(value_of, self.numbers)))):
            raise Mismatch("its weight's sizes, or a number in its loss, change from call to call")
        if any(path.is_normalised for _, path in self.others):
            raise Mismatch("all its log-probabilities are needed")
        if any(node.op != "output" and not _is_constant(node) for node, _ in self.others):
            raise Mismatch("its logits also get a gradient from another op")
        if self.bias is not None and not same(value_of(self.bias).shape, value_of(self.linear).shape[-1:]):
            raise Mismatch("its bias is not one for each class")


def _reader(node: fx.Node, source: fx.Node, path: Path, constant: Callable[[Any], Any]) -> Reader | None:
    name, scores = name_of(node), value_of(source)
    if _moves_classes_second(node, source) and len(users := readers(node)) == 1:
        return _loss(users[0], node, path, constant)
    if name in ("cross_entropy", "nll_loss"):
        return _loss(node, source, path, constant) if scores.dim() == 2 else None
    if name == "logsumexp" and not path.is_normalised:
        given = named(node, "input", "dim", keepdim=False)
        is_by_row = len(given) == 3 and _is_last(given["dim"], source)
        reader = Reader(node, path)
        return reader if is_by_row and reader.shape.count(-1) < 2 else None
    if name == "gather" and len(given := named(node, "input", "dim", "index")) == 3 and given["input"] is source:
        index = value_of(given["index"])
        is_one_each = _is_last(given["dim"], source) and same(index.shape, (*scores.shape[:-1], 1))
        return Reader(node, path, given["index"]) if is_one_each and index.dtype is torch.int64 else None
    return None


def _loss(node: fx.Node, source: fx.Node, path: Path, constant: Callable[[Any], Any]) -> Reader | None:
    """A cross-entropy with one class for each row. Its classes are the second dim of `source`."""
    if name_of(node) != ("nll_loss" if path.is_normalised else "cross_entropy"):
        return None
    given = named(node, "input", "target", **_LOSS, label_smoothing=0.0)
    labels, weight = value_of(given["target"]), value_of(given["weight"])
    is_plain = (
        given["size_average"] is None and given["reduce"] is None and given["reduction"] in ("none", "sum", "mean")
    )
    if not is_plain or given["input"] is not source or labels.dtype is not torch.int64:
        return None
    # Eager refuses class weights of another type than it computes the loss in.
    if weight is not None and (weight.requires_grad or weight.dtype is not value_of(node).dtype):
        return None
    smoothing, ignore_index = constant(given["label_smoothing"]), constant(given["ignore_index"])
    if smoothing is None or ignore_index is None or not 0 <= smoothing <= 1:
        return None
    settings = {"weight": given["weight"], "ignore_index": ignore_index}
    return Reader(node, path, given["target"], {**settings, "reduction": given["reduction"], "smoothing": smoothing})


def _moves_classes_second(node: fx.Node, source: fx.Node) -> bool:
    rank = value_of(source).dim()
    return rank > 2 and permutation(node) == (0, rank - 1, *range(1, rank - 1))


def _window(index: Any, rank: int) -> Window | None:
    """The slices of the leading dims, if the index has only slices."""
    parts = list(index) if isinstance(index, tuple) else [index]
    if Ellipsis in parts:
        at = parts.index(Ellipsis)
        parts[at : at + 1] = [slice(None)] * (rank - len(parts) + 1)
    return tuple(parts[: rank - 1]) if all(isinstance(each, slice) for each in parts) else None


def _is_last(dim: Any, source: fx.Node) -> bool:
    dim = dim[0] if isinstance(dim, list | tuple) and len(dim) == 1 else dim
    return isinstance(dim, int) and dim in (-1, value_of(source).dim() - 1)


def _is_constant(node: fx.Node) -> bool:
    """Whether no gradient flows back through the node."""
    return is_tensor(node) and not value_of(node).requires_grad
