"""Takes a graph that Dynamo captured through AOTAutograd, and compiles the ATen graphs that come out."""

from __future__ import annotations

import functools
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from fusion._garbage import without_collection
from fusion.backends.registry import backend_for, needs_gpu
from fusion.frontend.dynamo.attention.dense_masks import densify_masks
from fusion.frontend.dynamo.attention.rewriting import rewrite_attention
from fusion.frontend.dynamo.caching.internals import GraphFunction
from fusion.frontend.dynamo.compiled import CompiledGraph, KnownRegions
from fusion.frontend.dynamo.devices import unsupported_gpu
from fusion.frontend.dynamo.eager.refusals import Refusals, Refused
from fusion.frontend.dynamo.eager.replay import failing_in_eager, is_worth_replaying, replaying_failures
from fusion.frontend.dynamo.failures import Failures
from fusion.frontend.dynamo.gradients import Absent, BackwardPass, Variant, has_custom_functions, unreached_results
from fusion.frontend.dynamo.importing.bodies import with_effects
from fusion.frontend.dynamo.importing.checks import follows_cpu_eager
from fusion.frontend.dynamo.importing.matmuls import generates_gemms
from fusion.frontend.dynamo.internals import (
    allow_retained_graphs,
    aot_autograd,
    innermost_fn,
    outside_tracing,
    replay_no_earlier_views,
    tracing_as_eager,
    unset_fake_temporarily,
)
from fusion.frontend.dynamo.invariance import batch_dependent_work, with_separate_biases
from fusion.frontend.dynamo.losses.lowering import lower_losses
from fusion.frontend.dynamo.losses.rewriting import rewrite_losses
from fusion.frontend.dynamo.matmuls import regroup_matmuls
from fusion.frontend.dynamo.nodes import example, main_device, returned
from fusion.frontend.dynamo.options import Options
from fusion.frontend.dynamo.passes.cleanup import clean_up, save_old_values
from fusion.frontend.dynamo.passes.freeing_first import free_before_allocating
from fusion.frontend.dynamo.passes.gathered_rows import gather_while_loading
from fusion.frontend.dynamo.passes.in_place import update_in_place
from fusion.frontend.dynamo.passes.memory_orders import choose_memory_orders
from fusion.frontend.dynamo.passes.overlapping import overlap_collectives
from fusion.frontend.dynamo.passes.ownership import donate_saved, owning
from fusion.frontend.dynamo.passes.padding import pad_matmuls
from fusion.frontend.dynamo.passes.partition import partition
from fusion.frontend.dynamo.passes.zeros import likely_absent, tangents, without_gradients
from fusion.frontend.dynamo.reporting import announce, describe, is_logging, log
from fusion.frontend.dynamo.running.cuda_graphs import Recorder, warning_unrecorded
from fusion.frontend.dynamo.running.overlap import Overlap, refusing_overlap
from fusion.frontend.dynamo.running.versions import sharing_versions
from fusion.frontend.dynamo.running.wrapper import Boxed
from fusion.frontend.dynamo.subgraphs import called_by, with_subgraphs
from fusion.frontend.dynamo.tracing.associative_scan import expand_associative_scans
from fusion.frontend.dynamo.tracing.control_flow import calls_to_mend, mend_calls
from fusion.frontend.dynamo.tracing.convolutions import without_biases
from fusion.frontend.dynamo.tracing.decompositions import HIGHER_ORDER_DECOMPOSITIONS
from fusion.frontend.dynamo.tracing.functions import replace_functions
from fusion.frontend.dynamo.tracing.identities import keep_identities
from fusion.frontend.dynamo.tracing.layouts import keep_orders
from fusion.frontend.dynamo.tracing.nested_regions import inline_nested_regions
from fusion.frontend.dynamo.tracing.offsets import (
    addressed_arguments,
    has_overlapping_result,
    return_views_of_arguments,
    untraceable_result,
    with_views_of_originals,
)
from fusion.frontend.dynamo.tracing.row_weights import move_row_weights
from fusion.frontend.dynamo.tracing.unused import keep_nothing, keep_only_unused
from fusion.frontend.dynamo.tracing.view_sizes import views_with_given_sizes
from fusion.frontend.dynamo.tracing.writes import rewrite_writes, untraceable_write
from fusion.runtime import Builds
from fusion.runtime.progress import progress
from fusion.runtime.stats import COUNTS

INFERENCE, FORWARD, BACKWARD = "inference", "forward", "backward"


class Capture:
    """Traces one graph that Dynamo captured, and compiles its inference graph, or its forward and backward graphs."""

    _general_backward: fx.GraphModule
    """The backward graph that takes every gradient, of which the variants are copies."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self._failures = Failures(options)
        self._recorder = Recorder(options.backend)
        self._refusals = Refusals()
        self._replays_failures = self._has_custom_functions = False
        self._activity = "tracing"
        self._reports: list[str] = []
        """What has been logged of each graph."""
        self._addressed: set[fx.Node] = set()
        """The arguments that the program gives to `as_strided`."""
        self._results = 0
        """How many outputs of the forward graph are for the caller. The others are saved for the backward pass."""
        self._backward_pass: BackwardPass | None = None
        """The variants of the backward graph, if some of its gradients may be absent."""
        self._backward_regions: dict[Options, KnownRegions] = defaultdict(KnownRegions)

    def __call__(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        if self.options.backend is None and (reason := unsupported_gpu(module)):
            self._note_whole_graph(reason)
            return self.without_kernels(module, reason)
        keep_identities(module)
        self._addressed = addressed_arguments(module)
        reasons = (untraceable_write(each, self._addressed) for each in with_subgraphs(module))
        if reason := next(filter(None, reasons), None) or untraceable_result(module):
            log(f"ATen runs a whole graph, as {reason}")
            self._note_whole_graph(reason)
            return lambda *arguments: self.run_in_aten(module, arguments, reason)
        try:
            return self.falling_back(self.compiled(module, inputs), module)
        except Refused as refusal:
            return failing_in_eager(module, RuntimeError(str(refusal)), self._failures)

    def _note_whole_graph(self, reason: str) -> None:
        """A graph that is left to ATen keeps no promise of batch invariance."""
        if self.options.batch_invariant:
            self._failures.batch_dependent([f"ATen runs the whole graph, as {reason}"])

    def compiled(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        """The function that runs the compiled graphs. A subclass may find it in a cache."""
        return self.trace(module, inputs)

    def falling_back(self, compiled: Callable[..., Any], module: fx.GraphModule) -> Callable[..., Any]:
        """Wraps a compiled function, so that Dynamo's graph runs the calls that fail or whose arguments overlap."""
        if self._replays_failures:
            compiled = replaying_failures(compiled, module, self._failures)

        def run(*arguments: Any) -> Any:
            try:
                return compiled(*arguments)
            except Overlap as overlap:
                reason = str(overlap)
            self._note_whole_graph(reason)
            return self.run_in_aten(module, arguments, reason)

        return torch.compiler.disable(run)  # type: ignore[no-any-return, no-untyped-call]

    def trace(
        self, module: fx.GraphModule, inputs: Sequence[Any], marked: Callable[[Any], Any] = lambda compiler: compiler
    ) -> Callable[..., Any]:
        """Rewrites, traces and compiles Dynamo's graph. `marked` wraps the compiler of the forward graph."""
        self._refusals.try_calls(module)
        self._refusals.raise_first()
        control_flow = calls_to_mend(module)  # Rewriting attention would hide its dropout.
        self._has_custom_functions = has_custom_functions(module)
        if not self.options.batch_invariant:
            rewrite_losses(module, self.options)
        rewrite_attention(module, self.options)
        replace_functions(module)
        if not self.options.batch_invariant:
            move_row_weights(module, self._generates_gemms)
        for each in with_subgraphs(module):
            densify_masks(each)
            rewrite_writes(each)
            keep_orders(each)
        inline_nested_regions(module)
        expand_associative_scans(module)
        mend_calls(control_flow)
        COUNTS.traced += 1
        as_eager = tracing_as_eager(dense_gradients=has_overlapping_result(module))
        with progress(lambda: self._activity), without_collection(), as_eager, views_with_given_sizes():
            compile_graphs = aot_autograd(
                inference_compiler=functools.partial(self.compile, INFERENCE),
                fw_compiler=marked(functools.partial(self.compile, FORWARD)),
                bw_compiler=functools.partial(self.compile, BACKWARD),
                partition_fn=self.partition,
                decompositions=self._decompositions(),
                keep_inference_input_mutations=True,
            )
            compiled = compile_graphs(module, inputs)
        if self._backward_pass is not None:
            self._backward_pass.stop_materializing()
        return innermost_fn(compiled)  # Each wrapper that hides it from Dynamo costs a microsecond, and one will do.

    def _decompositions(self) -> dict[Any, Callable[..., Any]]:
        table = self._refusals.decompositions() | without_biases(self.options.backend) | HIGHER_ORDER_DECOMPOSITIONS
        return with_separate_biases(table) if self.options.batch_invariant else table

    def without_kernels(self, module: fx.GraphModule, reason: str) -> Callable[..., Any]:
        """The function for a GPU that has no kernels. Dynamo's graph is not decomposed, so it has eager's speed."""
        log(f"ATen runs a whole graph, as {reason}")
        return module.forward

    def run_in_aten(self, module: fx.GraphModule, arguments: Sequence[Any], reason: str) -> Any:
        """Runs Dynamo's graph op by op. It has the program's own writes and views, so it is right for any arguments."""
        warnings.warn(f"fusion leaves a graph to ATen, as {reason}", RuntimeWarning, stacklevel=1)
        return module(*arguments)

    def partition(self, joint: fx.GraphModule, inputs: Any, **options: Any) -> tuple[fx.GraphModule, fx.GraphModule]:
        """Splits the joint graph of a training step into its forward and backward graphs."""
        keep_only_unused(joint)
        self._clean_up(joint.graph)
        choose_memory_orders(joint.graph)
        forward, backward = partition(joint, inputs, cuda_graphs=self.options.cuda_graphs, **options)
        keep_nothing(backward.graph)
        self._results = options["num_fwd_outputs"]
        save_old_values(joint.graph, forward.graph, backward.graph, self._results)
        # A nested region has no inputs here. A CUDA graph could not be given copies of what it overwrites.
        if inputs and not self.options.cuda_graphs:
            donate_saved(forward.graph, backward.graph, self._results)
        return forward, backward

    def read(self, kind: str, module: fx.GraphModule, *, is_body: bool = False) -> CompiledGraph:
        """Imports a traced graph and its subgraphs, and cuts them into regions. No kernel is compiled yet."""
        graph = module.graph
        for each in [module] if kind == INFERENCE else called_by(graph):  # The partitioner has cleaned the others.
            self._clean_up(each.graph)
        if kind == INFERENCE:
            choose_memory_orders(graph)
        lower_losses(graph)
        on_gpu = any(isinstance(value := example(node), torch.Tensor) and value.is_cuda for node in graph.nodes)
        options = replace(self.options, backend=self._backend(on_gpu=on_gpu))
        if not options.batch_invariant:
            regroup_matmuls(graph, options, is_inference=kind == INFERENCE)
        if kind == BACKWARD:
            free_before_allocating(graph)
        update_in_place(graph)
        is_for_gpu = on_gpu or backend_for(self.options.backend, torch.device("cpu")).generates_cuda
        if is_for_gpu and not options.batch_invariant:
            pad_matmuls(graph)
        overlap_collectives(graph)
        subgraphs = {each: self.read(kind, each, is_body=True) for each in called_by(graph)}
        known = self._backward_regions[options] if kind == BACKWARD else None
        compiled = CompiledGraph(
            graph, options, self._failures, subgraphs, is_backward=kind == BACKWARD, is_body=is_body, known=known
        )
        if options.batch_invariant and kind != BACKWARD:
            self._failures.batch_dependent(batch_dependent_work(compiled))
        return compiled

    def _clean_up(self, graph: fx.Graph) -> None:
        """Makes the rewrites that must see both passes of a training step at once."""
        clean_up(graph)
        has_groups = graph.find_nodes(op="call_function", target=torch.ops.aten._grouped_mm.default)
        if has_groups and self._generates_gemms(main_device(graph)):
            gather_while_loading(graph)

    def _generates_gemms(self, device: torch.device) -> bool:
        return generates_gemms(replace(self.options, backend=self._backend(on_gpu=device.type == "cuda")), device)

    def _backend(self, *, on_gpu: bool) -> str | None:
        """The back end for one graph. Between graph breaks, a GPU's program may have a graph of CPU tensors alone."""
        is_aside = needs_gpu(self.options.backend) and not on_gpu and torch.cuda.is_available()
        return None if is_aside else self.options.backend

    def compile(self, kind: str, module: fx.GraphModule, _: Sequence[Any]) -> Boxed:
        """The compiler that AOTAutograd calls for each ATen graph."""
        if kind == BACKWARD:
            return GraphFunction(self._with_variants(module) if tangents(module.graph) else self.runner(kind, module))
        self._refusals.raise_first()
        if kind == FORWARD:
            allow_retained_graphs()
            replay_no_earlier_views()
        else:
            keep_only_unused(module)
            self._results = len(returned(module.graph))
        return_views_of_arguments(module.graph, self._results)
        run = sharing_versions(self.runner(kind, module), module.graph, self._results)
        return GraphFunction(refusing_overlap(run, module.graph))

    def _with_variants(self, backward: fx.GraphModule) -> BackwardPass:
        """Compiles the likeliest variant of a backward graph. Any other is compiled when it is first needed."""
        self._general_backward, absent = backward, likely_absent(backward.graph)
        self._backward_pass = BackwardPass(backward.graph, self.later_variant)
        self._backward_pass.variants[absent] = self.variant(absent)
        return self._backward_pass

    def specialised(self, backward: fx.GraphModule, absent: Absent) -> fx.GraphModule:
        """The backward graph for the case that these gradients have not arrived."""
        return without_gradients(backward, absent, is_linear=not self._has_custom_functions)

    def variant(self, absent: Absent, *, builds_kernels: bool = True) -> Variant:
        """Compiles the backward graph for the case that these gradients have not arrived."""
        module = self.specialised(self._general_backward, absent)
        graphs = self._general_backward.graph, module.graph
        unreached = unreached_results(*graphs, are_none_in_eager=not self._has_custom_functions)
        return Variant(self.runner(BACKWARD, module, builds_kernels=builds_kernels), unreached)

    def later_variant(self, absent: Absent) -> Variant:
        """Compiles a variant in the middle of a backward pass."""
        with progress(lambda: self._activity), without_collection(), outside_tracing(), torch.no_grad():
            return self.variant(absent)

    def runner(self, kind: str, module: fx.GraphModule, *, builds_kernels: bool = True) -> Boxed:
        """The function that runs a graph. If planning fails, and that is no error, ATen runs the graph.

        Without `builds_kernels`, each region is planned and compiled at its first call.
        """
        try:
            return with_effects(module.graph, self._compile(kind, module, builds_kernels=builds_kernels))
        except Exception as error:
            self._failures.planning(error)
            return fx.Interpreter(module).boxed_run

    def _compile(self, kind: str, module: fx.GraphModule, *, builds_kernels: bool) -> Boxed:
        self._activity = f"planning the {kind} graph"
        compiled, builds = self.read(kind, module), Builds()
        if kind != BACKWARD and follows_cpu_eager(compiled.imported.device, compiled.imported.options.backend):
            self._replays_failures = is_worth_replaying(module.graph)
        with unset_fake_temporarily():
            if builds_kernels:
                compiled.prepare(builds)
            run = owning(_once_built(compiled.wrapper.function(), builds), compiled.overwritten_arguments())
            announce(kind, compiled)
            if builds_kernels and is_logging():
                self._reports.append(describe(kind, compiled))
                log(self._reports[-1])
        if not self.options.cuda_graphs:
            return run
        if kind == BACKWARD:
            return self._recorder.backward(compiled, run)
        if self._addressed and compiled.imported.device.type == "cuda":
            return warning_unrecorded(run, "a copy of an argument would change what as_strided sees")
        recorded = self._recorder.forward(compiled, run, is_inference=kind == INFERENCE)
        return with_views_of_originals(recorded, module.graph, self._results)


def _once_built(run: Boxed, builds: Builds) -> Boxed:
    """Makes the first call wait for the kernels, which compile while the next graph is planned and guards are built."""
    pending = [builds]

    def run_once_built(arguments: list[Any]) -> Any:
        for each in pending:
            with progress(each.__str__):
                each.wait()
        pending.clear()
        return run(arguments)

    return run_once_built
