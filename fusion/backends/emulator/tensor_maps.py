"""Checks and encodes tensor maps, as `cuTensorMapEncodeTiled` does for a GPU."""

import ctypes

from fusion.backends.code import TensorMapLayout

MAX_RANK = 5
MAX_BOX_SIDE = 256
MAX_EXTENT = 1 << 32
STRIDE_LIMIT = 1 << 40
ALIGNMENT = 16
ROW_BYTES = (16, 32, 64, 128)


class TensorMap(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("address", ctypes.c_void_p),
        ("tensor_end", ctypes.c_void_p),
        ("extents", ctypes.c_int64 * MAX_RANK),
        ("stride_bytes", ctypes.c_int64 * MAX_RANK),
        ("box", ctypes.c_int * MAX_RANK),
        ("rank", ctypes.c_uint8),
        ("rounds_to_tf32", ctypes.c_bool),
        ("is_swizzled", ctypes.c_bool),
        ("is_steady", ctypes.c_bool),
    )


def encode(name: str, layout: TensorMapLayout, address: int, span_bytes: int, *, is_steady: bool) -> TensorMap:
    dims = layout.extents, (layout.itemsize, *layout.stride_bytes), layout.box
    bounds = address + layout.start_bytes, address + span_bytes
    flags = layout.rounds_to_tf32, layout.is_swizzled, is_steady
    return TensorMap(name.encode(), *bounds, *dims, len(layout.extents), *flags)


def find_problem(layout: TensorMapLayout, address: int, span_bytes: int) -> str | None:
    """Says why the map is invalid for a tensor at `address`, as a phrase to follow the map's name, or gives None."""
    extents, strides, box, itemsize = layout.extents, layout.stride_bytes, layout.box, layout.itemsize
    if not 1 <= len(extents) <= MAX_RANK:
        return f"has rank {len(extents)}, outside 1 to {MAX_RANK}"
    if len(box) != len(extents) or len(strides) != len(extents) - 1:
        return f"has {len(extents)} extents, but {len(strides)} strides and {len(box)} box sides"
    if itemsize not in ((4,) if layout.rounds_to_tf32 else (1, 2, 4, 8)):
        return f"has no data type for elements of {itemsize} bytes"
    if not all(1 <= extent <= MAX_EXTENT for extent in extents):
        return f"has the extents {extents}, outside 1 to 2**32"
    if not all(0 <= stride < STRIDE_LIMIT and stride % ALIGNMENT == 0 for stride in strides):
        return f"has the strides {strides}, which must be multiples of {ALIGNMENT} bytes below 2**40"
    if not all(1 <= side <= MAX_BOX_SIDE for side in box):
        return f"has the box sides {box}, outside 1 to {MAX_BOX_SIDE}"
    if (row := box[0] * itemsize) % ALIGNMENT or (layout.is_swizzled and row < max(ROW_BYTES) and row not in ROW_BYTES):
        return f"has box rows of {row} bytes, not one of {ROW_BYTES} or a longer multiple of {ALIGNMENT}"
    if (address + layout.start_bytes) % ALIGNMENT:
        return f"starts at an address that is not a multiple of {ALIGNMENT} bytes"
    # Of the dims with one stride, all but the first slide a window along the first, so each box is checked instead.
    lengths = dict(reversed([*zip((itemsize, *strides), extents)]))
    end = layout.start_bytes + itemsize + sum((n - 1) * stride for stride, n in lengths.items())
    if layout.start_bytes < 0 or end > span_bytes:
        return f"covers bytes {layout.start_bytes} to {end} of a tensor that spans {span_bytes}"
    return None
