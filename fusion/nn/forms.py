"""The forms in which a `QuantizedTensor` is stored."""

from __future__ import annotations

from typing import NamedTuple

from fusion.nn.schemes import Scheme


class Encoding(NamedTuple):
    """How a quantised tensor holds its values. `torch.save` pickles this class by its path, so it must stay here."""

    scheme: Scheme
    has_columnwise: bool = False
    """True if the tensor holds the columnwise encoding as well as the rowwise one."""
    is_stack: bool = False
    """True if the tensor is a matrix for each group. Otherwise all its leading dims are the rows of one matrix."""
