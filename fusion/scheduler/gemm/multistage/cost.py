"""Estimates, in cycles, how long a multi-stage GEMM takes. The constants are a target's `CostModel`."""

from __future__ import annotations

import math

from fusion.scheduler.access import ceil_div
from fusion.scheduler.atoms import ACCUMULATOR
from fusion.scheduler.gemm.cost import Estimate, element_cost, soft_maximum
from fusion.scheduler.gemm.multistage.candidates import prefetches_fragments

WIDENING_INSTRUCTIONS = 6
"""The instructions that convert two FP8 codes to FP16."""


class MultistageEstimate(Estimate):
    """A CTA fills its stages, multiplies and stores, one after the other. Only a second CTA on its SM hides waits."""

    def total(self) -> float:
        config, costs, sms = self.config, self.costs, self.device.sm_count
        tiles = self._tiles_and_waves(self._resident)[0] * config.split_k
        each_sm = math.ceil(tiles / sms)
        k_tile, epilogue = self._busy_k_tile(min(tiles, sms)), self._whole_epilogue()
        # Without fragments loaded ahead, the first `ldmatrix` after each barrier is a wait as long again.
        barrier = costs.shortest_k_tile * (1 if prefetches_fragments(self.problem, config.per_warpgroup) else 2)
        mainloop = self._k_tiles * max(k_tile + barrier, costs.tma_latency / (config.stages - 1))
        alone, busy = costs.tma_latency + mainloop + epilogue, self._k_tiles * k_tile
        shared = busy + costs.pingpong_contention * (alone - busy)
        compute = max(ceil_div(each_sm, config.ctas_per_sm) * alone, each_sm * shared)
        return costs.launch * (2 if config.split_k > 1 else 1) + soft_maximum(4, compute, self._dram())

    def lower_bound(self) -> float:
        """Its candidates are complete from the start."""
        return self.total()

    @property
    def _resident(self) -> int:
        return self.config.persistent_clusters or 1

    def _busy_k_tile(self, busy_sms: float) -> float:
        """The time for which a k-tile occupies the slowest resource of its SM."""
        problem, config, costs, own = self.problem, self.config, self.costs, self.config.per_warpgroup
        rows, columns = config.tile_m * len(problem.a), config.tile_n * len(problem.b)
        k_blocks = problem.tile_k_bytes // config.atoms.mma_ss.k_bytes
        mmas = rows * columns / costs.mma_elements * k_blocks / 4 * (2 if problem.widens_fp8(config) else 1)
        a_bytes, b_bytes = rows * problem.a_row_bytes, columns * problem.tile_k_bytes
        read = a_bytes * config.warpgroups_n + b_bytes * config.warps_per_tile
        # Rows past the end of an operand are filled with zeros, and cost L2 nothing.
        fetched = a_bytes * min(self.sizes.m / config.tile_m, 1) + b_bytes * min(self.sizes.n / config.tile_n, 1)
        instructions = problem.accumulator_registers(own) * (1 + problem.has_column_scales(own)) * bool(own.promotion_n)
        if problem.widens_fp8(config):
            warp_rows = own.mma_tiles * ACCUMULATOR.rows * len(problem.a) + own.tile_n * len(problem.b)
            instructions += warp_rows * k_blocks // 2 * WIDENING_INSTRUCTIONS
        issue = instructions * config.consumer_warpgroups * costs.dequantizing_issue + self._dequantization()[0]
        return soft_maximum(
            4,
            mmas,
            issue,
            (read + a_bytes + b_bytes) / costs.shared_bytes,
            fetched / costs.tma_bytes,
            fetched * busy_sms / costs.l2_bytes,
        )

    def _whole_epilogue(self) -> float:
        config, costs, each = self.config, self.costs, element_cost(self.problem)
        elements = config.tile_m * config.tile_n
        # Without `stmatrix`, a transposed result reaches its slot element by element, which takes as long again.
        staged = self.problem.staged_accesses(config.per_warpgroup).values()
        transposed = sum(x.view.buffer.dtype.itemsize for x in staged if x.view.inner == self.problem.m)
        moving = (each.moved_bytes + transposed) / (
            costs.staged_bytes if config.epilogue_stages else costs.direct_bytes
        )
        issue = (
            each.instructions / costs.epilogue_instructions * (1 + costs.epilogue_stalls / config.consumer_warpgroups)
        )
        waits = costs.tma_latency * bool(each.loaded_bytes)
        if config.split_k > 1:  # Each CTA writes its partial sums, and the last one reads them all.
            sums = elements * len(self.problem.contraction.results) * (1 + config.split_k)
            waits += costs.split_k_barriers + sums / costs.split_k_elements
        return costs.epilogue_start + waits + elements * (moving + issue)
