"""Opens objects that an earlier release pickled, as `torch.save` does with a whole model or a quantised tensor.

A pickle names each class by its module. For a class that has moved, the old name leads to the module that has it now.
"""

import sys

from fusion.nn import op_defs, schemes
from fusion.nn.modules import parameterless
from fusion.nn.op_defs import casts

MOVED = {
    "fusion.nn.forms": schemes,
    "fusion.nn.modules.plumbing": parameterless,
    "fusion.nn.steps": op_defs,
    "fusion.nn.steps.casts": casts,
}


def register_moved_modules() -> None:
    sys.modules.update(MOVED)
