"""Chooses how a linear layer and its loss run, from their sizes and from what else needs the logits."""

from __future__ import annotations

import math
import sys
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fusion.frontend.dynamo.attention.examples import Mismatch, value_of
from fusion.frontend.dynamo.importing.matmuls import dispatcher_for, generates_gemms
from fusion.frontend.dynamo.losses.methods import Method, Plan
from fusion.frontend.dynamo.losses.patterns import LinearLoss
from fusion.frontend.dynamo.nodes import traced_value
from fusion.frontend.dynamo.options import Options
from fusion.ir.layout import VECTOR_BYTES

BLOCK_WIDTH = 64
"""The classes in each block that an epilogue summarises. It divides the width of the fastest tile, which is 192."""
LEAST_BYTES = 32 << 20
"""The passes over smaller logits take no longer than the launches that fusing them adds."""
CLASSES_PER_FEATURE = 4
"""With fewer, the passes that fusing adds over the input cost as much as those that it saves over the logits."""
CHUNKS = 4
"""The weight's gradient is summed over this many in its own type, and over more only in FP32."""
MOST_CHUNKS = 16
ROWS_PER_FEATURE = 8
"""With this many, the weight's gradient is small beside the logits, even in FP32."""


def choose(found: LinearLoss, options: Options, *, trains: bool, is_separable: bool) -> Plan:
    """`is_separable` says that the gradients come from one number. Raises `Mismatch` if fusing would gain nothing."""
    logits, squash = value_of(found.linear), found.labelled.path.squash
    if any(traced_value(size) is None for size in (*value_of(found.x).shape, logits.size(-1))):
        raise Mismatch("its sizes depend on data")
    classes, features = traced_value(logits.size(-1)), traced_value(value_of(found.x).size(-1))
    count = math.prod(logits.shape[:-1])
    rows, nbytes = traced_value(count), traced_value(logits.numel()) * logits.itemsize
    if not rows * classes * features:
        raise Mismatch
    refusal = _kernel_refusal(found, options, nbytes, classes / features)
    width = None if refusal is not None else BLOCK_WIDTH
    trains_weight = trains and value_of(found.weight).requires_grad
    # FP16 has too little range for gradients that a loss scaler has not scaled yet.
    is_early = trains and is_separable and logits.dtype is not torch.half
    may_chunk = not found.others and (trains or width is None) and not (trains_weight and rows <= features)
    # Chunks need guards on their sizes, which Dynamo refuses where the user has promised a range.
    may_split = isinstance(count, int) or not statically_known_true(count < sys.maxsize // 2)
    may_chunk = may_chunk and may_split and rows >= 2 * CHUNKS
    # A fourth matmul is taken only to save twice as much memory.
    if may_chunk and nbytes > options.logits_bytes * (2 if trains and not is_early else 1):
        has_room = width is not None and rows >= ROWS_PER_FEATURE * features
        may_be_many = has_room or logits.itemsize >= 4 or not trains_weight
        chunks = _chunks(nbytes, rows, options) if may_be_many else CHUNKS
        in_fp32 = has_room and chunks > CHUNKS
        method = Method.EARLY if is_early else Method.RECOMPUTED
        return Plan(method, logits.dtype, squash, width, chunks, width or 1, in_fp32)
    if refusal is not None:
        raise Mismatch(refusal)
    # Whole logits are stored either way, so the kernel would spare only a pass over them.
    if (trains or found.others) and (dispatcher := dispatcher_for(options, logits.device)).is_cautious:
        raise Mismatch(dispatcher.caution("cuBLAS").reason)
    if found.others and classes % BLOCK_WIDTH:
        # The padded logits must be copied, and exponentials would be a third tensor of that size. So the kernel that
        # copies them takes their sums, and their gradient overwrites them. Without a bias, cuBLAS needs no copy.
        if found.bias is None or not trains:
            raise Mismatch(f"its logits are needed, and its classes are no multiple of {BLOCK_WIDTH}")
        width = None
    return Plan(Method.WHOLE, logits.dtype, squash, width, alignment=BLOCK_WIDTH)


def _chunks(nbytes: int, rows: int, options: Options) -> int:
    """A power of two, so that the chunks are often equal. Each of them reads and writes the weight's gradient."""
    chunks = CHUNKS
    while chunks < MOST_CHUNKS and nbytes > 4 * options.logits_bytes * chunks and rows >= 4 * chunks:
        chunks *= 2
    return chunks


def _is_aligned(x: torch.Tensor, dtype: torch.dtype) -> bool:
    """Whether the rows of an operand start at whole vectors."""
    vector = VECTOR_BYTES // dtype.itemsize
    strides = [traced_value(stride) for size, stride in zip(x.shape, x.stride()) if traced_value(size) > 1]
    return 1 in strides[-2:] and all(n % vector == 0 for n in (*({*strides} - {1}), traced_value(x.storage_offset())))


def _kernel_refusal(found: LinearLoss, options: Options, nbytes: int, classes_per_feature: float) -> str | None:
    """Why no GEMM's epilogue should summarise the logits. It is empty where no matmul at all gets a kernel."""
    logits: Any = value_of(found.linear)
    if logits.device.type not in ("cpu", "cuda") or not generates_gemms(options, logits.device):
        return ""
    if logits.dtype not in (torch.bfloat16, torch.half):
        return "its logits are neither BF16 nor FP16"
    if not all(_is_aligned(value_of(each), logits.dtype) for each in (found.x, found.weight)):
        return "the rows of an operand do not start at multiples of 16 bytes"
    if (loss := found.labelled.loss) and loss["smoothing"] and found.labelled.path.squash.cap is not None:
        return "it has both label smoothing and a soft cap"
    if options.matmul == "auto" and (nbytes < LEAST_BYTES or classes_per_feature < CLASSES_PER_FEATURE):
        return "its logits are too small for that to pay"
    return None
