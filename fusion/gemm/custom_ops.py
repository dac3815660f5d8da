"""Makes a call one node of the graph under `torch.compile`. Eager calls bypass torch's dispatcher.

An op takes a call's tensors and integers in flat lists, and a literal that says how to rebuild the call from them.
So any signature will do, sizes may be dynamic, and the function itself checks its arguments, when the graph runs.
"""

from __future__ import annotations

import ast
import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_compiling

from fusion.frontend.inlining import BODIES, Body, Examples
from fusion.gemm.calls import prepared_by
from fusion.gemm.settings import LIMITS
from fusion.ir import Graph
from fusion.ir.tensor import Matmul

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

OUTPUTS = ("d", "sqr_sum")
"""The names of the parameters that functions write into."""

_SETTINGS = len(LIMITS.snapshot())
_DTYPES = {str(x): x for x in vars(torch).values() if isinstance(x, torch.dtype)}
_FUNCTIONS: dict[str, Callable[..., Any]] = {}
_BLANKS: dict[str, Callable[..., Any]] = {}


def writes(function: Callable[Parameters, None]) -> Callable[Parameters, None]:
    """Decorates a function that writes into its `OUTPUTS`, so that it is traced as a custom op."""
    return _traceable(function, torch.ops.fusion.gemm_into.default)


def returns(
    blank: Callable[..., Result], *, as_list: bool = False
) -> Callable[[Callable[Parameters, Result]], Callable[Parameters, Result]]:
    """Decorates a function that returns a new tensor, or a list of them, so that it is traced as a custom op.

    `blank` is the fake implementation. It takes all arguments by name, and allocates the result.
    """

    def decorate(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
        _BLANKS[function.__name__] = blank
        return _traceable(function, (torch.ops.fusion.gemm_list if as_list else torch.ops.fusion.gemm).default)

    return decorate


def _traceable(function: Callable[Parameters, Result], op: Callable[..., Result]) -> Callable[Parameters, Result]:
    name, parameters = function.__name__, function.__code__.co_varnames[: function.__code__.co_argcount]
    _FUNCTIONS[name] = function

    def dispatch(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        if not is_compiling():
            return function(*args, **kwargs)
        if len(args) > len(parameters) or any(key in kwargs for key in parameters[: len(args)]):
            raise TypeError(f"{name}() got too many arguments, or one of them twice")
        given, flat = [*zip(parameters, args), *kwargs.items()], _Flat()
        # Outputs go first, so that a `c` which is `d` is found among them.
        literals = {key: flat.add(x, is_written=True) for key, x in given if key in OUTPUTS}
        literals |= {key: flat.add(x, is_written=False) for key, x in given if key not in OUTPUTS}
        literal = "{" + "".join([f"'{key}': {x}," for key, x in literals.items()]) + "}"
        return op(name, literal, flat.numbers, _detached(flat.read), _detached(flat.written))

    # Dynamo keeps, and limits, its compiled frames for each code object.
    dispatch.__code__ = dispatch.__code__.replace(co_name=name)
    return functools.wraps(function)(dispatch)


class _Flat:
    """A call's tensors and integers as flat lists. The first integers are the current settings."""

    def __init__(self) -> None:
        self.read: list[Tensor] = []
        self.written: list[Tensor] = []
        self.numbers = LIMITS.snapshot()

    def add(self, x: object, is_written: bool) -> str:
        """Adds `x` to the lists, and returns a literal for it, in which a tuple names a list and a position."""
        if isinstance(x, (tuple, list)):
            return "[" + "".join([self.add(each, is_written) + "," for each in x]) + "]"
        if isinstance(x, Tensor):
            for place, each in enumerate(self.written):
                if each is x and not is_written:
                    return f"('written', {place})"
            tensors = self.written if is_written else self.read
            tensors.append(x)
            return f"('{'written' if is_written else 'read'}', {len(tensors) - 1})"
        if isinstance(x, (int, torch.SymInt)) and not isinstance(x, bool):
            self.numbers.append(x)  # type: ignore[arg-type]
            return f"('numbers', {len(self.numbers) - 1})"
        return f"('dtypes', '{x}')" if isinstance(x, torch.dtype) else repr(x)


def _detached(tensors: list[Tensor]) -> list[Tensor]:
    return [x.detach() if x.requires_grad else x for x in tensors]


_parsed = functools.lru_cache(maxsize=1024)(ast.literal_eval)


def _arguments(literal: str, **lists: Any) -> dict[str, object]:
    lists["dtypes"] = _DTYPES

    def rebuilt(x: object) -> object:
        if isinstance(x, list):
            return tuple(map(rebuilt, x))
        return lists[x[0]][x[1]] if isinstance(x, tuple) else x

    return {key: rebuilt(x) for key, x in _parsed(literal).items()}


def _run(name: str, literal: str, numbers: list[int], read: list[Tensor], written: list[Tensor]) -> Any:
    """The ops' implementation. It calls the function under the settings that held when the call was traced.

    Dynamo defers a traced change of the settings until the graph has run, so the current ones may differ.
    """
    arguments = _arguments(literal, numbers=numbers, read=read, written=written)
    traced, current = numbers[:_SETTINGS], LIMITS.snapshot()
    if traced == current:
        return _FUNCTIONS[name](**arguments)
    LIMITS.restore(traced)
    try:
        return _FUNCTIONS[name](**arguments)
    finally:
        LIMITS.restore(current)


def _blank(name: str, literal: str, numbers: list[int], read: list[Tensor], written: list[Tensor]) -> Any:
    bound = inspect.signature(_FUNCTIONS[name]).bind(**_arguments(literal, numbers=numbers, read=read))
    bound.apply_defaults()
    return _BLANKS[name](**bound.arguments)


def _body(
    examples: Examples, name: str, literal: str, numbers: list[Any], read: list[Any], written: list[Any]
) -> Body | str:
    """The IR that replaces the op in fusion's own back end, or the reason why the op must be called.

    Only a call that can be checked now is inlined. Any other checks its arguments when the graph runs.
    """
    fakes = [examples(each).detach() for each in (*read, *written)]
    if not all(
        isinstance(size, int) for size in (*numbers, *(size for x in fakes for size in (*x.shape, *x.stride())))
    ):
        return "its sizes vary, so it runs its own kernels"
    num_sms, *_, batch_invariant = numbers[:_SETTINGS]
    if num_sms:
        return "it is limited to some of the SMs, so it runs its own kernels"
    if batch_invariant:
        return "it must be batch-invariant, so it runs its own kernels"
    try:
        ((runner, tensors),) = prepared_by(lambda: _run(name, literal, numbers, fakes[: len(read)], fakes[len(read) :]))
    except (RuntimeError, TypeError, ValueError) as error:
        return f"it will be refused: {error}"
    graph: Graph | None = getattr(runner, "graph", None)
    given = dict(zip(map(id, fakes), (*read, *written), strict=True))
    if graph is None or not all(id(x) in given for x in tensors):
        return "it is more than one graph on its own arguments"
    if _keeps_some_rows(graph):
        return "it leaves a part of its output as it was, which its own kernel need not touch"
    return Body(graph, [given[id(x)] for x in tensors])


def _keeps_some_rows(graph: Graph) -> bool:
    """True if a grouped GEMM reads its own output, as it does to leave the rows outside its groups unchanged."""
    targets = {graph.inputs[output.target] for output in graph.outputs if output.target is not None}
    reads_target = any(users for x, users in graph.users.items() if x in targets)
    return reads_target and any(isinstance(x, Matmul) and x.grouping for x in graph.nodes)


def _define(name: str, result: str, fake: Callable[..., object], *, mutates: bool) -> None:
    written = "Tensor(a!)[] written" if mutates else "Tensor[] written"
    schema = f"(str function, str arguments, SymInt[] numbers, Tensor[] read, {written}) -> {result}"
    torch.library.custom_op(name, _run, mutates_args=["written"] * mutates, schema=schema).register_fake(fake)


_define("fusion::gemm", "Tensor", _blank, mutates=False)
_define("fusion::gemm_list", "Tensor[]", _blank, mutates=False)
_define("fusion::gemm_into", "()", lambda *_: None, mutates=True)
BODIES.update({"fusion::gemm_list": _body, "fusion::gemm_into": _body})
