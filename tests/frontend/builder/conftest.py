import pytest
import torch
from fusion.pytorch_utils import python_scalar_to_nvfuser_dtype
from support import close

from fusion import DataType, FusionDefinition


@pytest.fixture
def fd():
    """An open definition, for tests that only record."""
    with FusionDefinition() as definition:
        yield definition


@pytest.fixture
def define(backend):
    """Records `program` on example inputs. It takes their handles and returns the outputs."""

    def define(program, *inputs, static_sizes=False):
        with backend.define() as fd:
            handles = [
                fd.define_scalar(python_scalar_to_nvfuser_dtype(each))
                if isinstance(each, int | float)
                else fd.define_tensor(each.shape, each.stride(), DataType.from_torch(each.dtype), static_sizes)
                for each in inputs
            ]
            for output in program(*handles):
                fd.add_output(output)
        return fd

    return define


@pytest.fixture
def check(backend, define):
    """Runs `(program, reference)` pairs as the outputs of one definition, and compares each with its reference.

    A reference sees floats as FP64. The definition is then run again on each list of inputs in `also`.
    """

    def check(cases, *inputs, also=(), static_sizes=False, scale=None):
        fd = define(lambda *handles: [case(*handles) for case, _ in cases.values()], *inputs, static_sizes=static_sizes)
        for arguments in (inputs, *also):
            wide = [each.double() if torch.is_tensor(each) and each.is_floating_point() else each for each in arguments]
            outputs = zip(cases.items(), fd.fusion.outputs(), backend.run(fd, arguments), strict=True)
            for (name, (_, reference)), handle, output in outputs:
                assert output.dtype == handle.dtype().torch_dtype, name
                try:
                    close(output, reference(*wide), scale=scale)
                except AssertionError as error:
                    raise AssertionError(f"{name}: {error}") from None

    return check
