"""Runs a stage of a window. While a graph is traced, that is a call of a custom op, which fusion's back end inlines."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from fusion import ir
from fusion.frontend import inlining
from fusion.frontend.inlining import Body, Effect, is_traced
from fusion.gemm.settings import BACKEND, LIMITS
from fusion.ir.evaluate import Evaluator
from fusion.nn.effects import effects_of
from fusion.nn.fusion_groups import FORWARD, ROWS, FusionGroup, PassGraph, is_transposed, trace
from fusion.nn.signatures import Signature, parsed
from fusion.runtime import Executor
from fusion.runtime.stacking import packed_view, stacked

TensorOrList: TypeAlias = Tensor | Sequence[Tensor]
"""A tensor, or one for each group."""


def launch(signature: Signature, name: str, rows: int, tensors: Mapping[str, TensorOrList]) -> dict[str, Tensor]:
    """Runs the stage of this name on those of the tensors that it needs."""
    pass_graph = trace(signature).passes[name]
    read, written = [tensors[each] for each in pass_graph.reads], [tensors[each] for each in pass_graph.writes]
    flat = _flat(read), _flat(written)
    if any(map(is_traced, flat[0])):
        op = _op(len(pass_graph.results), bool(written), name != FORWARD and any(effects_of(signature, name, read)))
        results = op(repr(signature), name, rows, *flat)
        return dict(zip(pass_graph.results, [results] if isinstance(results, Tensor) else results or (), strict=True))
    return dict(zip(pass_graph.results, _run(signature, pass_graph, rows, read, written), strict=True))


def executor(signature: Signature, pass_graph: PassGraph) -> Executor:
    return _executor(pass_graph, signature.settings.backend or BACKEND.get(), LIMITS.num_sms)


@functools.lru_cache(maxsize=1024)
def _executor(pass_graph: PassGraph, backend: str | None, sms: int) -> Executor:
    return Executor(pass_graph.graph, backend, fixes_lengths=False, sm_count=sms or None)


def _run(
    signature: Signature,
    pass_graph: PassGraph,
    rows: int,
    read: Sequence[TensorOrList],
    written: Sequence[TensorOrList],
) -> list[Tensor]:
    arguments = [x if isinstance(x, Tensor) else stacked(x) for x in (*read, *written)]
    device = arguments[0].device.type
    if torch.is_autocast_enabled(device):  # The graph has its own casts, and ATen may run its products.
        with torch.autocast(device, enabled=False):
            return _run(signature, pass_graph, rows, read, written)
    results = executor(signature, pass_graph).run([*arguments, rows])
    for parts, stack in zip(written, arguments[len(read) :], strict=True):
        if not isinstance(parts, Tensor) and packed_view(parts) is None:
            for part, value in zip(parts, stack, strict=True):
                part.copy_(value)
    return results


def _flat(tensors: Sequence[TensorOrList]) -> list[Tensor]:
    return [each for x in tensors for each in ([x] if isinstance(x, Tensor) else x)]


def _nested(fusion_group: FusionGroup, names: Sequence[str], flat: Sequence[Any]) -> list[Any]:
    rest = iter(flat)
    return [
        [next(rest) for _ in range(fusion_group.listed[name])] if name in fusion_group.listed else next(rest)
        for name in names
    ]


def _call(text: str, name: str, rows: int, read: list[Tensor], written: list[Tensor]) -> Any:
    fusion_group = trace(signature := parsed(text))
    pass_graph = fusion_group.passes[name]
    tensors = _nested(fusion_group, pass_graph.reads, read), _nested(fusion_group, pass_graph.writes, written)
    for function, arguments in effects_of(signature, name, tensors[0]):
        function(*arguments)
    return _returned(_run(signature, pass_graph, rows, *tensors))


def _effects(text: str, name: str, rows: Any, read: list[Any], written: Any) -> Iterable[Effect]:
    fusion_group = trace(signature := parsed(text))
    return effects_of(signature, name, _nested(fusion_group, fusion_group.passes[name].reads, read))


def _fake_results(text: str, name: str, rows: int, read: list[Tensor], written: list[Tensor]) -> Any:
    sizes, outputs = Evaluator({ROWS: rows}), trace(parsed(text)).passes[name].graph.outputs

    def blank(x: ir.Tensor) -> Tensor:
        return (
            blank(x.source).T if is_transposed(x) else read[0].new_empty(sizes.all(x.shape), dtype=x.dtype.torch_dtype)
        )

    return _returned([blank(output.value) for output in outputs if output.returned])


def _returned(results: Sequence[Tensor]) -> Any:
    return results[0] if len(results) == 1 else tuple(results) or None


def _body(_: inlining.Examples, text: str, name: str, rows: Any, read: list[Any], written: list[Any]) -> Body | str:
    fusion_group = trace(parsed(text))
    pass_graph = fusion_group.passes[name]
    if fusion_group.listed.keys() & pass_graph.writes:
        return "it writes into a tensor for each group, so it runs its own kernels"
    return Body(
        pass_graph.graph, [*_nested(fusion_group, (*pass_graph.reads, *pass_graph.writes), [*read, *written]), rows]
    )


@functools.cache
def _op(results: int, writes: bool, needs_host: bool) -> Callable[..., Any]:
    """Torch cannot functionalise an op that both writes and returns a list, so there is one for each length.

    If it `needs_host`, a back end that calls it must do so in every step, and cannot replay a CUDA graph of it.
    """
    name = f"fusion::nn_pass{'_writing' * writes}{'_updating' * needs_host}_{results}"
    written = f"Tensor{'(a!)' * writes}[] written"
    schema = (
        f"(str signature, str pass_name, SymInt rows, Tensor[] read, {written}) -> ({', '.join(['Tensor'] * results)})"
    )
    tags = [torch.Tag.cudagraph_unsafe] * needs_host
    op = torch.library.custom_op(name, _call, mutates_args=["written"] * writes, schema=schema, tags=tags)
    op.register_fake(_fake_results)
    inlining.BODIES[name], inlining.EFFECTS[name] = _body, _effects
    return op
