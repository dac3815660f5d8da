"""Small schedules to lower, and a brute-force reading of what kernel IR writes."""

import itertools
from collections import Counter

from fusion.ir import DataType
from fusion.ir.arithmetic import conjuncts
from fusion.ir.evaluate import Evaluator
from fusion.ir.index import flatten
from fusion.ir.scalar import ZERO, as_index, symbol
from fusion.lowering import GPU_PASSES
from fusion.lowering.simt.kernel import Assign, For, If, Move, statements
from fusion.lowering.simt.loops import build_loops
from fusion.scheduler.schedule.buffers import GLOBAL, Buffer, load, read
from fusion.scheduler.schedule.computes import Accumulate, Combiner, Store
from fusion.scheduler.schedule.nest import Axis, Nest
from fusion.scheduler.schedule.stages import Schedule, Stage

N = symbol("n", low=1)
IN, OUT = (Buffer(name, DataType.Float, GLOBAL, N) for name in ("in0", "out0"))
CACHED, TOTAL = (Buffer(name, DataType.Float) for name in ("cached", "total"))


def nest(*extents):
    return Nest.over(*(Axis(name, as_index(extent)) for name, extent in zip("ijk", extents)))


def offset(loops):
    """The row-major position on the root axes."""
    return flatten([axis.index for axis in loops.roots], [axis.extent for axis in loops.roots])


def copy(loops, source=IN, target=OUT):
    return Stage(loops, (Store(target, offset(loops), load(source, offset(loops))),))


def row_sum(loops, **options):
    """Two stages, which sum the last root axis and store the result."""
    reduced = loops.descendants(loops.roots[-1])
    total = Accumulate((TOTAL,), (load(IN, offset(loops)),), Combiner(("sum",)))
    row = loops.roots[0].index if len(loops.roots) > 1 else ZERO
    return Stage(loops, (total,), reduced, **options), Stage(loops.without(reduced), (Store(OUT, row, read(TOTAL)),))


def lowered(*stages, through=None):
    """The kernel after the pass `through`, or with its loops alone."""
    kernel = build_loops(Schedule(stages, "a sketch"))
    for each in GPU_PASSES[: GPU_PASSES.index(through) + 1] if through else ():
        kernel = each(kernel)
    return kernel


def every(kind, block):
    return [statement for statement in statements(block) if isinstance(statement, kind)]


def guards(block):
    return {test for branch in every(If, block) for test in conjuncts(branch.test)}


def writes(kernel, n=None, buffer=OUT):
    """How often each element of `buffer` is written, over all threads of all blocks."""

    def visit(block, known):
        evaluate = Evaluator(known)
        for statement in block:
            match statement:
                case For(index, _, body):
                    for value in range(evaluate(index.args[0])):
                        yield from visit(body, known | {index: value})
                case If(test, body, otherwise):
                    yield from visit(body if evaluate(test) else otherwise, known)
                case Assign(places):
                    yield from (evaluate(place.args[0]) for place in places if place.attr.name == buffer.name)
                case Move(target, _, width) if target.attr.name == buffer.name:
                    yield from (evaluate(target.args[0]) + lane for lane in range(width))

    indices = list(kernel.launch.values())
    threads = itertools.product(*(range(Evaluator({N: n})(index.args[0])) for index in indices))
    return Counter(at for thread in threads for at in visit(kernel.body, {N: n, **dict(zip(indices, thread))}))


def once_each(count):
    return Counter(range(count))
