"""The layouts that DeepGEMM's kernels need for scales. fusion's kernels take any, so these serve existing callers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from fusion.gemm.checks import TMA_BYTES, bad_ends, either_name, expect_contiguous, expect_dtype, matched_sizes
from fusion.gemm.graphs import declare
from fusion.gemm.settings import (
    LIMITS,
    get_mk_alignment_for_contiguous_layout,
    get_theoretical_mk_alignment_for_contiguous_layout,
    set_mk_alignment_for_contiguous_layout,
)
from fusion.gemm.utils.arguments import expect_positive, expect_shape, matrix_dims
from fusion.gemm.utils.computing import Job, computing, returning
from fusion.gemm.utils.sizes import align, ceil_div, get_tma_aligned_size
from fusion.ir import DataType, Graph, Tensor, functions
from fusion.ir.formats import bitwise
from fusion.ir.formats.scale_layouts import RowGroups, regroup
from fusion.ir.functions import reduce_max, where
from fusion.ir.primitives import broadcast, cast, permute, require
from fusion.ir.reshaping import pad_to_multiples

__all__ = [
    "get_k_alignment_for_contiguous_layout",
    "get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor",
    "get_m_alignment_for_contiguous_layout",
    "get_mk_alignment_for_contiguous_layout",
    "get_mn_major_tma_aligned_packed_ue8m0_tensor",
    "get_mn_major_tma_aligned_tensor",
    "get_theoretical_mk_alignment_for_contiguous_layout",
    "get_tma_aligned_size",
    "set_mk_alignment_for_contiguous_layout",
    "transform_sf_into_required_layout",
]

get_k_alignment_for_contiguous_layout = get_mk_alignment_for_contiguous_layout
get_m_alignment_for_contiguous_layout = get_mk_alignment_for_contiguous_layout

MAX_K_GROUPS = 128
_ROWS = TMA_BYTES // 4
"""A column of FP32 or packed scales is padded to a multiple of this many rows, for TMA."""


def get_mn_major_tma_aligned_tensor(sf: torch.Tensor) -> torch.Tensor:
    """FP32 scales `[(G,) MN, K]` in MN-major layout, with columns aligned to 16 bytes. It may be `sf` itself."""
    is_scales = isinstance(sf, torch.Tensor) and sf.dtype == torch.float32 and sf.dim() in (2, 3)
    if is_scales and sf.stride() == _strides(sf.shape):
        return sf
    return _as_mn_major(_transpose((False,), (sf,))[0], sf.size(-2))


def get_mn_major_tma_aligned_packed_ue8m0_tensor(
    sf: torch.Tensor, psum_layout: torch.Tensor | None = None
) -> torch.Tensor:
    """The scales' exponent bytes, packed four along K to an int32, in MN-major layout with aligned columns.

    Rows that are in no group of `psum_layout` become zero.
    """
    if psum_layout is None:
        (columns,) = _transpose((True,), (sf,))
    else:
        (columns,) = _transpose_groups((LIMITS.mk_alignment,), (sf, psum_layout))
    return _as_mn_major(columns, sf.size(-2))


def get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor(
    sf: torch.Tensor,
    grouped_layout: torch.Tensor | None = None,
    ks_cpu: Sequence[int] | None = None,
    gran_k: int = 128,
    k_alignment: int = 128,
    use_psum_layout: bool = False,
    *,
    ks_tensor: torch.Tensor | None = None,
    ks: Sequence[int] | None = None,
) -> torch.Tensor:
    """The exponent bytes of `[K blocks, MN]`, four rows to an int32, with each group zero-padded by itself.

    `ks_tensor` and `ks` are older names of `grouped_layout` and `ks_cpu`.
    """
    layout, sizes = either_name("grouped_layout", grouped_layout, ks_tensor), either_name("ks_cpu", ks_cpu, ks)
    if layout is None:
        raise RuntimeError("grouped_layout is None, but it must be a tensor")
    matched_sizes(sf=(sf, "km"), grouped_layout=(layout, "g"))
    expect_positive("gran_k", gran_k)
    rows = _packed_rows(sizes, layout.size(0), sf.size(0), gran_k, use_psum_layout)
    return _pack_k_groups((gran_k, k_alignment, use_psum_layout), (sf, layout))[0][:rows]


def transform_sf_into_required_layout(
    sf: torch.Tensor, mn: int, k: int, recipe: Sequence[int] | None = None, *args: Any, **kwargs: Any
) -> torch.Tensor:
    """Checks FP32 scales against a recipe, and lays them out as DeepGEMM does on Hopper.

    The rest is `num_groups=None, is_sfa=None, disable_ue8m0_cast=False, psum_layout=None`. In the older signature it is
    `recipe_ab, num_groups, is_sfa, disable_ue8m0_cast`, and a recipe of two numbers goes in `recipe_ab`.
    """
    read = _older_arguments if _is_older(recipe, args, kwargs) else _arguments
    block, groups = read(recipe, *args, **kwargs)
    if block not in ((1, 128), (128, 128)):
        raise RuntimeError(f"the recipe has blocks of {block}, but only (1, 128) and (128, 128) have a required layout")
    matrix_dims("sf", sf)
    expect_dtype("sf", sf, torch.float32)
    shape = (*(() if groups is None else (groups,)), ceil_div(mn, block[0]), ceil_div(k, block[1]))
    expect_shape("sf", sf, shape, "for these sizes and this recipe")
    if block[0] == 1:
        return get_mn_major_tma_aligned_tensor(sf)
    if not (sf.is_contiguous() or sf.mT.is_contiguous()):
        raise RuntimeError(f"sf has strides {list(sf.stride())}, but it or its transpose must be contiguous")
    return sf


def _is_older(recipe: Sequence[int] | None, args: Sequence[object], kwargs: dict[str, object]) -> bool:
    """True for a call in DeepGEMM's older signature, where `num_groups` comes one position later."""
    if recipe is None or "recipe_ab" in kwargs or (args and isinstance(args[0], tuple | list)):
        return True
    if len(args) < 2:
        return bool(args) and "num_groups" in kwargs
    return len(recipe) == 3 and not isinstance(args[1], bool)


def _arguments(
    recipe: Sequence[int] | None,
    num_groups: int | None = None,
    is_sfa: bool | None = None,
    disable_ue8m0_cast: bool = False,
    psum_layout: torch.Tensor | None = None,
) -> tuple[tuple[int, ...], int | None]:
    """The block size `(gran_mn, gran_k)` and the number of groups. The last two arguments concern only packing."""
    if not isinstance(recipe, tuple | list) or len(recipe) not in (2, 3):
        raise RuntimeError(f"recipe is {recipe!r}, but it must be (gran_m, gran_n, gran_k) or (gran_mn, gran_k)")
    if (is_sfa is None) != (len(recipe) == 2):
        raise RuntimeError(f"is_sfa is {is_sfa}, but it must be given with a recipe of three numbers, and only then")
    return (recipe[0 if is_sfa else -2], recipe[-1]), num_groups


def _older_arguments(
    recipe: Sequence[int] | None,
    recipe_ab: Sequence[int] | None = None,
    num_groups: int | None = None,
    is_sfa: bool | None = None,
    disable_ue8m0_cast: bool = False,
) -> tuple[tuple[int, ...], int | None]:
    if (recipe is None) == (recipe_ab is None):
        raise RuntimeError(f"recipe is {recipe!r} and recipe_ab is {recipe_ab!r}, but exactly one must be given")
    return _arguments(recipe, num_groups, is_sfa) if recipe_ab is None else _arguments(recipe_ab, num_groups)


def _strides(shape: Sequence[int]) -> tuple[int, ...]:
    column_stride = align(shape[-2], _ROWS)
    return (shape[-1] * column_stride, 1, column_stride)[-len(shape) :]


def _as_mn_major(columns: torch.Tensor, mn: int) -> torch.Tensor:
    """Views padded, transposed scales `[(G,) K, padded MN]` as `[(G,) MN, K]`."""
    shape = (*columns.shape[:-2], mn, columns.size(-2))
    return columns.as_strided(shape, _strides(shape))


@computing
def _transpose(packs: bool, sf: torch.Tensor) -> Job:
    dims = matrix_dims("sf", sf)
    expect_dtype("sf", sf, torch.float32)
    return Job(_transpose_graph, (dims, bool(packs)))


def _transpose_graph(dims: str, packs: bool) -> Graph:
    sf = declare(dims, torch.float32, ())
    return returning([sf], _transposed(bitwise.pack_ue8m0(sf, -1) if packs else sf))


@computing
def _transpose_groups(alignment: int, sf: torch.Tensor, psum_layout: torch.Tensor) -> Job:
    matched_sizes(sf=(sf, "mk"), psum_layout=(psum_layout, "g"))
    expect_dtype("sf", sf, torch.float32)
    expect_dtype("psum_layout", psum_layout, torch.int32)
    return Job(_transpose_groups_graph, (alignment,))


def _transpose_groups_graph(alignment: int) -> Graph:
    sf, ends = declare("mk", torch.float32, ()), declare("g", torch.int32, ())
    groups = RowGroups.of_ends(cast(ends, DataType.Int), alignment, sf.shape[0], bad_ends("psum_layout", "M"))
    _, inside = groups.places(sf.shape[0])
    words = bitwise.pack_ue8m0(sf, -1)
    is_used = broadcast(reduce_max(inside, 1), words.shape, [0])
    return returning([sf, ends], _transposed(where(is_used, words, 0)))


def _transposed(x: Tensor) -> Tensor:
    padded = pad_to_multiples(x, (*[1] * (x.rank - 2), _ROWS, 1))
    return permute(padded, (*range(x.rank - 2), x.rank - 1, x.rank - 2))


def _packed_rows(sizes: Sequence[int] | None, groups: int, blocks: int, gran_k: int, has_ends: bool) -> int | None:
    """The rows of the result, or None if only the device knows how many of them the groups fill."""
    if not sizes and has_ends:
        return None
    if sizes is None or len(sizes) != groups or any(size < 0 for size in sizes):
        raise RuntimeError(f"ks_cpu is {sizes!r}, but it must list the {groups} sizes that grouped_layout has")
    if not has_ends and (needed := sum(ceil_div(size, gran_k) for size in sizes)) != blocks:
        raise RuntimeError(f"sf has {blocks} rows, but for ks_cpu and gran_k it must have {needed}")
    return sum(ceil_div(size, 4 * gran_k) for size in sizes)


@computing
def _pack_k_groups(gran_k: int, k_alignment: int, has_ends: bool, sf: torch.Tensor, layout: torch.Tensor) -> Job:
    expect_positive("k_alignment", k_alignment)
    for name, x, dtype in (("sf", sf, torch.float32), ("grouped_layout", layout, torch.int32)):
        expect_dtype(name, x, dtype)
        expect_contiguous(name, x)
    if sf.size(1) % _ROWS:
        raise RuntimeError(f"sf has {sf.size(1)} columns, but it must have a multiple of {_ROWS}")
    if layout.size(0) > MAX_K_GROUPS:
        raise RuntimeError(f"grouped_layout has {layout.size(0)} groups, but it must have at most {MAX_K_GROUPS}")
    return Job(_k_group_graph, (gran_k, k_alignment if has_ends else None))


def _k_group_graph(gran_k: int, alignment: int | None) -> Graph:
    """Packs the groups' scales into as many rows as groups of any sizes could fill, so new sizes compile nothing."""
    sf, layout = declare("km", torch.float32, ()), declare("g", torch.int32, ())
    given = cast(layout, DataType.Int)
    if alignment is not None:
        longest = sf.shape[0] * gran_k + layout.shape[0] * alignment
        given = RowGroups.of_ends(given, alignment, longest, bad_ends("grouped_layout", "K")).sizes
    message = "grouped_layout must hold sizes that are not negative, and sf must have a row for each of their blocks"
    blocks = functions.ceil_div(require(given, given >= 0, message), gran_k)
    padded = RowGroups.of_sizes(functions.ceil_div(blocks, 4) * 4)
    rows = (sf.shape[0] + layout.shape[0] * 3) // 4 * 4
    spaced = regroup(sf, RowGroups.of_sizes(blocks), padded.starts, rows, message)
    return returning([sf, layout], bitwise.pack_ue8m0(spaced, 0))
