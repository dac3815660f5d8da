"""The fuser: it collects consecutive basic operations, and hands them to the compiler with the current recipe.

Dynamo traces this file. It does not enter `run_in_graph`, which only AOTAutograd traces.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from fusion.backends.torch_internals import after_backward
from fusion.gemm.settings import BACKEND
from fusion.nn.compiled import run_in_graph
from fusion.nn.internals import unseen_by_modes, with_side_effects
from fusion.nn.launching import TensorOrList
from fusion.nn.modules.parts import FusiblePart, Part, UnfusedPart
from fusion.nn.op_defs import OpDef, Reshape
from fusion.nn.recording import open_recordings, record_scaling
from fusion.nn.running import Hooks, run
from fusion.nn.scaling import PENDING_GRADIENTS, Slots, Update
from fusion.nn.tape import GRADIENT, Settings
from fusion.nn.thread_state import Log, Mode, changing_state, this_thread

RUNNER: ContextVar[Callable[..., Tensor] | None] = ContextVar("runner", default=None)
"""A function to call in place of `run`, as `explain` sets. While there is one, no scaling state changes."""

_AUTOCAST = {torch.float32: "Float", torch.float16: "Half", torch.bfloat16: "BFloat16"}
_KEY_LIMIT = 2**62
"""Random keys are below this. A key is an offset into Philox's one stream."""

torch.compiler.allow_in_graph(run_in_graph)  # type: ignore[no-untyped-call]
_untraced: Callable[[Callable[..., Tensor]], Callable[..., Tensor]] = torch.compiler.disable(  # type: ignore[no-untyped-call]
    reason="delay_wgrad_compute queues work in the backward pass"
)


class _OpCall(NamedTuple):
    """One use of a basic operation, with the definition and the tensors that it has in this call."""

    op: FusiblePart
    op_def: OpDef
    tensors: dict[str, TensorOrList]


def run_parts(name: str, parts: Sequence[Part], x: Tensor, extra_inputs: Sequence[Tensor]) -> Any:
    """Runs the parts in order on `x`, and gives each its share of the extra inputs. `name` is for error messages."""
    counts = [_extra_inputs_of(part) for part in parts]
    if len(extra_inputs) != sum(counts):
        raise ValueError(f"{name} takes {sum(counts)} extra inputs, but got {len(extra_inputs)}")
    if deferred := [part for part in parts if isinstance(part, FusiblePart) and _awaits_init(part, x)]:
        _initialize(deferred, x.device)
    update = this_thread().mode.update
    if update is None or (not is_compiling() and RUNNER.get()):
        return _run_in_order(parts, counts, x, extra_inputs, None)
    states = [each for part in parts if isinstance(part, FusiblePart) for each in part.scaling.values()]
    with contextlib.nullcontext() if is_compiling() else _undone_on_error(states):
        result = _run_in_order(parts, counts, x, extra_inputs, update)
    with_side_effects(schedule_update, update, states)
    return result


def _awaits_init(op: FusiblePart, x: Tensor) -> bool:
    return op.is_deferred and (op.repeats_init or op.lacks_parameters()) and isinstance(x, Tensor) and not x.is_meta


@torch.compiler.disable(reason="the first call of an operation on the meta device makes its parameters")  # type: ignore[untyped-decorator, no-untyped-call]
def _initialize(ops: Sequence[FusiblePart], device: torch.device) -> None:
    """Makes the parameters of operations on the meta device, except under `explain`, which changes nothing."""
    if RUNNER.get():
        return
    for op in dict.fromkeys(ops):
        for recording in open_recordings():
            recording.initialized.append(op)
        with unseen_by_modes():
            op.make_parameters(device)
        op.repeats_init = False


def _extra_inputs_of(part: Part) -> int:
    return part.num_extra_inputs if isinstance(part, (FusiblePart, UnfusedPart)) else 0


def _run_in_order(
    parts: Sequence[Part], counts: Sequence[int], x: Tensor, extra_inputs: Sequence[Tensor], update: Update | None
) -> Any:
    """Runs each longest sequence of fusible parts as a whole, and calls the other parts in between."""
    sequence: list[_OpCall] = []
    extra_outputs: list[Tensor] = []
    for part, count in zip(parts, counts):
        extras, extra_inputs = extra_inputs[:count], extra_inputs[count:]
        if isinstance(part, FusiblePart) and not part.num_extra_outputs:
            if any(_update_same_state(part, each.op) for each in sequence):
                x, sequence = _run(sequence, x, update), []
            op_def = part.op_def()
            if isinstance(op_def, Reshape) and not sequence:
                x = x.reshape(op_def.result_shape(tuple(_checked_input(op_def, x).shape)))
                continue
            sequence.append(_OpCall(part, op_def, part.tensors(*extras)))
            if part.overwrites_extra_input:
                x, sequence = _stored_in(extras[0], _run(sequence, x, update)), []
            continue
        x, sequence = _run(sequence, x, update), []
        if isinstance(part, FusiblePart):
            extra_outputs.append(x)
        elif isinstance(part, UnfusedPart) and part.num_extra_outputs:
            x, *more = part(x, *extras)
            extra_outputs += more
        else:
            x = part(x, *extras)
    x = _run(sequence, x, update)
    return (x, *extra_outputs) if extra_outputs else x


def _checked_input(op_def: OpDef, x: object) -> Tensor:
    if not isinstance(x, Tensor):
        raise ValueError(f"{op_def.name} takes a tensor, but its input is of type {type(x).__name__}")
    return x


def _stored_in(target: Tensor, x: Tensor) -> Tensor:
    """`x` in the memory of `target`, whose own place in the autograd graph stays. `explain` writes nothing."""
    if is_compiling():  # AOTAutograd would lose the gradient of a detached alias, so a graph returns `x` itself.
        target.detach().copy_(x.detach())
        return x
    return x if RUNNER.get() else target.detach().copy_(x)


def _update_same_state(first: FusiblePart, second: FusiblePart) -> bool:
    """True if both update one scaling state or one `main_grad`. A fusion group would keep only the last update."""
    if first is second and len(first.scaling) > 0 and this_thread().mode.update is not None:
        return True
    owner = first.main_grad_owner()
    return owner is not None and owner is second.main_grad_owner()


def _run(calls: Sequence[_OpCall], x: Tensor, update: Update | None) -> Tensor:
    """Runs a sequence of basic operations, in the graph that is being traced or else eagerly."""
    if not calls:
        return x
    op_defs, tensors = [each.op_def for each in calls], [each.tensors for each in calls]
    device, thread = _checked_input(op_defs[0], x).device, this_thread()
    for each in calls:
        if each.op.is_random:
            each.tensors["key"] = torch.randint(_KEY_LIMIT, (), device=device)
        if thread.mode.update is not None:
            each.tensors.update(state_tensors(each.op.scaling, device))
    states = [] if update is None else [state for each in calls for state in each.op.scaling.values()]
    forward_states = [each for each in states if each.role != GRADIENT]
    if forward_states and thread.snapshots is not None:
        changing_state(_take_snapshots, forward_states)
    ops = [each.op for each in calls]
    dummy_wgrads = [place for place, op in enumerate(ops) if op.wants_dummy_wgrad()]
    if is_compiling() and not any(op.delay_wgrad_compute for op in ops):
        for place in dummy_wgrads:
            with_side_effects(ops[place].mark_wgrad_added)
        return run_in_graph(op_defs, tensors, _settings(thread.mode, x), x, dummy_wgrads)
    return _run_eagerly(op_defs, tensors, _settings(thread.mode, x), x, dummy_wgrads, ops, states, update)


def _take_snapshots(states: Sequence[Slots]) -> None:
    """Notes the current values of the states, from which the enclosing `checkpoint` will recompute."""
    thread = this_thread()
    thread.snapshots = Log([(each, each.table()) for each in states], thread.snapshots)


@_untraced
def _run_eagerly(
    op_defs: list[OpDef],
    tensors: list[dict[str, TensorOrList]],
    settings: Settings,
    x: Tensor,
    dummy_wgrads: list[int],
    ops: list[FusiblePart],
    states: list[Slots],
    update: Update | None,
) -> Tensor:
    record_scaling([each for each in states if each.role != GRADIENT])
    gradients = [each for each in states if each.role == GRADIENT]
    marked = [ops[place] for place in dummy_wgrads]
    delay_wgrad = {place: op.delay_wgrad for place, op in enumerate(ops)}
    hooks = Hooks(
        functools.partial(_finish_backward, marked, gradients, update, this_thread().has_nested_backward), delay_wgrad
    )
    return (RUNNER.get() or run)(op_defs, tensors, settings._replace(backend=BACKEND.get()), x, dummy_wgrads, hooks)


def _finish_backward(
    marked: Sequence[FusiblePart], states: Sequence[Slots], update: Update | None, is_nested: bool
) -> None:
    """Does the host's work after a fusion group's backward pass: it marks weights, and schedules scale updates."""
    for op in marked:
        op.mark_wgrad_added()
    if update is not None and states:
        PENDING_GRADIENTS.add(states, update)
        if not is_nested:
            after_backward(PENDING_GRADIENTS.flush)


def _settings(mode: Mode, x: Tensor) -> Settings:
    device = x.device.type
    is_cast = device != "meta" and torch.is_autocast_enabled(device)
    dtype = _AUTOCAST[torch.get_autocast_dtype(device)] if is_cast else None
    is_calibration = mode.calibrating and not mode.enabled
    return Settings(() if mode.recipe is None else mode.recipe.schemes(), is_calibration, dtype)


def state_tensors(scaling: dict[str, Slots], device: torch.device) -> dict[str, TensorOrList]:
    """The scale and amax tensors of each role, on `device`.

    It moves the state there if need be, because an operation without parameters learns its device only from its input.
    """
    tensors: dict[str, TensorOrList] = {}
    for role, state in scaling.items():
        if state.scale.device != device:
            state.move(device)
        tensors.update({f"{role}.scale": state.scale, f"{role}.amax": state.amax})
    return tensors


def schedule_update(update: Update, states: Sequence[Slots]) -> None:
    """Marks states for an update: inputs and weights when `autocast` ends, and gradients when backward does."""
    for each in states:
        each.is_used = True
    thread = this_thread()
    if _updates_scales():
        for each in states:
            each.update = update
        thread.pending = Log([each for each in states if each.role != GRADIENT], thread.pending)


def _updates_scales() -> bool:
    """True if the program is training or calibrating. Plain inference leaves the scales as they are."""
    if torch.is_grad_enabled() or this_thread().mode.calibrating:
        return True
    return not is_compiling() and any(each.hides_gradients for each in open_recordings())


@contextlib.contextmanager
def _undone_on_error(states: Sequence[Slots]) -> Iterator[None]:
    """Restores the amax of inputs and weights if the body raises, so that a failed call changes no scaling state."""
    seen = [each.amax for each in states if each.role != GRADIENT and not each.amax.is_meta]
    is_together = len({x.device for x in seen}) == 1
    before = torch.split(torch.cat(seen), [len(x) for x in seen]) if is_together else [x.clone() for x in seen]
    try:
        yield
    except Exception:  # A checkpoint also raises one, to stop its recomputation early.
        with unseen_by_modes():
            for x, old in zip(seen, before, strict=True):
                x.copy_(old)
        raise
