"""The op that carries a scan over tuples through tracing, and its row."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from fusion.backends.aten.tuple_scan import scan_tuples
from fusion.frontend.dynamo.ops.table import Result, imports
from fusion.ir import Tensor
from fusion.ir.combining import CombineFunction
from fusion.ir.tensor import TupleScan


@torch.library.custom_op("fusion::tuple_scan", mutates_args=())
def tuple_scan(leaves: Sequence[torch.Tensor], combiner: str) -> list[torch.Tensor]:
    """The inclusive scan along dim 0 of tensors of one shape. `combiner` is the JSON of a `CombineFunction`."""
    return scan_tuples(CombineFunction.from_json(combiner), leaves, 0)


tuple_scan.register_fake(lambda leaves, combiner: [torch.empty_like(x) for x in leaves])


@imports(torch.ops.fusion.tuple_scan)
def components(outs: Sequence[Result], leaves: Sequence[Tensor], combiner: str) -> list[Tensor]:
    function = CombineFunction.from_json(combiner)
    return [TupleScan(tuple(leaves), out.shape, out.dtype, "tuple", 0, function, n) for n, out in enumerate(outs)]
