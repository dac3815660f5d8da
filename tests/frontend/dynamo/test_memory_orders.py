"""An intermediate is laid out for its readers, and whatever the caller or an op can see keeps eager's strides."""

import re

import pytest
import torch
import torch.nn.functional as F
from frontend.dynamo.against_eager import check, trained
from support import long

import fusion

WIDTH = 32


def states(signal, weight):
    """A residual stream that starts transposed, as it does after a convolution."""
    x = signal.transpose(1, 2).sin()
    found = [x]
    for _ in range(3):
        x = x + F.layer_norm(x, [WIDTH]) @ weight
        found.append(x)
    return found


def encoder(signal, weight):
    return F.layer_norm(states(signal, weight)[-1], [WIDTH])


def operands():
    return trained(2, WIDTH, 20), (torch.randn(WIDTH, WIDTH) / 8).requires_grad_()


@pytest.mark.parametrize("trains", [False, long(True)])
def test_a_transposed_stream_is_stored_in_rows(trains):
    with torch.set_grad_enabled(trains):
        report = fusion.explain(encoder, *operands(), backend="cpu")
    forward = "\n".join(report.plan).partition("backward graph")[0]
    assert set(re.findall(r"allocate float32\[2, 20, 32\], strides (.*)", forward)) == {"(640, 32, 1)"}


PROGRAMS = {
    "hidden": encoder,
    "returned": lambda *given: states(*given)[-1],
    "all returned": states,
    "addressed": lambda *given: (each := states(*given))[2].as_strided((8, 8), (1, 8)) + each[-1].mean(-1).sum(),
}


@pytest.mark.parametrize("backend", ["aten", long("cpu"), long("emulator"), "cuda"], indirect=True)
@pytest.mark.parametrize("dynamic", [False, long(True)])
@pytest.mark.parametrize("name", ["returned", *map(long, ["hidden", "all returned", "addressed"])])
def test_values_and_visible_strides_are_eagers(backend, name, dynamic):
    check(backend, PROGRAMS[name], *operands(), dynamic=dynamic)


@pytest.mark.parametrize("destination", ["meta", long(torch.float8_e5m2fnuz)])
def test_a_copy_that_aten_makes_has_eagers_strides(destination):
    def function(*given):
        x = states(*given)[-1]
        return x.to(destination), F.layer_norm(x, [WIDTH])

    ours = torch.compile(function, backend="fusion", options={"backend": "aten", "strict": True})
    given = [x.detach() for x in operands()]
    assert [x.stride() for x in ours(*given)] == [x.stride() for x in function(*given)]
