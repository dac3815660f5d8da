"""Translates ATen ops to the IR. PyTorch's decompositions turn most other ops into the ones that have a row here."""

import importlib

from fusion.frontend.dynamo.ops.table import TABLE, Result, Unsupported

# Dynamo traces some optimiser steps to `prims.fma`, which torch defines only once its partitioner is imported.
importlib.import_module("fusion.frontend.dynamo.internals")

# Importing a module adds its rows. The last builds on the others.
_MODULES = """
    elementwise reductions topk movement indexing embedding_bag searching histogram factories random pooling adaptive
    max_pool_codes tuple_scan foreach
"""
for _module in _MODULES.split():
    importlib.import_module(f"{__name__}.{_module}")

__all__ = ["TABLE", "Result", "Unsupported"]
