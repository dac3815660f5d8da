"""Hugging Face's models get generated attention, in BF16."""

import copy

import pytest
import torch
import transformers
from compiled_attention import Traced, on_gpu_kernels
from models import TRANSFORMERS, llama, t5, text
from support import long

import fusion
from fusion.ir.attention import Attention, AttentionGradients
from fusion.ir.tensor import Copy

CASES = [(name, implementation) for name in TRANSFORMERS for implementation in (None, "eager")]
QUICK = {
    "emulator": [("gpt2", "eager")],
    "cuda": [*((name, None) for name in TRANSFORMERS), ("llama", "eager")],
}


def prepared(backend, model, batch):
    """The model and its batch in BF16."""
    batch = {name: x.to(backend.device, torch.bfloat16 if x.is_floating_point() else None) for name, x in batch.items()}
    return model.to(backend.device, torch.bfloat16), batch


def step(model, function, batch):
    """The logits, and all the gradients as one vector."""
    model.zero_grad()
    output = function(**batch)
    output.loss.backward()
    return output.logits.float(), torch.cat(
        [x.grad.flatten().float() for x in model.parameters() if x.grad is not None]
    )


@pytest.mark.parametrize(
    ("backend", "name", "implementation"),
    [(each, *case) if case in quick else long(each, *case) for each, quick in QUICK.items() for case in CASES],
    indirect=["backend"],
)
def test_a_model_trains_as_accurately_as_in_eager(gpu, name, implementation):
    check_training(gpu, name, implementation)


@pytest.mark.parametrize("backend", ["emulator"], indirect=True)
@pytest.mark.parametrize("name", TRANSFORMERS)
def test_a_model_trains_on_emulated_kernels(backend, name):
    check_training(backend, name, None)


def check_training(gpu, name, implementation):
    model, batch = prepared(gpu, *TRANSFORMERS[name](layers=1))
    if name == "gpt2":
        model.loss_type = "ForCausalLM"  # Logging that this is the default would break the graph.
    if implementation:
        model.set_attn_implementation(implementation)
    exact, traced = copy.deepcopy(model).float(), Traced(gpu, model, matmul="auto")
    wide = {name: x.float() if x.is_floating_point() else x for name, x in batch.items()}
    if name == "t5":  # Dynamo in torch 2.11 cannot trace the `deepcopy` that sets up its cache.
        batch["use_cache"] = wide["use_cache"] = False
    for wanted, eager, ours in zip(step(exact, exact, wide), step(model, model, batch), step(model, traced, batch)):
        assert (ours - wanted).norm() < 1.5 * (eager - wanted).norm()
    layers = 3 if name == "t5" else 1
    assert (len(traced.nodes(Attention)), len(traced.nodes(AttentionGradients))) == (layers, layers)
    assert not any("attention" in op for op in traced.fallbacks)


@on_gpu_kernels
@pytest.mark.long
@pytest.mark.parametrize("name", TRANSFORMERS)
def test_explain_shows_attention_kernels_and_no_fallback_for_it(backend, name):
    model, batch = prepared(backend, *TRANSFORMERS[name](layers=1))
    report = fusion.explain(model, backend="cuda", **batch)
    assert sum("attention" in kernel.scheduler for kernel in report.kernels) >= 2
    assert not any("attention" in each.op or "the attention that" in each.reason for each in report.fallbacks)


@on_gpu_kernels
@pytest.mark.long
def test_layers_share_a_costly_bias(gpu):
    model, batch = prepared(gpu, *t5())
    traced = Traced(gpu, model.encoder)
    with torch.no_grad():
        torch.testing.assert_close(
            traced(batch["input_ids"])[0], model.encoder(batch["input_ids"])[0], atol=0.1, rtol=0
        )
    assert [[extent.value for extent in x.shape] for x in traced.nodes(Copy) if x.boundary] == [[1, 3, 19, 19]]


@on_gpu_kernels
def test_decoding_with_a_static_cache(gpu):
    model, batch = prepared(gpu, llama(layers=1)[0], text(length=12))
    caches, traced = [transformers.StaticCache(model.config, 32) for _ in range(2)], Traced(gpu, model)
    with torch.no_grad():
        for cache in caches:
            model(batch["input_ids"][:, :9], past_key_values=cache)
        for token in batch["input_ids"][:, 9:].split(1, 1):
            ours, eager = (
                run(token.clone(), past_key_values=cache).logits for run, cache in zip((traced, model), caches)
            )
            torch.testing.assert_close(ours, eager, atol=0.02, rtol=0)
    (node,) = traced.nodes()
    assert node.qkv[1].shape[1].value == 2
