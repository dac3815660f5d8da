import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

import fusion
from fusion.backends.registry import backend_for
from fusion.ir import DataType
from fusion.scheduler.attention.choice import AttentionCall
from fusion.scheduler.partition.dispatch import Dispatcher

SHORT = AttentionCall(DataType.BFloat16, 8, 32, 32, 512, 512, 64, 64, is_training=False, is_plain=True)


def refusal(call, choice="auto"):
    return Dispatcher(
        backend_for("emulator", torch.device("cpu")).target(torch.device("cpu")), choice
    ).attention_refusal(call)


def test_auto_leaves_inference_on_many_short_sequences_to_aten_and_says_why():
    q = torch.zeros(66, 8, 65, 32, dtype=torch.bfloat16)
    (fallback,) = fusion.explain(lambda q: sdpa(q, q, q), q, backend="cuda").fallbacks
    assert "ATen's kernel should be faster" in fallback.reason
    assert refusal(SHORT) and not refusal(SHORT, "fusion")


@pytest.mark.parametrize(
    "changes",
    [
        {"batch": 1},
        {"head_dim": 96},
        {"keys": 4096},
        {"queries": 1, "batch": 64},
        {"is_training": True},
        {"is_plain": False},
    ],
)
def test_other_attention_gets_a_kernel(changes):
    assert refusal(SHORT._replace(**changes)) is None
