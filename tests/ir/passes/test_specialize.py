"""Calls share a key when the same code is right for them, and only then."""

import pytest
import torch

import fusion
from fusion.ir.binding import bind
from fusion.ir.index import known_divisor
from fusion.ir.passes.specialize import CONSTANT_LENGTHS, Specialization, Specializer
from fusion.ir.scalar import ONE, ZERO


def specializer(function=lambda ops, x: ops.neg(x), count=1):
    """A function from the arguments of a call to their class."""
    with fusion.FusionDefinition() as fd:
        fd.add_output(function(fd.ops, *(fd.define_tensor([-1, -1]) for _ in range(count))))
    owner = Specializer(fd._recorded().graph())
    return lambda *inputs: Specialization(owner, inputs, bind(owner.graph, inputs), on_host=True)


def test_the_batch_size_is_not_in_the_key():
    specialize = specializer()
    assert len({specialize(torch.empty(rows, 64)).key for rows in (2, 3, 16, 1000, 1024)}) == 1


def test_all_that_decides_the_code_is_in_the_key():
    specialize = specializer()
    inputs = [
        torch.empty(8, 64),
        torch.empty(1, 64),
        torch.empty(0, 64),
        torch.empty(8, 1),
        torch.empty(64, 8).T,
        torch.empty(8, 65)[:, :64],
        torch.empty(8, 80)[:, :64],
        torch.empty(8, 128)[:, ::2],
        torch.empty(64).expand(8, 64),
        torch.empty(8 * 64 + 1)[1:].view(8, 64),
    ]
    assert len({specialize(x).key for x in inputs}) == len(inputs)


def test_a_row_length_is_a_constant_until_several_have_been_seen():
    specialize = specializer()
    lengths = [64 * (number + 1) for number in range(CONSTANT_LENGTHS + 2)]
    rows = [specialize(torch.empty(8, length)).graph().inputs[0].shape[1] for length in [*lengths, lengths[0]]]
    assert [row.value for row in rows[:CONSTANT_LENGTHS]] == lengths[:CONSTANT_LENGTHS]
    assert not rows[-2].is_constant and rows[-2] is rows[-3]
    assert rows[-1] is rows[0]


@pytest.mark.parametrize(("length", "divisor"), [(4096, 16), (40, 8), (6, 2), (67, 1)])
def test_a_run_time_length_keeps_what_divides_it(length, divisor):
    specialize = specializer()
    for number in range(CONSTANT_LENGTHS):
        specialize(torch.empty(8, 1000 + number))
    assert known_divisor(specialize(torch.empty(8, length)).graph().inputs[0].shape[1]) == divisor


def test_extents_that_must_be_equal_become_one():
    first, second = specializer(lambda ops, x, y: ops.add(x, y), 2)(torch.empty(5, 7), torch.empty(5, 7)).graph().inputs
    assert first.shape == second.shape and not first.shape[0].is_constant


def test_extents_that_happen_to_be_equal_stay_apart():
    specialize = specializer(lambda ops, x, y: ops.cat([x, y], 0), 2)
    equal, unequal = (specialize(torch.empty(5, 8), torch.empty(rows, 8)) for rows in (5, 9))
    assert equal.key == unequal.key
    assert len({x.shape[0] for x in equal.graph().inputs}) == 2


def test_strides_are_written_in_terms_of_extents():
    specialize = specializer()
    (turned,), (expanded,) = (specialize(x).graph().inputs for x in (torch.empty(9, 6).T, torch.empty(6).expand(9, 6)))
    assert turned.order == (1, 0) and turned.scalars == (ONE, turned.shape[0])
    assert expanded.scalars == (ZERO, ONE)
