"""Finds each linear layer with a loss in Dynamo's graph, and replaces them by a call of `run_head`.

This comes before autograd, because the two passes share what ATen's ops do not give, and one may do the other's work.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import fx

from fusion.frontend.dynamo.attention.effects import may_be_written, records_gradients, writes
from fusion.frontend.dynamo.attention.examples import (
    Mismatch,
    erase_unused,
    is_tensor,
    name_of,
    require_plain,
    static,
    value_of,
)
from fusion.frontend.dynamo.attention.patterns import readers as value_readers
from fusion.frontend.dynamo.attention.replacing import permutation
from fusion.frontend.dynamo.internals import starts_transform
from fusion.frontend.dynamo.losses import readers
from fusion.frontend.dynamo.losses.choice import choose
from fusion.frontend.dynamo.losses.methods import Head, Method, Plan, run_head
from fusion.frontend.dynamo.losses.patterns import LINEAR_LAYERS, LinearLoss, Reader
from fusion.frontend.dynamo.losses.separable import scalar_loss
from fusion.frontend.dynamo.losses.softmax import NO_TARGET
from fusion.frontend.dynamo.nodes import LOSS_REFUSAL, sets_a_mode, traced_value
from fusion.frontend.dynamo.options import Options


def rewrite_losses(module: fx.GraphModule, options: Options) -> None:
    nodes = list(module.graph.nodes)
    # The gradients cannot be differentiated again, nor batched.
    if any(starts_transform(node.target) or node.target is torch.autograd.grad for node in nodes):
        return
    for node in (node for node in reversed(nodes) if name_of(node) in LINEAR_LAYERS):
        try:
            _rewrite(LinearLoss.of(node), options)
            module.recompile()
        except Mismatch as reason:
            if str(reason):
                node.meta["custom"] = {**node.meta.get("custom", {}), LOSS_REFUSAL: str(reason)}


def _rewrite(found: LinearLoss, options: Options) -> None:
    ends = [each.node for each in found.readers]
    require_plain([found.linear, *found.linear.all_input_nodes, *(x for end in ends for x in end.all_input_nodes)])
    trains = value_of(found.linear).requires_grad
    if any(records_gradients(x) != records_gradients(found.linear) for x in (*found.steps, *ends)):
        raise Mismatch("gradients are turned on or off between it and its loss")
    if obstacle := _obstacle(found, _operands(found, []), []):
        raise Mismatch(obstacle)
    body = scalar_loss(found.readers) if trains else None
    if body is not None and _obstacle(found, _operands(found, body), body):
        body = None
    plan = choose(found, options, trains=trains, is_separable=body is not None)
    body = body if body and plan.method is Method.EARLY else []
    operands = _operands(found, body)
    for number in (*found.numbers, *value_of(found.weight).shape):
        static(number)

    graph, last = found.linear.graph, max(found.linear, *operands)
    waiting, following = _dependents(found.linear, last), last.next
    with graph.inserting_before(following):
        head = graph.call_function(_head_function(found, plan, body, operands), tuple(operands))
        rows, logits, carrier = (graph.call_function(operator.getitem, (head, n)) for n in range(len(Head._fields)))
        logits.meta.update(found.linear.meta)
        # What reads the logits before that call is repeated after it. The originals stay only for their sizes.
        copies = {found.linear: logits} if plan.method is Method.WHOLE else {}
        for node in waiting:
            copies[node] = graph.node_copy(node, lambda x: copies.get(x, x))
    for old, new in copies.items():
        old.replace_all_uses_with(new, lambda user: user > head)
    for reader in found.readers:
        node = copies.get(reader.node, reader.node)
        node.target, arguments = _reader_call(found, reader)
        node.op, node.args, node.kwargs = "call_function", (rows, *arguments), {}
    if body:
        _carry_gradients(copies.get(body[-1], body[-1]), carrier)
    transposes = (x for step in found.steps for x in step.users if permutation(x))
    erase_unused([*found.steps, *transposes, *copies, *(copies[x] for x in found.steps if x in copies)])


def _operands(found: LinearLoss, body: Sequence[fx.Node]) -> list[fx.Node]:
    """All that the call needs: the operands of the linear layer, of the readers and of the scalar loss."""
    given: list[Any] = [*found.operands, *(_reader_call(found, each)[1] for each in found.readers)]
    ends = {each.node for each in found.readers}
    given += [x for node in body if node not in ends for x in node.all_input_nodes if x not in body]
    nodes: dict[fx.Node, None] = {}
    fx.map_arg(given, nodes.setdefault)
    return list(nodes)


def _obstacle(found: LinearLoss, operands: Sequence[fx.Node], body: Sequence[fx.Node]) -> str | None:
    """Why the linear layer cannot wait for the last of `operands`, or the scalar loss be evaluated at that point."""
    last = max(found.linear, *operands)
    waiting = _dependents(found.linear, last)
    if not {found.linear, *waiting}.isdisjoint(operands):
        return "its labels depend on its logits"
    if records_gradients(last.next) != records_gradients(found.linear):
        return "gradients are turned on or off between it and its labels"
    own = {*found.steps, *(each.node for each in found.readers)}
    for node in (found.linear, *waiting, *body):  # Each of these is evaluated just after `last`.
        start, end = sorted((node, last.next))
        reads = [x for x in node.all_input_nodes if is_tensor(x) and x not in body]
        changes_mode = node in waiting and node not in own and any(map(sets_a_mode, _between(start, end)))
        has_effects = node not in body and (writes(node) or not name_of(node) or _may_draw(node))
        if changes_mode or has_effects or may_be_written(reads, start.prev, end):
            return "it cannot wait until its labels are ready"
    labelled = [x for x in operands if is_tensor(x) and x in found.labelled.node.all_input_nodes]
    return "its labels are overwritten" if may_be_written(labelled, last, found.labelled.node) else None


def _may_draw(node: fx.Node) -> bool:
    return any(word in name_of(node) for word in ("rand", "dropout", "multinomial", "bernoulli", "normal", "gumbel"))


def _between(start: fx.Node, end: fx.Node) -> Iterable[fx.Node]:
    while start < end:
        yield start
        start = start.next


def _dependents(source: fx.Node, last: fx.Node) -> list[fx.Node]:
    """The nodes up to `last` that need the values of `source`, in order."""
    found, frontier = set[fx.Node](), [source]
    while frontier:
        fresh = [x for x in value_readers(frontier.pop()) if x not in found and not last < x]
        found.update(fresh)
        frontier += fresh
    return sorted(found)


def _reader_call(found: LinearLoss, reader: Reader) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """The function that takes a reader's place, and its arguments after the `Rows`."""
    result, classes = value_of(reader.node), traced_value(value_of(found.linear).size(-1))
    common = reader.path.window, result.dtype
    if reader.loss is not None:
        return readers.cross_entropy, (*common, classes, reader.labels, *reader.loss.values())
    if reader.labels is not None:
        return readers.gathered, (*common, classes, reader.labels, reader.path.is_normalised)
    return readers.log_sum_exp, (*common, reader.shape)


def _head_function(
    found: LinearLoss, plan: Plan, body: Sequence[fx.Node], operands: Sequence[fx.Node]
) -> Callable[..., Head]:
    """The function of `operands` that the graph calls in the linear layer's place."""
    labelled, scalar = found.labelled, _scalar_function(found, body, operands) if body else None
    settings, is_transposed = labelled.loss or {}, found.is_transposed
    # A log-sum-exp is needed even in a row whose label is ignored.
    ignore_index = settings.get("ignore_index") if len(found.readers) == 1 else None
    # In eager, a NaN or an infinity among the logits that are sliced off reaches no gradient.
    clears_unread_rows = bool(labelled.path.window) and not found.others
    roles: Any = found.x, found.weight, found.bias, labelled.path.window, labelled.labels, settings.get("weight")

    def linear_loss(*given: Any) -> Head:
        by_node = dict(zip(operands, given, strict=True))
        x, weight, bias, window, labels, class_weights = fx.map_arg(roles, by_node.__getitem__)
        weight = weight.T if is_transposed else weight
        targets = readers.targets_of_rows(x, window, labels, weight.size(0), ignore_index)
        if clears_unread_rows:
            x = x.masked_fill((targets == NO_TARGET)[..., None], 0)
        smoothing = readers.smoothing_weights(x, weight.size(0), class_weights) if settings.get("smoothing") else None
        loss = None if scalar is None else lambda rows: scalar(rows, *given)
        return run_head(plan, x, weight, bias, targets, smoothing, loss)

    return linear_loss


def _scalar_function(
    found: LinearLoss, body: Sequence[fx.Node], operands: Sequence[fx.Node]
) -> Callable[..., torch.Tensor]:
    """A copy of `body`, as a function of the `Rows` and of `operands`. Each chunk differentiates it."""
    graph = fx.Graph()
    rows = graph.placeholder("rows")
    values = {x: graph.placeholder(f"operand{n}") for n, x in enumerate(operands)}
    calls = {each.node: _reader_call(found, each) for each in found.readers}
    for node in body:
        if node in calls:
            function, arguments = calls[node]
            values[node] = graph.call_function(function, (rows, *fx.map_arg(arguments, values.get)))
        else:
            values[node] = graph.node_copy(node, values.__getitem__)
        if not value_of(node).requires_grad:
            values[node] = graph.call_method("detach", (values[node],))
    graph.output(values[body[-1]])
    return fx.GraphModule({}, graph).forward


def _carry_gradients(loss: fx.Node, carrier: fx.Node) -> None:
    with loss.graph.inserting_after(loss):
        total = loss.graph.call_function(_plus_carrier, (loss, carrier))
    total.meta.update(loss.meta)
    loss.replace_all_uses_with(total, lambda user: user is not total)


def _plus_carrier(loss: torch.Tensor, carrier: torch.Tensor) -> torch.Tensor:
    return loss + carrier.to(loss.dtype)
