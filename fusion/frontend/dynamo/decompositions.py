"""Which of PyTorch's decompositions to trace with."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from fusion.frontend.dynamo.internals import core_aten_decompositions, get_decompositions
from fusion.frontend.dynamo.ops import TABLE
from fusion.frontend.dynamo.ops.table import aten

_BEYOND_CORE = """
    _adaptive_avg_pool2d _batch_norm_no_update _batch_norm_with_update _batch_norm_with_update_functional _fused_dropout
    _log_softmax _native_batch_norm_legit _native_batch_norm_legit_functional _native_batch_norm_legit_no_training
    _softmax batch_norm_backward cauchy copysign dist elu exponential fmax fmin gelu geometric hardtanh
    hypot lcm ldexp leaky_relu log_normal narrow_copy native_batch_norm native_group_norm native_layer_norm permute_copy
    uniform view_copy
"""
_KEPT_WHOLE = """
    _euclidean_dist _scaled_dot_product_flash_attention_for_cpu baddbmm col2im diagonal_backward diagonal_scatter dot isin mv
    unfold_backward vdot
"""
"""ATen is faster at these than their pieces would be."""


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    """Those of all ops that are neither imported as they are, nor left to a library."""
    beyond, whole = ([getattr(aten, name) for name in names.split()] for names in (_BEYOND_CORE, _KEPT_WHOLE))
    table = {**dict(core_aten_decompositions().items()), **get_decompositions(beyond)}
    kept = {*TABLE, *whole}
    return {op: function for op, function in table.items() if op.overloadpacket not in kept}
