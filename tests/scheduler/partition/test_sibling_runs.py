"""Which steps of a program count as sibling GEMMs, and how the others make way."""

import pytest

from fusion.scheduler.partition.siblings import Access, sibling_runs


def step(text):
    """Each letter is a tensor: "q=x*w" is a GEMM, and "r=q" is any other step."""
    written, read = text.split("=")
    operands = read.partition("+")[0].split("*") if "*" in read else ()
    return Access(frozenset(filter(str.isalpha, text)), frozenset(written), frozenset(operands))


@pytest.mark.parametrize(
    ("program", "runs"),
    [
        ("q=x*a k=x*b v=x*c", [((), (0, 1, 2), ())]),
        ("q=x*a r=q t=p k=x*b+t s=k", [((2,), (0, 3), (1,))]),
        ("q=x*a r=q k=x*b+r v=x*c", [((), (0, 3), (1, 2))]),
        ("q=x*a x=p k=x*b", []),
        ("q=x*a+t t=x*b", []),
        ("q=x*a k=y*b", []),
        ("q=x*a k=y*a v=x*c", [((), (0, 1), ())]),
        ("q=x*a c=p d=p e=p f=p g=p k=x*b", []),
        ("g=x*a h=x*b i=x*c j=x*d k=x*e l=x*f", [((), (0, 1, 2, 3), ()), ((), (4, 5), ())]),
    ],
)
def test_siblings_share_an_operand_and_keep_every_dependency(program, runs):
    assert list(sibling_runs(list(map(step, program.split())))) == runs
