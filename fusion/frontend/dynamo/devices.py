"""Finds the graphs that belong to a GPU for which no kernel can be generated."""

from __future__ import annotations

import torch
from torch import fx

from fusion.backends.registry import why_left_to_aten


def unsupported_gpu(module: fx.GraphModule) -> str | None:
    """The reason why a GPU of the graph that Dynamo captured can run no generated kernel, or None."""
    values = (node.meta.get("example_value") for node in module.graph.nodes)
    devices = {value.device for value in values if isinstance(value, torch.Tensor)}
    return next(filter(None, map(why_left_to_aten, devices)), None)
