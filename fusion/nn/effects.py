"""What a traced window needs beyond its kernels, so that compiling changes no step of delayed scaling.

Python does not run inside a graph. So a window's custom op does the host's part when it is called, and fusion's back
end, which inlines the op, does that part before each run of the graph.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from fusion.frontend.inlining import Effect
from fusion.nn.fusion_groups import FORWARD, trace
from fusion.nn.recording import record_compiled_call
from fusion.nn.scaling import update_after_backward
from fusion.nn.signatures import Signature
from fusion.nn.tape import GRADIENT


def effects_of(signature: Signature, pass_name: str, reads: Sequence[Any]) -> Iterator[Effect]:
    """The host's work for one run of a stage, whose `reads` are tensors or the nodes that stand for them."""
    if pass_name == FORWARD:
        yield record_compiled_call, (any(scheme.kind == "delayed" for scheme in signature.settings.schemes),)
    for name, x in zip(trace(signature).passes[pass_name].reads, reads, strict=True):
        if name.endswith(f".{GRADIENT}.scale"):
            yield update_after_backward, (x,)
