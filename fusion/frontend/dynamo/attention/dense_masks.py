"""Lays out attention masks so that ATen's fused kernels accept them.

Those kernels need a mask that is contiguous along the keys. With any other, attention is traced as two matmuls and a
softmax in FP32, which is several times slower. That is decided during tracing, so this pass runs on Dynamo's graph.
"""

from __future__ import annotations

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

_MASK_POSITION = 3


def densify_masks(module: fx.GraphModule) -> None:
    graph, changed = module.graph, False
    for node in graph.find_nodes(op="call_function", target=torch.nn.functional.scaled_dot_product_attention):
        is_positional = len(node.args) > _MASK_POSITION
        mask = node.args[_MASK_POSITION] if is_positional else node.kwargs.get("attn_mask")
        if isinstance(mask, fx.Node) and _is_refused(mask.meta.get("example_value")):
            with graph.inserting_before(node):
                dense = graph.call_function(_dense_rows, (mask,))
            node.replace_input_with(mask, dense)
            changed = True
    if changed:
        module.recompile()


def _is_refused(mask: object) -> bool:
    """Whether to copy the mask. One that needs a gradient is not, as dropping its repeats would move that gradient."""
    if not isinstance(mask, torch.Tensor) or not mask.is_cuda or mask.requires_grad or mask.dim() < 2:
        return False
    return statically_known_true(mask.size(-1) > 1) and not statically_known_true(mask.stride(-1) == 1)


def _dense_rows(mask: torch.Tensor) -> torch.Tensor:
    """A contiguous copy of the mask, in which what only repeats over the batch or the heads is stored once."""
    once = tuple(slice(1 if statically_known_true(stride == 0) else None) for stride in mask.stride()[:-2])
    return mask[once].contiguous()
