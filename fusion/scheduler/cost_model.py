"""The constants with which a target's GEMM kernels are estimated. `gemm/cost.py` has the formulas."""

from dataclasses import dataclass
from typing import Annotated, get_args, get_type_hints

SHARE = "share"
"""The unit of a constant that lies between 0 and 1."""


@dataclass(frozen=True)
class CostModel:
    """Each constant is positive, and is annotated with its unit. `benchmarks/costs` refits them."""

    dram_bytes: Annotated[float, "bytes/cycle"]
    """The rate at which the whole device reads or writes DRAM."""
    l2_bytes: Annotated[float, "bytes/cycle"]
    """The rate at which the whole device reads L2."""
    tma_bytes: Annotated[float, "bytes/cycle"]
    """The rate at which TMA fills the shared memory of one SM."""
    shared_bytes: Annotated[float, "bytes/cycle"]
    """The rate at which the MMAs of one SM read their operands from shared memory."""
    mma_elements: Annotated[float, "elements/cycle"]
    """The rate at which one SM adds a whole k-tile to accumulator elements."""
    epilogue_instructions: Annotated[float, "instructions/cycle"]
    """The rate at which one SM runs the epilogue's instructions, counted for single elements."""
    staged_bytes: Annotated[float, "bytes/cycle"]
    """The rate at which one SM's epilogue moves data through shared memory and TMA."""
    direct_bytes: Annotated[float, "bytes/cycle"]
    """The rate at which one SM's epilogue moves data with the threads' own loads and stores."""
    split_k_elements: Annotated[float, "elements/cycle"]
    """The rate at which CTAs that split K send accumulator elements to each other."""

    launch: Annotated[float, "cycles/launch"]
    cluster_launch: Annotated[float, "cycles/launch"]
    """The further time to launch a kernel that has clusters."""
    tma_latency: Annotated[float, "cycles"]
    shortest_k_tile: Annotated[float, "cycles/k-tile"]
    """The time of the mainloop's own instructions."""
    cooperative_k_tile: Annotated[float, "cycles/k-tile"]
    """The further time for each k-tile when several warpgroups share a tile."""
    zero_filled_row: Annotated[float, "cycles/row"]
    """The time for each row of a TMA box that lies outside its tensor."""
    gathered_line: Annotated[float, "cycles/line"]
    """The time for each 128 bytes of an operand that warps gather."""
    box_row: Annotated[float, "cycles/row"]
    """The least time for each row of a TMA box, however short."""
    partial_line: Annotated[float, "cycles/row"]
    """The time for each row of an epilogue input's box that is shorter than a cache line."""
    transposed_row: Annotated[float, "cycles/row"]
    """The time for each row of an epilogue input's box that is transposed, and so only 16 elements long."""
    epilogue_start: Annotated[float, "cycles/tile"]
    subtile: Annotated[float, "cycles/subtile"]
    """The time to store an epilogue subtile through shared memory."""
    subtile_input: Annotated[float, "cycles/subtile"]
    """The time to wait for a subtile's inputs, if the epilogue has one stage."""
    split_k_barriers: Annotated[float, "cycles/tile"]
    promotion_latency: Annotated[float, "cycles/slice"]
    """The time from the end of a slice's MMAs to the start of the next slice's, without the additions."""
    promotion_k_tile: Annotated[float, "cycles/k-tile"]
    """The time that tensor cores idle for each k-tile of a mainloop with promotion."""
    promotion_mma_tiles: Annotated[float, "cycles/k-tile"]
    """The further idle time if a warpgroup has several MMA tiles, and the columns share B's scales."""
    promotion_column: Annotated[float, "cycles/column"]
    """The time to promote one column of an MMA tile, if the columns share B's scales."""
    scaled_column: Annotated[float, "cycles/column"]
    """The time to promote one column that has its own scale, without reading that scale."""
    cp_async_stall: Annotated[float, "cycles/copy"]
    """The time that tensor cores lose for each `cp.async` of a warp."""

    l2_power: Annotated[float, SHARE]
    """The share of the L2 time that long FP8 GEMMs lose even where L2 keeps up, as they run at the power limit."""
    idle_wave: Annotated[float, SHARE]
    """The share of a partial wave's idle time that is regained, as idle SMs leave power and L2 to the others."""
    idle_dram: Annotated[float, "exponent"]
    """The exponent with which DRAM time grows as fewer SMs are busy."""
    multicast_hindrance: Annotated[float, SHARE]
    """The most that multicast of the smaller operand slows the stream of the larger one."""
    span_tile: Annotated[float, SHARE]
    """The share by which a 16-bit GEMM over spans of rows slows for each further 128 x 128 elements of its tile."""
    pingpong_contention: Annotated[float, SHARE]
    """The share of an epilogue's time that it takes from the other warpgroup's mainloop."""
    pingpong_epilogue: Annotated[float, "factor"]
    """The factor by which an epilogue is slower when one warpgroup runs it beside another's mainloop."""
    wide_pingpong_epilogue: Annotated[float, "factor"]
    """The same factor when two warpgroups run it, and hide each other's latencies."""
    four_warpgroups_epilogue: Annotated[float, "factor"]
    """The factor by which an epilogue is faster when four warpgroups hide each other's latencies."""
    split_k_idle: Annotated[float, SHARE]
    """The share of an epilogue's time in which DRAM idles, while CTAs that split K add their accumulators."""


def units() -> dict[str, str]:
    """The unit of each constant of `CostModel`, by its name."""
    return {name: get_args(hint)[1] for name, hint in get_type_hints(CostModel, include_extras=True).items()}


HOPPER_COSTS = CostModel(
    dram_bytes=2300,
    l2_bytes=6350,
    tma_bytes=157,
    shared_bytes=244,
    mma_elements=34,
    epilogue_instructions=210,
    staged_bytes=38,
    direct_bytes=9,
    split_k_elements=6,
    launch=3100,
    cluster_launch=275,
    tma_latency=1300,
    shortest_k_tile=90,
    cooperative_k_tile=29,
    zero_filled_row=4.8,
    gathered_line=4,
    box_row=1.5,
    partial_line=4,
    transposed_row=5.5,
    epilogue_start=80,
    subtile=120,
    subtile_input=420,
    split_k_barriers=2500,
    promotion_latency=110,
    promotion_k_tile=60,
    promotion_mma_tiles=20,
    promotion_column=0.5,
    scaled_column=0.2,
    cp_async_stall=15,
    l2_power=0.15,
    idle_wave=0.19,
    idle_dram=0.02,
    multicast_hindrance=0.35,
    span_tile=0.15,
    pingpong_contention=0.45,
    pingpong_epilogue=1.25,
    wide_pingpong_epilogue=0.85,
    four_warpgroups_epilogue=0.8,
    split_k_idle=0.5,
)
"""These are fitted to the timings of several hundred configurations, on an H200 and an H100."""
