"""Gives each group along K its own tensor maps, where its matrices have extents that only the device knows.

Packed groups each have their own row length. Ragged groups end inside a k-tile, and need a map that ends there, so that
TMA fills the rest with zeros. At its first tile in a group, each CTA writes that group's maps to global memory. All
CTAs write the same bytes, so they need not wait for each other.
"""

from __future__ import annotations

from collections.abc import Sequence

from fusion.ir.arithmetic import all_of
from fusion.ir.dtypes import DataType
from fusion.ir.index import less
from fusion.ir.scalar import Scalar, as_index
from fusion.lowering.tile.cta import Cta
from fusion.lowering.tile.statements import Box
from fusion.lowering.tile.work_tiles import TileGrid, WorkTile
from fusion.scheduler.contraction import span_along
from fusion.scheduler.schedule.buffers import GLOBAL, SHARED, Buffer, load
from fusion.scheduler.tma import TensorMap

MAP_WORDS = 16
"""A tensor map has 128 bytes."""


class GroupMaps:
    def __init__(self, cta: Cta, grid: TileGrid, tensor_maps: Sequence[TensorMap], *, is_packed: bool) -> None:
        self._cta, self._tensor_maps, self._is_packed = cta, list(tensor_maps), is_packed
        self._stored = Buffer("maps", DataType.UInt64, GLOBAL, grid.batch.extent * len(tensor_maps) * MAP_WORDS)
        self._draft = Buffer("draft", DataType.UInt64, SHARED, as_index(MAP_WORDS), alignment=8 * MAP_WORDS)

    def write(self, tile: WorkTile) -> None:
        """Writes the maps of the tile's group, unless this CTA has done so already."""
        cta, k = self._cta, tile.grid.k
        with cta.when(all_of((tile.starts_group, less(0, tile.k_tiles)))):
            for tensor_map in self._tensor_maps:
                view, common = tensor_map.view, (self._first_word(tile, tensor_map), self._draft, tensor_map)
                if self._is_packed:
                    offset, length = view.start + tile.origin[k] * view.outer.extent, tile.k_tiles * tile.grid.tile_k
                    cta.call("store_packed_tensor_map", *common, view.buffer, offset, length, writes=self._stored)
                else:
                    (dim,) = (number for number, each in enumerate(view.dims) if each.axis == k)
                    cta.call(f"store_cropped_tensor_map<{dim}>", *common, span_along(k)[1], writes=self._stored)

    def redirect(self, tile: WorkTile, box: Box) -> Box:
        """The same box in the map of the tile's group. In a packed group's map, K counts from the group's start."""
        k, *others = box.coordinates
        coordinates = tile.k_tile * tile.grid.tile_k if self._is_packed else k, *others
        return Box(box.tensor_map, coordinates, self._first_word(tile, box.tensor_map))

    def _first_word(self, tile: WorkTile, tensor_map: TensorMap) -> Scalar:
        number = tile.batch * len(self._tensor_maps) + self._tensor_maps.index(tensor_map)
        return load(self._stored, number * MAP_WORDS)
