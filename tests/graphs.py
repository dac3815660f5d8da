"""Runs graphs that are built straight from the IR's primitives."""

from fusion.ir import DataType
from fusion.ir.graph import Graph, Output
from fusion.ir.passes.verify import verify
from fusion.ir.scalar import as_index, symbol
from fusion.ir.tensor import Input
from fusion.runtime import Executor


class Compiled:
    """`build` on inputs like `examples`, whose `symbolic` dims have any size. It gives values or `Output`s."""

    def __init__(self, backend, build, *examples, symbolic=(), **options):
        def declare(position, x):
            shape = (
                symbol(f"in{position}.size{dim}", low=0) if dim in symbolic else as_index(size)
                for dim, size in enumerate(x.shape)
            )
            return Input((), tuple(shape), DataType.from_torch(x.dtype), tuple(range(x.dim())))

        inputs = tuple(declare(*each) for each in enumerate(examples))
        outputs = tuple(x if isinstance(x, Output) else Output(x) for x in build(*inputs))
        self.backend = backend
        name = {"replay": "nvfuser"}.get(backend.name, backend.name)
        self.executor = Executor(verify(Graph(inputs, outputs)), name, **options)

    def run(self, *inputs):
        """Runs on the inputs where they are."""
        return self.executor.run(inputs, self.backend.device)

    def __call__(self, *inputs):
        return [x.cpu() for x in self.run(*self.backend.move_all(inputs))]

    def kernels(self, *inputs):
        """The kernels for a GPU, which NVRTC must accept."""
        return self.executor.explain(self.backend.move_all(inputs), backend="cuda").kernels
