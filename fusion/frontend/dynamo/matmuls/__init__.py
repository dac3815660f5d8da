"""Regroups the matmuls of an ATen graph, so that fewer kernels read and write its large tensors.

These rewrites only change which calls there are. The segmenter still decides who runs each, and with what epilogue.
"""

from __future__ import annotations

from torch.fx import Graph

from fusion.frontend.dynamo.importing.matmuls import dispatcher_for, generates_gemms
from fusion.frontend.dynamo.matmuls.editor import Editor
from fusion.frontend.dynamo.matmuls.factors import move_factors
from fusion.frontend.dynamo.matmuls.norms import split_norms
from fusion.frontend.dynamo.matmuls.siblings import join_siblings
from fusion.frontend.dynamo.matmuls.small_work import gather_small_work
from fusion.frontend.dynamo.matmuls.sums import join_sums
from fusion.frontend.dynamo.nodes import main_device
from fusion.frontend.dynamo.options import Options

LEAST_ELEMENTS = 1 << 20
"""With "auto", a smaller tensor is not worth a rewrite: it stays in L2, and its matmuls may need split-K."""


def regroup_matmuls(graph: Graph, options: Options, *, is_inference: bool = False) -> None:
    """Does nothing unless the graph's 16-bit matmuls may run in generated kernels. A cautious choice needs a race."""
    device = main_device(graph)
    if generates_gemms(options, device) and (options.autotune or not dispatcher_for(options, device).is_cautious):
        editor = Editor(graph, least_elements=LEAST_ELEMENTS if options.matmul == "auto" else 1)
        for rewrite in (join_sums, join_siblings, move_factors, gather_small_work):
            rewrite(editor)
        if is_inference:
            split_norms(editor, options)
