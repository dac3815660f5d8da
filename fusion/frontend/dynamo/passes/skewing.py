"""Matmuls on a large matrix whose rows are misaligned, with no padded copy of it.

Every eighth row of a 16-bit matrix is misaligned by the same amount. So each such set of rows is aligned from some
column on, and the eight sets are one strided batch. The weight's rows are shifted to match. A second, narrow matmul
takes the columns at both ends.

Padding costs nothing where a kernel makes or reads the matrix anyway. So this is only for one that a graph is given or
returns, such as logits and their gradient across a graph break.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, fx

from fusion.frontend.dynamo.nodes import WHY_IN_ATEN, base, example, returned_bases
from fusion.frontend.dynamo.ops.table import aten

SETS = 8
HEAD, TAIL = 64, 128
"""The columns at each end that some set of rows may lack."""
LEAST_COLUMNS = 16 * (HEAD + TAIL)
ROWS_PER_FEATURE = 2 * SETS
"""With fewer, the eight partial sums of the weight's gradient would move over half as much as a padded copy."""


def skew_matmuls(graph: fx.Graph, misaligned: list[fx.Node]) -> None:
    """Rewrites those of the `misaligned` matmuls that need no padding then."""
    returned, readers = returned_bases(graph), dict[fx.Node, list[fx.Node]]()
    for node in misaligned:
        a: Any = node.args[0]
        if node in returned and _form(node) is skewed_linear:
            _replace(node)
        elif base(a).op == "placeholder":
            readers.setdefault(base(a), []).append(node)
    for nodes in readers.values():  # If one reader needs a padded copy, the others may as well read it.
        if all(_form(node) in (skewed_input_gradient, skewed_weight_gradient) for node in nodes):
            for node in nodes:
                _replace(node)


def skewed_linear(x: Tensor, transposed_weight: Tensor) -> Tensor:
    """`x @ transposed_weight`, where the result is the misaligned matrix."""
    x, weight = x.contiguous(), transposed_weight.T.contiguous()
    result = x.new_empty(len(x), len(weight))
    torch.bmm(_by_set(x), _shifted_rows(weight).mT, out=_skewed(result))
    result[:, :HEAD], result[:, -TAIL:] = torch.split(x @ _ends(weight, 0).T, [HEAD, TAIL], 1)
    return result


def skewed_input_gradient(matrix: Tensor, weight: Tensor) -> Tensor:
    """`matrix @ weight`."""
    matrix, weight = matrix.contiguous(), weight.contiguous()
    (step, width), ends = _skew(len(weight)), _ends(matrix, 1)
    for number, rows in enumerate(_by_set(ends)):
        rows[:, number * step : number * step + width - len(weight) + HEAD + TAIL] = 0
    result = ends @ _ends(weight, 0)
    _by_set(result).baddbmm_(_skewed(matrix), _shifted_rows(weight))
    return result


def skewed_weight_gradient(transposed_matrix: Tensor, x: Tensor) -> Tensor:
    """The eight terms of `transposed_matrix @ x`, one for each set of rows."""
    matrix, x = transposed_matrix.T.contiguous(), x.contiguous()
    (columns, features), (step, width) = (matrix.size(1), x.size(1)), _skew(matrix.size(1))
    terms = x.new_empty(SETS, columns, features)
    inner = terms.as_strided((SETS, width, features), ((columns + step) * features, features, 1))
    torch.bmm(_skewed(matrix).mT, _by_set(x), out=inner)
    terms[:, :HEAD], terms[:, -TAIL:] = torch.split(_by_set(_ends(matrix, 1)).mT @ _by_set(x), [HEAD, TAIL], 1)
    return terms


def _skew(columns: int) -> tuple[int, int]:
    """How many columns later each set of rows starts than the one before, and how many columns each has."""
    step = -columns % SETS
    return step, (columns - (SETS - 1) * step) // HEAD * HEAD


def _skewed(matrix: Tensor) -> Tensor:
    (rows, columns), (step, width) = matrix.shape, _skew(matrix.size(1))
    return matrix.as_strided((SETS, rows // SETS, width), (columns + step, SETS * columns, 1))


def _shifted_rows(weight: Tensor) -> Tensor:
    (step, width), features = _skew(len(weight)), weight.size(1)
    return weight.as_strided((SETS, width, features), (step * features, features, 1))


def _by_set(x: Tensor) -> Tensor:
    return x.view(-1, SETS, x.size(1)).transpose(0, 1)


def _ends(x: Tensor, dim: int) -> Tensor:
    return torch.cat([x.narrow(dim, 0, HEAD), x.narrow(dim, x.size(dim) - TAIL, TAIL)], dim)


def _form(node: fx.Node) -> Any:
    """The function that can run a matmul, or None."""
    if node.target is not aten.mm.default:
        return None
    a, b = map(example, node.args)  # type: ignore[arg-type]
    (m, k), n = a.shape, b.size(1)
    if a.itemsize != 2 or not all(isinstance(size, int) for size in (m, n, k)):
        return None

    def fits(rows: int, columns: int, features: int, *matrices: Tensor) -> bool:
        is_aligned = rows % SETS == features % SETS == 0
        return is_aligned and columns >= LEAST_COLUMNS and all(x.is_contiguous() for x in matrices)

    with a.fake_mode:
        if n % SETS:
            return skewed_linear if fits(m, n, k, a, b.T) else None
        if k % SETS:
            return skewed_input_gradient if fits(m, k, n, a, b) else None
        return skewed_weight_gradient if fits(k, m, n, a.T, b) and k >= ROWS_PER_FEATURE * n else None


def _replace(node: fx.Node) -> None:
    function, result = _form(node), example(node)
    with node.graph.inserting_before(node), result.fake_mode:
        call = node.graph.call_function(function, node.args)
        call.meta[WHY_IN_ATEN] = (
            "cuBLAS runs it on eight sets of rows, as the rows of its largest matrix are misaligned"
        )
        if function is skewed_weight_gradient:
            call.meta["val"] = result.new_empty(SETS, *result.shape)
            call = node.graph.call_function(aten.sum.dim_IntList, (call, [0]))
    call.meta["val"] = result
    node.replace_all_uses_with(call)
    node.graph.erase_node(node)
