"""The host's work around a traced fusion group, without which compiling would change delayed scaling's updates.

Python does not run inside a graph. So a fusion group's custom op does this work when it is called. fusion's own back
end inlines the op, and does the work before each run of the graph.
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
    """The host's work for one run of a pass. `reads` are the pass's tensors, or the graph nodes that stand for them."""
    if pass_name == FORWARD:
        yield record_compiled_call, (any(scheme.kind == "delayed" for scheme in signature.settings.schemes),)
    for name, x in zip(trace(signature).passes[pass_name].reads, reads, strict=True):
        if name.endswith(f".{GRADIENT}.scale"):
            yield update_after_backward, (x,)
