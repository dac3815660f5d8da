"""The tile layer runs a program that is no GEMM, through the same passes."""

import pytest
import torch
from lowering.tile.chained_matmuls import attention

from fusion.backends.cuda import nvrtc
from fusion.backends.cuda.printer import print_kernel
from fusion.backends.registry import BACKENDS
from fusion.ir import DataType
from fusion.ir.evaluate import Evaluator
from fusion.lowering import TILE_PASSES
from fusion.lowering.simt.signature import signature_of
from fusion.runtime.kernels import compile_all
from fusion.runtime.plan_builder import map_layouts
from fusion.scheduler.atoms import AMPERE, HOPPER

pytestmark = pytest.mark.parametrize("backend", ["emulator", "cuda"], indirect=True)


def run(backend, kernel, tensors, arch):
    for each in TILE_PASSES:
        kernel = each(kernel)
    signature, sizes = signature_of(kernel), Evaluator()
    code = print_kernel(kernel, signature, "attention", "", wide_indices=False)
    usage = nvrtc.resource_usage(code.source, arch)
    assert (usage.spill_bytes, usage.serializes_wgmma) == (0, False)
    assert [{x.name for x in each} for each in (signature.read, signature.written)] == [{"q", "k", "v"}, {"out"}]
    loaded = compile_all(BACKENDS[backend.name].jit(backend.device), [code])[code].loaded
    launch = loaded.prepare(sizes.all(signature.grid), (), map_layouts(signature, sizes))
    launch([tensors[each.name] for each in signature.tensors], ())


@pytest.mark.parametrize(("head_dim", "dtype"), [(64, torch.bfloat16), (128, torch.float16)])
@pytest.mark.parametrize(("atoms", "arch"), [(HOPPER, "sm_90a"), (AMPERE, "sm_80")], ids=["hopper", "ampere"])
def test_two_matmuls_with_a_softmax_between_them(backend, head_dim, dtype, atoms, arch):
    heads, queries, keys = 3, 200, 300
    q, k, v = (torch.randn(heads, rows, head_dim).to(dtype) for rows in (queries, keys, keys))
    q /= 4
    expected = (q.double() @ k.double().mT).softmax(-1) @ v.double()
    tensors = dict(zip(("q", "k", "v", "out"), backend.move_all([q, k, v, torch.full_like(q, torch.nan)])))
    run(backend, attention(heads, queries, keys, head_dim, DataType.from_torch(dtype), 2, atoms), tensors, arch)
    # The weights and the result are each rounded once.
    torch.testing.assert_close(tensors["out"].cpu().double(), expected, rtol=0, atol=3 * torch.finfo(dtype).eps)
