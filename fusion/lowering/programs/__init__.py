"""The tensor-core kernels, each written as a program over `lowering/tile`."""
