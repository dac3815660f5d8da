"""The one choice between a generated kernel and a library call, for the matmuls and attention of every front end.

With "auto", each matmul that a kernel could run is first segmented as ours, so the schedulers say what fuses into it.
The cost model then compares that kernel with cuBLAS and a separate epilogue. A matmul that loses goes back to the
library, as an `ExternMatmul` that carries the reason, and the graph is segmented again. It stays ours if it gains
enough from sharing a launch with its siblings. One that streams or dequantises its weight is never given back.

On a GPU where our kernels have not been timed, "auto" is cautious. It trusts no estimate, and leaves to the library all
that the library does with about the same work and the same traffic.

Under measured tuning, a race between the kernel and the library overrules either choice, if it shows more than noise.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

import torch

from fusion.ir import matmuls
from fusion.ir.attention import AttentionNode
from fusion.ir.attention.reference import expand_attention
from fusion.ir.dtypes import DataType
from fusion.ir.evaluate import Evaluator
from fusion.ir.extern import sdpfa
from fusion.ir.graph import Graph
from fusion.ir.layout import Layouts
from fusion.ir.movement import view_base
from fusion.ir.passes.simplify import simplify
from fusion.ir.tensor import ExternMatmul, Matmul, Tensor
from fusion.scheduler import gemm
from fusion.scheduler.attention.choice import AttentionCall, library_is_faster, unfit_types
from fusion.scheduler.formulas import Formulas, Interface
from fusion.scheduler.gemm.operands import is_dequantized
from fusion.scheduler.gemm.siblings import Sibling, join
from fusion.scheduler.partition.attention_form import with_attention_nodes
from fusion.scheduler.partition.gemm_form import as_gemm, call_as_gemm, unfit_for_dequantizing
from fusion.scheduler.partition.gemv_form import as_gemv
from fusion.scheduler.partition.segmenter import Cut, stored_bytes
from fusion.scheduler.schedule.buffers import Buffer
from fusion.scheduler.segment import Rejection
from fusion.scheduler.target import Target

CHOICES = ("auto", "fusion", "aten")
ALWAYS_GENERATED = "generated"
"""The choice of a front end that needs generated kernels unasked. Unlike with "fusion", no matmul streams."""
OPERAND_TYPES = (DataType.BFloat16, DataType.Half, DataType.Float, DataType.Float8_e4m3fn, DataType.Float8_e5m2)
LEAST_GAIN = 1.02
"""The estimated speedup below which a matmul stays in the library. The estimates are no more accurate than this."""

Kernel: TypeAlias = tuple[Formulas, Interface]


class Measured(NamedTuple):
    """The result of a race between a GEMM's best kernel, with its epilogue, and cuBLAS's matmuls without theirs."""

    least: float
    """The least speedup over cuBLAS that the spread of the timings allows."""
    most: float
    kernel_us: float
    library_us: float


class _Loss(NamedTuple):
    """Why a GEMM is not worth a launch of its own, and its estimated speedup over the library."""

    reason: str
    speedup: float = 1


_UNPROVEN = _Loss("our kernel did not clearly win its race")


def checked_matmul(choice: str) -> str:
    """Gives back a value of the `matmul` setting, or raises if it is none."""
    if choice not in CHOICES:
        raise RuntimeError(f"matmul cannot be {choice!r}; the choices are {', '.join(CHOICES)}")
    return choice


def allows_tf32() -> bool:
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def multiplies_floats(x: Tensor) -> bool:
    """Whether `x` is an FP32 matmul, whose dispatch depends on torch's TF32 setting."""
    return isinstance(x, ExternMatmul | Matmul) and x.source.dtype is DataType.Float


def _is_gemm(kernel: Kernel) -> bool:
    return kernel[0].contraction is not None and not kernel[0].streams


def _overruled(estimated: _Loss | None, measured: Measured, spared: float) -> _Loss | None:
    """A GEMM's loss after its race. `spared` is what fusing its epilogue adds to its speedup over cuBLAS."""
    if measured.least + spared > LEAST_GAIN:
        return None
    timings = f"cuBLAS was timed at {measured.library_us:.1f} us, and our kernel at {measured.kernel_us:.1f} us"
    if (measured.most + spared) * LEAST_GAIN < 1:
        return _Loss(timings)
    return estimated and _Loss(f"{estimated.reason}; {timings}")


@dataclass
class Dispatcher:
    """Decides who runs the matmuls of one graph. It remembers those that it has given back to the library."""

    target: Target[Any]
    choice: str = "auto"
    allows_tf32: bool = False
    sizes: Evaluator = field(default_factory=Evaluator)
    """The sizes at which the builder's attention calls are weighed against ATen."""
    deterministic: bool = False
    """True if the gradients of those calls must have the same bits in every run."""
    batch_invariant: bool = False
    """True if neither its rows nor its layout may choose a matmul's kernel. An operand may then be copied for TMA."""
    measure: Callable[[Formulas, Evaluator], Measured | None] | None = None
    """Under measured tuning, gives the result of a GEMM's race against cuBLAS, if it has had one."""
    _given_back: dict[int, str] = field(default_factory=dict)
    """The reason for each such `ExternMatmul`, by its number in the graph."""
    _accumulating: set[int] = field(default_factory=set)
    """The numbers of those for which ATen first copies an addend into the result, which cuBLAS then reads."""

    def refusal(self, dtypes: Collection[DataType]) -> Rejection | None:
        """Why no matmul with operands of these types gets a kernel, whatever its shapes and its neighbours are."""
        if self.choice == "aten":
            return Rejection('matmul="aten" was asked for')
        if not self.target.tensor_core_schedulers:
            return Rejection("only NVIDIA GPUs have generated GEMM kernels")
        if DataType.Float in dtypes and not self.allows_tf32:
            return Rejection("tensor cores would round FP32, and torch does not allow TF32")
        if unknown := [each.name for each in dtypes if each not in OPERAND_TYPES]:
            return Rejection(f"no GEMM kernel is generated for {unknown[0]}")
        return None

    @property
    def is_cautious(self) -> bool:
        """Whether a library gets all that it does about as economically, as no timings say that a kernel is faster."""
        return self.choice == "auto" and not self.target.is_timed

    def caution(self, library: str) -> Rejection:
        """The reason that a cautious choice gives."""
        arch = self.target.device.arch
        return Rejection(f'our kernel has not been timed against {library} on {arch}; matmul="fusion" takes ours')

    @property
    def may_stream(self) -> bool:
        """Whether a matmul of few rows may stream its weight. It then adds up in another order than with more rows."""
        return self.refusal([]) is None and self.choice != ALWAYS_GENERATED and not self.batch_invariant

    def has_choice(self, call: AttentionCall) -> bool:
        """Whether both a kernel and a fused kernel of ATen's could run this attention, so that speed decides."""
        return self.choice == "auto" and call.is_plain and not replace(self, choice="fusion").attention_refusal(call)

    def attention_refusal(self, call: AttentionCall) -> Rejection | None:
        """Why a library should run this attention. If there is no reason, the front end records attention nodes."""
        if self.choice == "aten":
            return Rejection('matmul="aten" was asked for')
        if self.target.atoms is None:
            return Rejection("only NVIDIA GPUs have generated attention kernels")
        if (unfit := unfit_types(call.dtype, call.head_dim, call.value_dim)) is not None or self.choice != "auto":
            return unfit
        if self.is_cautious:
            return self.caution("ATen's attention") if call.is_lean_in_aten else None
        return library_is_faster(call, self.target.device)

    def assign(self, graph: Graph) -> Graph:
        """Makes each matmul of a simplified graph a `Matmul`, for a kernel, or an `ExternMatmul`, for the library.

        The extern calls of the builder's attention become attention nodes, or get the reason why they do not.
        """
        if any(map(sdpfa.is_sdpfa, graph.nodes)):
            refusal = self.attention_refusal
            graph = simplify(with_attention_nodes(graph, self.sizes, refusal, deterministic=self.deterministic))
        if self.target.attention_scheduler is None and any(isinstance(x, AttentionNode) for x in graph.nodes):
            graph = simplify(expand_attention(graph, "this device has no attention kernel"))
        if not any(isinstance(x, ExternMatmul | Matmul) for x in graph.nodes):
            return graph
        layouts, numbers = Layouts(()), itertools.count()

        def rule(x: Tensor) -> Tensor:
            if isinstance(x, Matmul):
                refusal = self.refusal([each.dtype for each in x.matrices])
                if self.may_stream and (streaming := as_gemv(x, layouts, self.target.device)) is not None:
                    return streaming
                found = refusal or as_gemm(x, layouts, may_copy=self.batch_invariant)
                return matmuls.as_extern_call(x, found.reason) if isinstance(found, Rejection) else found
            if isinstance(x, ExternMatmul):
                ours = self._for_call(x, next(numbers), layouts)
                return replace(x, reason=ours.reason) if isinstance(ours, Rejection) else ours
            return x

        return simplify(graph.rewritten(rule))

    def why_expanded(self, graph: Graph, layouts: Layouts) -> dict[Tensor, str]:
        """The reason for each weight of an assigned graph that is dequantised into memory, and not in registers."""
        reasons = {}
        for x in graph.nodes:
            if isinstance(x, Matmul) and not x.dequantizes and is_dequantized(weight := x.matrices[1]):
                refusal = unfit_for_dequantizing(x, layouts)
            elif isinstance(x, ExternMatmul) and is_dequantized(weight := x.tensors[1]):
                refusal = self.refusal([]) or Rejection("a library runs its matmul")
            else:
                continue
            if refusal is not None:
                reasons[view_base(weight)] = refusal.reason
        return reasons

    def reconsider(
        self,
        kernels: Sequence[Kernel],
        siblings: Iterable[Sequence[Kernel]],
        required: Iterable[Tensor],
        cuts: Iterable[Cut],
        sizes: Evaluator,
    ) -> bool:
        """Gives back the matmuls that gain too little from what fused into them, and returns whether there were any.

        `kernels` and `cuts` are what the segmenter made of the assigned graph, and `siblings` are the sets of kernels
        that could share a launch. `required` has the values that the caller or a library reads.
        """
        before, why_stored = len(self._given_back), {cut.value: cut.reason for cut in cuts}
        readers = Counter(x for work, names in kernels if work.contraction is None for x in names.tensors.values())
        in_gemms = Counter(x for work, names in kernels if work.contraction for x in names.tensors.values())
        needed = {*required, *(x for x, count in in_gemms.items() if count > 1)}
        losers: dict[Interface, _Loss] = {}
        offered = [
            (work, names)
            for work, names in kernels
            if names.origins
            and (self.is_cautious or not gemm.is_bound_by_weight(work, names.sizes(sizes), self.target))
        ]
        for work, names in offered:
            if self.is_cautious:
                losers[names] = _Loss(self.caution("cuBLAS").reason)
            elif gemm.library_can_run(work) and self._accumulating.isdisjoint(names.origins):
                obstacle = why_stored.get(names.tensors[work.stores[0].buffer.name])
                reason = "nothing fuses into it that cuBLAS cannot do" + (f": {obstacle}" if obstacle else "")
                losers[names] = _Loss(reason)
            elif (speedup := self._speedup(work, names, readers, needed, sizes)) < LEAST_GAIN:
                losers[names] = _Loss("cuBLAS and a separate kernel should be faster", speedup)
        weighs_sets = (losers or self.measure) and not self.is_cautious
        sets = [list(filter(_is_gemm, each)) for each in siblings] if weighs_sets else []
        # In any other set, all stay ours anyway, or no kernel is there to join.
        mixed = (each for each in sets if len({names in losers for _, names in each}) == 2)
        kept = {names for each in mixed for names in self._sharing_a_launch(each, losers, sizes)}
        if self.measure:
            # A race times a kernel alone, which says nothing of one that would share its launch.
            joined = kept.union(*(self._sharing_a_launch(each, {}, sizes) for each in sets if each[1:]))
            for work, names in offered:
                if names not in joined and (measured := self.measure(work, names.sizes(sizes))):
                    spared = self._spared(work, names, readers, needed, sizes)
                    estimated = losers.pop(names, None)
                    if loss := _overruled(_UNPROVEN if self.is_cautious else estimated, measured, spared):
                        losers[names] = loss
        for names, loss in losers.items():
            if names not in kept:
                self._given_back.update(dict.fromkeys(names.origins, loss.reason))
        return len(self._given_back) > before

    def _sharing_a_launch(
        self, siblings: Sequence[Kernel], losers: Mapping[Interface, _Loss], sizes: Evaluator
    ) -> list[Interface]:
        """The siblings that are faster in one launch than each in its own kernel or, if it loses, in the library."""
        offered = []
        for work, names in siblings:
            sibling = Sibling.at(work, names.sizes(sizes), self.target)
            offered.append(sibling.against_library(losers[names].speedup) if names in losers else sibling)
        return [siblings[position][1] for position in join(tuple(offered), self.target)]

    def _for_call(self, x: ExternMatmul, number: int, layouts: Layouts) -> Tensor | Rejection:
        if number in self._given_back:
            return Rejection(self._given_back[number])
        if x.op == "addmm" and x.scalars[1].value:
            self._accumulating.add(number)
        is_final = self.choice != "auto"
        origin, device = None if is_final else number, self.target.device if self.may_stream else None
        return self.refusal([] if x.op == "int_mm" else [x.source.dtype]) or call_as_gemm(
            x, layouts, origin=origin, may_transpose=is_final, may_copy=self.batch_invariant, streams_on=device
        )

    def _spared(
        self, work: Formulas, names: Interface, readers: Counter[Tensor], needed: Collection[Tensor], sizes: Evaluator
    ) -> float:
        """The estimated time of the epilogue that cuBLAS would leave to another kernel, over the time of the GEMM."""
        if gemm.library_can_run(work) and self._accumulating.isdisjoint(names.origins):
            return 0
        assert work.contraction is not None
        # `gain` always has the epilogue read cuBLAS's results. Taking those bytes off leaves cuBLAS alone.
        results = len(work.contraction.results) * work.contraction.a[0].dtype.itemsize
        bare = gemm.gain(work, names.sizes(sizes), self.target, -results, needs_launch=False)
        return self._speedup(work, names, readers, needed, sizes) - bare

    def _speedup(
        self, work: Formulas, names: Interface, readers: Counter[Tensor], needed: Collection[Tensor], sizes: Evaluator
    ) -> float:
        """How much faster a GEMM kernel is than cuBLAS with the epilogue in a memory-bound kernel.

        If such a kernel reads a result anyway (`readers` counts them), the epilogue could join it. That spares a launch
        and the read, and also the store unless the result is `needed` in memory for another reason.
        """
        assert work.contraction is not None
        own_sizes = names.sizes(sizes)
        points = own_sizes(work.contraction.batch.extent * work.rows.extent * work.columns.extent)

        def traffic(buffers: Iterable[Buffer]) -> dict[Tensor, float]:
            """Bytes per point of the domain. A broadcast tensor, such as RoPE's table, comes from memory only once."""
            accesses = Counter(names.tensors[each.name] for each in buffers)
            return {x: min(count * x.dtype.itemsize, stored_bytes(x, sizes) / points) for x, count in accesses.items()}

        loaded = traffic(x.attr for x in work.loads if x not in work.contraction.loads)
        stored = traffic(each.buffer for each in work.stores)
        spared = sum(size * (1 + (readers[x] == 1 and x not in needed)) for x, size in stored.items() if readers[x])
        moved = sum(loaded.values()) + sum(stored.values()) - spared
        if not self._accumulating.isdisjoint(names.origins):
            # The copy and cuBLAS's read of it cost what a separate addition would, and cannot join another kernel.
            return gemm.gain(work, own_sizes, self.target, moved + spared, needs_launch=True)
        return gemm.gain(work, own_sizes, self.target, moved, needs_launch=not spared)
