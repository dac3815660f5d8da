"""Lightning Thunder trains through `fusion.alias("nvfuser_direct")`. It gives nvFuser only CUDA tensors."""

import copy
import importlib
import importlib.util

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fusion

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="Thunder looks for nvFuser only if there is a GPU"),
    pytest.mark.skipif(importlib.util.find_spec("thunder") is None, reason="lightning-thunder is not installed"),
]

DEVICE = "cuda"
VOCABULARY, WIDTH, HEADS = 96, 64, 4
NAMED_TENSOR_METHODS = ("align_as", "align_to", "has_names", "refine_names", "rename")
"""Thunder 0.2.6 lists these methods as it is imported, but torch 2.13 no longer has them."""


@pytest.fixture(scope="module")
def thunder():
    fusion.alias("nvfuser_direct")
    with pytest.MonkeyPatch.context() as patch:
        for name in NAMED_TENSOR_METHODS:
            if not hasattr(torch.Tensor, name):
                patch.setattr(torch.Tensor, name, removed_method(name), raising=False)
        yield importlib.import_module("thunder")


def removed_method(name):
    def method(*args, **kwargs):
        raise NotImplementedError(f"torch {torch.__version__} has no Tensor.{name}")

    method.__name__ = name
    return method


class LanguageModel(nn.Module):
    """One transformer block, with attention written out so that its softmax is fused too."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.first_norm, self.second_norm = nn.LayerNorm(WIDTH), nn.RMSNorm(WIDTH, eps=1e-6)
        self.qkv, self.gate_and_up = nn.Linear(WIDTH, 3 * WIDTH, bias=False), nn.Linear(WIDTH, 2 * WIDTH)

    def forward(self, tokens, labels):
        x, (batch, length) = self.embedding(tokens), tokens.shape
        q, k, v = self.qkv(self.first_norm(x)).view(batch, length, 3 * HEADS, -1).transpose(1, 2).chunk(3, 1)
        position = torch.arange(length, device=tokens.device)
        scores = (q @ k.transpose(-1, -2) / 4).masked_fill(position[:, None] < position, float("-inf"))
        x = x + (scores.softmax(-1) @ v).transpose(1, 2).reshape(x.shape)
        gate, up = self.gate_and_up(self.second_norm(x)).chunk(2, -1)
        logits = self.head(F.gelu(x + F.silu(gate) * up))
        return F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())


def plans_in(trace):
    """The plans that fusion made for the regions that Thunder gave to nvFuser."""
    regions = [x for x in trace.bound_symbols if x.sym.name.startswith("nvFusion")]
    calls = [x._call_ctx[x.sym.name] for x in regions]
    assert all(isinstance(call.last_used, fusion.FusionDefinition) for call in calls)
    return [call.last_used.fec.get_most_recent_scheduled_ir() for call in calls]


@pytest.mark.parametrize(
    ("dtype", "tolerance", "options"),
    [
        (torch.float32, 1e-4, {}),
        (torch.bfloat16, 5e-2, {"executors": ["nvfuser"]}),
        (torch.bfloat16, 5e-2, {"nv_enable_linear": True, "nv_enable_matmul": True}),
    ],
)
def test_a_model_trains_with_our_kernels_and_eagers_gradients(thunder, dtype, tolerance, options):
    torch.manual_seed(0)
    model = LanguageModel().to(DEVICE, dtype)
    tokens, labels = torch.randint(VOCABULARY, (2, 4, 16), device=DEVICE)
    compiled, optimizer, losses = thunder.jit(model, **options), torch.optim.SGD(model.parameters(), 0.5), []
    for _ in range(4):
        optimizer.zero_grad()
        reference = copy.deepcopy(model).float()
        for each in (compiled, reference):
            losses.append(loss := each(tokens, labels))
            loss.backward()
        torch.testing.assert_close(*losses[-2:], rtol=tolerance, atol=0)
        for (name, ours), eagers in zip(model.named_parameters(), reference.parameters(), strict=True):
            assert (ours.grad - eagers.grad).norm() <= tolerance * eagers.grad.norm(), name
        optimizer.step()
    assert losses[-1] < losses[1]
    for trace in (thunder.last_traces(compiled)[-1], thunder.last_backward_traces(compiled)[-1]):
        assert any("fusion_inner_" in plan for plan in plans_in(trace))
