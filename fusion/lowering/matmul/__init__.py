"""Lowers a matmul's schedule. It starts as the plain program of one team of warps, and each pass fills in a part."""

from fusion.lowering.matmul.circular_buffer import circular_buffer
from fusion.lowering.matmul.edges import fetch_edges
from fusion.lowering.matmul.epilogue import lower_epilogue
from fusion.lowering.matmul.group_maps import map_each_group
from fusion.lowering.matmul.promotion import promote
from fusion.lowering.matmul.row_sums import sum_rows
from fusion.lowering.matmul.runs import reduce_runs
from fusion.lowering.matmul.split_k import join_splits
from fusion.lowering.simt.unswitch import unswitch
from fusion.lowering.simt.vectorize import vectorize

PASSES = (
    map_each_group,
    promote,
    join_splits,
    fetch_edges,
    sum_rows,
    reduce_runs,
    lower_epilogue,
    circular_buffer,
    unswitch,
    vectorize,
)
