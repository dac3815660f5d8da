"""What ATen's ops are in the IR. PyTorch's decompositions turn most others into these."""

import importlib

from fusion.frontend.dynamo.ops.table import TABLE, Result, Unsupported

# Importing a module adds its rows. The last builds on the others.
for _module in ("elementwise", "reductions", "movement", "indexing", "factories", "pooling", "foreach"):
    importlib.import_module(f"{__name__}.{_module}")

__all__ = ["TABLE", "Result", "Unsupported"]
