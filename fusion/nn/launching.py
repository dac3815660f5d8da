"""Runs one pass of a fusion group. In a traced graph that is a custom op, which fusion's own back end inlines."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from fusion import ir
from fusion.backends.cuda.archs import DEFAULT
from fusion.frontend import inlining
from fusion.frontend.inlining import Body, Effect, is_traced
from fusion.gemm.settings import BACKEND, LIMITS
from fusion.ir.evaluate import Evaluator
from fusion.nn.effects import effects_of
from fusion.nn.fusion_groups import FORWARD, ROWS, FusionGroup, PassGraph, is_transposed, trace
from fusion.nn.signatures import Signature, parse_signature
from fusion.runtime import Executor
from fusion.runtime.stacking import packed_view, stacked

TensorOrList: TypeAlias = Tensor | Sequence[Tensor]
"""A tensor, or a list with one tensor for each group of a grouped layer."""


def launch(signature: Signature, name: str, rows: int, tensors: dict[str, TensorOrList]) -> dict[str, Tensor]:
    """Runs the pass called `name` on the tensors that it needs, and returns its results by name.

    What it reads is taken out of `tensors`, so that a tensor which nothing else holds is freed after its last kernel.
    """
    pass_graph = trace(signature).passes[name]
    read, written = [tensors.pop(each) for each in pass_graph.reads], [tensors[each] for each in pass_graph.writes]
    if any(map(is_traced, _flat(read))):
        op = _custom_op(
            len(pass_graph.results), bool(written), name != FORWARD and any(effects_of(signature, name, read))
        )
        results = op(repr(signature), name, rows, _flat(read), _flat(written))
        return dict(zip(pass_graph.results, [results] if isinstance(results, Tensor) else results or (), strict=True))
    return dict(zip(pass_graph.results, _run(signature, pass_graph, rows, read, written), strict=True))


def executor(signature: Signature, pass_graph: PassGraph) -> Executor:
    return _executor(pass_graph, signature.settings.backend or BACKEND.get(), DEFAULT.arch, LIMITS.num_sms)


@functools.lru_cache(maxsize=1024)
def _executor(pass_graph: PassGraph, backend: str | None, arch: str | None, sms: int) -> Executor:
    read = tuple(range(len(pass_graph.reads)))
    return Executor(pass_graph.graph, backend, arch=arch, fixes_lengths=False, sm_count=sms or None, consumed=read)


def _run(
    signature: Signature,
    pass_graph: PassGraph,
    rows: int,
    read: list[TensorOrList],
    written: Sequence[TensorOrList],
) -> list[Tensor]:
    """Runs a pass in its own kernels, and empties `read`."""
    device = _flat((read or written)[:1])[0].device.type
    if torch.is_autocast_enabled(device):  # The graph has its own casts, and ATen may run its matmuls.
        with torch.autocast(device, enabled=False):
            return _run(signature, pass_graph, rows, read, written)
    arguments: list[Any] = [*(x if isinstance(x, Tensor) else stacked(x) for x in (*read, *written)), rows]
    read.clear()
    results = executor(signature, pass_graph).run(arguments)
    for parts, stack in zip(written, arguments[len(pass_graph.reads) : -1], strict=True):
        if not isinstance(parts, Tensor) and packed_view(parts) is None:
            for part, value in zip(parts, stack, strict=True):
                part.copy_(value)
    return results


def _flat(tensors: Sequence[TensorOrList]) -> list[Tensor]:
    return [each for x in tensors for each in ([x] if isinstance(x, Tensor) else x)]


def _nested(fusion_group: FusionGroup, names: Sequence[str], flat: Sequence[Any]) -> list[Any]:
    """Undoes `_flat`, for the tensors that have these names."""
    rest = iter(flat)
    return [
        [next(rest) for _ in range(fusion_group.listed[name])] if name in fusion_group.listed else next(rest)
        for name in names
    ]


def _run_custom_op(text: str, name: str, rows: int, read: list[Tensor], written: list[Tensor]) -> Any:
    """The custom op's implementation. `text` is the `repr` of the fusion group's signature."""
    fusion_group = trace(signature := parse_signature(text))
    pass_graph = fusion_group.passes[name]
    tensors = _nested(fusion_group, pass_graph.reads, read), _nested(fusion_group, pass_graph.writes, written)
    for function, arguments in effects_of(signature, name, tensors[0]):
        function(*arguments)
    return _op_result(_run(signature, pass_graph, rows, *tensors))


def _effects(text: str, name: str, rows: Any, read: list[Any], written: Any) -> Iterable[Effect]:
    fusion_group = trace(signature := parse_signature(text))
    return effects_of(signature, name, _nested(fusion_group, fusion_group.passes[name].reads, read))


def _fake_results(text: str, name: str, rows: int, read: list[Tensor], written: list[Tensor]) -> Any:
    sizes, outputs = Evaluator({ROWS: rows}), trace(parse_signature(text)).passes[name].graph.outputs

    def fake(x: ir.Tensor) -> Tensor:
        return (
            fake(x.source).T if is_transposed(x) else read[0].new_empty(sizes.all(x.shape), dtype=x.dtype.torch_dtype)
        )

    return _op_result([fake(output.value) for output in outputs if output.returned])


def _op_result(results: Sequence[Tensor]) -> Any:
    return results[0] if len(results) == 1 else tuple(results) or None


def _body(_: inlining.Examples, text: str, name: str, rows: Any, read: list[Any], written: list[Any]) -> Body | str:
    """The IR that replaces the custom op in fusion's own back end, or the reason why the op must be called."""
    fusion_group = trace(parse_signature(text))
    pass_graph = fusion_group.passes[name]
    if fusion_group.listed.keys() & pass_graph.writes:
        return "it writes into a tensor for each group, so it runs its own kernels"
    return Body(
        pass_graph.graph, [*_nested(fusion_group, (*pass_graph.reads, *pass_graph.writes), [*read, *written]), rows]
    )


@functools.cache
def _custom_op(results: int, writes: bool, needs_host: bool) -> Callable[..., Any]:
    """The custom op for passes with this number of results.

    Torch cannot functionalise an op that both writes and returns a list, so there is one op for each length. An op that
    `needs_host` updates scaling state in Python, so a CUDA graph must not replay it.
    """
    name = f"fusion::nn_pass{'_writing' * writes}{'_updating' * needs_host}_{results}"
    written = f"Tensor{'(a!)' * writes}[] written"
    schema = (
        f"(str signature, str pass_name, SymInt rows, Tensor[] read, {written}) -> ({', '.join(['Tensor'] * results)})"
    )
    tags = [torch.Tag.cudagraph_unsafe] * needs_host
    op = torch.library.custom_op(name, _run_custom_op, mutates_args=["written"] * writes, schema=schema, tags=tags)
    op.register_fake(_fake_results)
    inlining.BODIES[name], inlining.EFFECTS[name] = _body, _effects
    return op
