"""Uses each front end once, and compares with eager. It needs nothing but an installed fusion."""

import json

import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.utils.checkpoint import checkpoint

import fusion

ON_GPU = torch.cuda.is_available()
CUDA_KERNELS = "cuda" if ON_GPU else "emulator"
torch.set_default_device("cuda" if ON_GPU else "cpu")
torch.manual_seed(0)


def compiled(function, *, dynamic=False, **options):
    return torch.compile(
        function, backend="fusion", fullgraph=True, dynamic=dynamic, options={"strict": True, **options}
    )


def expect_same(function, arguments, tolerance=1e-4, **settings):
    """Compares the result and the gradients."""
    results, leaves = [], [x for x in arguments if x.requires_grad]
    for each in (compiled(function, **settings), function):
        y = each(*arguments)
        results.append((y, torch.autograd.grad(y.float().square().sum(), leaves) if leaves else ()))
    torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance)


def normal(*shape, dtype=torch.float32, requires_grad=True):
    return (torch.randn(shape, dtype=dtype) / 2).requires_grad_(requires_grad)


def language_model_with_dynamic_shapes():
    def loss(tokens, table, gain):
        hidden = checkpoint(lambda x: F.silu(F.rms_norm(x, gain.shape, gain)), table[tokens], use_reentrant=False)
        return F.cross_entropy(hidden[:-1] @ table.T, tokens[1:])

    expect_same(loss, [torch.randint(50, (9,)), normal(50, 16), normal(16)], dynamic=True)


def optimiser_step():
    ours = normal(5, 7)
    theirs = ours.detach().clone().requires_grad_()
    ours.grad = theirs.grad = torch.randn(5, 7)
    torch.compile(torch.optim.AdamW([ours], foreach=True).step, backend="fusion", options={"strict": True})()
    torch.optim.AdamW([theirs]).step()
    torch.testing.assert_close(ours, theirs)


def writes_and_random_numbers():
    cache, x = torch.zeros(4, 4096), torch.ones(4096)
    compiled(lambda: cache[1].copy_(F.dropout(x, 0.5)))()
    assert cache.unique().tolist() == [0, 2] and abs(cache.sum() - 4096) < 400


def branches():
    expect_same(lambda x: torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos() * 2, [x]), [normal(3, 8)])


def attention_and_a_matmul():
    def block(q, k, v, weight):
        return F.gelu(F.scaled_dot_product_attention(q, k, v, is_causal=True) @ weight)

    arguments = [normal(*shape, dtype=torch.bfloat16) / 2 for shape in [(1, 2, 40, 64)] * 3 + [(64, 64)]]
    expect_same(block, arguments, 3e-2, backend=CUDA_KERNELS, matmul="fusion")
    report = fusion.explain(block, *arguments, backend="cuda", matmul="fusion")
    assert not [each for each in report.fallbacks if "attention" in each.op], report


def flex():
    mask = create_block_mask(
        lambda batch, head, query, key: query >= key, None, None, 40, 40, "cuda" if ON_GPU else "cpu"
    )
    q, k, v = (normal(1, 2, 40, 64, dtype=torch.bfloat16, requires_grad=False) for _ in range(3))
    ours = compiled(flex_attention, backend=CUDA_KERNELS, matmul="fusion")(q, k, v, block_mask=mask)
    torch.testing.assert_close(ours, F.scaled_dot_product_attention(q, k, v, is_causal=True), rtol=2e-2, atol=2e-2)


def gemm():
    a, b, d = (normal(16, 16, dtype=torch.bfloat16, requires_grad=False) for _ in range(3))
    with fusion.gemm.backend(CUDA_KERNELS):
        fusion.gemm.bf16_gemm_nt(a, b, d)
    torch.testing.assert_close(d, a @ b.T)


def fusible_operations():
    layers, x = fusion.nn.Sequential(fusion.nn.Linear(16, 32, bias=False), fusion.nn.SwiGLU()), normal(8, 16)
    gate, up = F.linear(x, layers[0].weight).chunk(2, -1)
    torch.testing.assert_close(layers(x), F.silu(gate) * up, rtol=1e-2, atol=1e-2)
    expect_same(lambda x: layers(x), [x], 1e-2)


for check in (
    language_model_with_dynamic_shapes,
    optimiser_step,
    writes_and_random_numbers,
    branches,
    attention_and_a_matmul,
    flex,
    gemm,
    fusible_operations,
):
    print(check.__name__, flush=True)
    check()
print(json.dumps({"compiled": fusion.stats().compiled, "traced": fusion.stats().traced}))
