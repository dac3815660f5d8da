"""What a state dict needs, beyond a quantised weight's plain values, to restore that weight bit for bit.

A load quantises the values again. That gives the old arrays if the values are the master copy. It may not if they are
the dequantised values, because their largest magnitude has been rounded, and so the record then holds the arrays.
"""

from __future__ import annotations

import zlib
from typing import NamedTuple

import torch
from torch import Tensor

from fusion.nn.quantized import QuantizedTensor, encoded, is_symbolic, unrounded


class WeightRecord(NamedTuple):
    has_master: bool = False
    """True if the saved values are the weight's master copy."""
    checksum: int = 0
    """Identifies the values and the scheme that `arrays` belong to, so that an edit of the state dict is not undone."""
    arrays: bytes = b""
    """The weight's arrays, one after another, if quantising the saved values would give others."""


def record_of(weight: Tensor) -> WeightRecord:
    if not isinstance(weight, QuantizedTensor) or weight.is_meta or is_symbolic(weight):
        return WeightRecord()
    values, has_master = unrounded(weight), weight.master is not None
    if not weight.encoding.scheme.stochastic:  # Quantising would draw random numbers.
        again = encoded(values, weight.encoding)
        if all(_bits(old).equal(_bits(new)) for old, new in zip(weight.arrays, again.arrays, strict=True)):
            return WeightRecord(has_master)
    return WeightRecord(has_master, _checksum(weight, values), b"".join(map(_bytes, weight.arrays)))


@torch.no_grad()
def finish_loading(weight: QuantizedTensor, values: Tensor, record: WeightRecord) -> None:
    """Restores the master copy and the arrays of a weight that `values` have just been copied into."""
    if values.shape != weight.shape:  # Torch reports that.
        return
    values = unrounded(values)  # With `keep_vars`, a state dict holds the quantised weight itself.
    if record.has_master:
        weight.keep_master().copy_(values)
    sizes = [array.nbytes for array in weight.arrays]
    if len(record.arrays) == sum(sizes) and record.checksum == _checksum(weight, values):
        parts = torch.split(torch.frombuffer(bytearray(record.arrays), dtype=torch.uint8), sizes)
        weight.set_arrays([part.clone().view(x.dtype).view(x.shape) for part, x in zip(parts, weight.arrays)])


def _checksum(weight: QuantizedTensor, values: Tensor) -> int:
    scheme = weight.encoding.scheme
    layout = f"{scheme.kind} {scheme.format} {scheme.block_rows} {scheme.block_k}"
    return zlib.crc32(_bytes(values), zlib.crc32(layout.encode()))


def _bits(x: Tensor) -> Tensor:
    return x.detach().clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)


def _bytes(x: Tensor) -> bytes:
    return _bits(x).cpu().numpy().tobytes()
