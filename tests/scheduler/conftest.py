import re

import pytest
from support import need_clusters

from fusion.ir.passes import specialize


@pytest.fixture
def force(monkeypatch):
    """Fixes a scheduler's parameters for the first kernel, or for `all_passes`.

    A kernel that combines partial results is left to the heuristics.
    """
    forced, asked = [], []

    def set_params(scheduler, params, *, all_passes=False):
        if re.search("cluster=[2-8]", repr(params)):
            need_clusters()
        forced.append(scheduler)
        heuristic = scheduler.choose

        def choose(formulas, sizes, target):
            is_first = all(load.attr.name.startswith("in") for load in formulas.loads)
            if formulas.combines_partials or not (is_first or all_passes):
                return heuristic(formulas, sizes, target)
            asked.append(scheduler)
            return params

        monkeypatch.setattr(scheduler, "choose", choose)

    yield set_params
    assert asked or not forced, "the program went to another scheduler"


@pytest.fixture
def symbolic_rows(monkeypatch):
    monkeypatch.setattr(specialize, "CONSTANT_LENGTHS", 0)
