"""Training steps of language models from `transformers`, in BF16."""

import torch
import transformers
from transformers import (
    BertForMaskedLM,
    DistilBertForMaskedLM,
    GPT2LMHeadModel,
    LlamaForCausalLM,
    Qwen3ForCausalLM,
    Qwen3MoeForCausalLM,
)

from benchmarks.workloads.base import Training, build

SMALL = {"num_hidden_layers": 1, "hidden_size": 96, "intermediate_size": 64, "vocab_size": 101}
"""The sizes of a model that only tries the benchmark itself."""
SMALL_DECODER = SMALL | {"num_attention_heads": 4, "num_key_value_heads": 2}


def llama_config(layers, small):
    """The widths of Llama 3.2 1B."""
    widths = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 8}
    sizes = widths | {"vocab_size": 128256, "num_hidden_layers": layers}
    return transformers.LlamaConfig(**SMALL_DECODER if small else sizes)


def distilgpt2(device, small):
    """A pretrained model in FP32, small enough for a CPU."""
    if small:
        model = GPT2LMHeadModel(transformers.GPT2Config(**SMALL))
    else:
        model = GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2", dtype=torch.float32)
    for parameter in model.parameters():  # Out of the mapped file, where they are misaligned for every contender.
        parameter.data = parameter.data.to(device, copy=True)
    return model


class OnTokens(Training):
    attended = 0.5

    def __init__(self, model, shape, device, small):
        tokens = torch.randint(model.config.vocab_size, (2, 16) if small else shape, device=device)
        super().__init__(model, {"input_ids": tokens, "labels": tokens})


class WarmUp(OnTokens):
    """A model unlike every workload. Compiling it pays for a process's start-up, and fills no cache that they read."""

    def __init__(self, device, small):
        config = transformers.DistilBertConfig(n_layers=1, dim=32, hidden_dim=40, n_heads=2, vocab_size=56)
        super().__init__(build(DistilBertForMaskedLM, config, device), (2, 24), device, small)


class Llama(OnTokens):
    def __init__(self, device, small):
        super().__init__(build(LlamaForCausalLM, llama_config(4, small), device), (4, 2048), device, small)


class GPT2(OnTokens):
    def __init__(self, device, small):
        config = transformers.GPT2Config(**SMALL if small else {})
        super().__init__(build(GPT2LMHeadModel, config, device), (16, 1024), device, small)


class Bert(OnTokens):
    """BERT with a padding mask. Each sequence fills between half and all of its row."""

    attended = 0.75

    def __init__(self, device, small):
        config = transformers.BertConfig(**SMALL if small else {})
        super().__init__(build(BertForMaskedLM, config, device), (32, 512), device, small)
        tokens = self.batch["input_ids"]
        count, length = tokens.shape
        is_token = torch.arange(length, device=device) < torch.randint(
            length // 2, length + 1, (count, 1), device=device
        )
        self.batch |= {"attention_mask": is_token.long(), "labels": tokens.where(is_token, -100)}


class Qwen(OnTokens):
    """The widths of Qwen3 0.6B, whose vocabulary is large beside its layers."""

    def __init__(self, device, small):
        widths = {"hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16, "num_key_value_heads": 8}
        config = transformers.Qwen3Config(**SMALL_DECODER if small else widths | {"num_hidden_layers": 4})
        super().__init__(build(Qwen3ForCausalLM, config, device), (4, 2048), device, small)


class Experts(OnTokens):
    """The widths of Qwen3 30B-A3B, with 64 of its 128 experts. Each token goes to 8."""

    def __init__(self, device, small):
        few = SMALL_DECODER | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
        sizes = {"num_hidden_layers": 4, "num_experts": 64, "head_dim": 128}
        config = transformers.Qwen3MoeConfig(**few if small else sizes, norm_topk_prob=True)
        super().__init__(build(Qwen3MoeForCausalLM, config, device), (4, 2048), device, small)


class DistilGPT2(OnTokens):
    def __init__(self, device, small):
        super().__init__(distilgpt2(device, small), (2, 128), device, small=False)
