"""The tile layer: the parts from which tensor-core kernels are written. `lowering/programs` has the kernels.

A program is Python that runs once, at compile time, and emits kernel IR through a `Cta`. It works on register
`Fragment`s and swizzled `SharedTile`s, with typed statements: `Copy`, `Mma`, `Map` and `ReduceRows`. Warps hand tiles
to each other through `Pipeline`s, or load them together through a `MultistagePipeline`.
A `TileScheduler` says which output tiles each CTA computes. The program states the order in which
instructions are issued and awaited, as that order is its tuning.

`select_instructions` then turns each typed statement into the instructions of its atom.
"""
