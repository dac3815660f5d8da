"""Inference. A step gives a list of results."""

import torch
import transformers
from transformers import LlamaForCausalLM
from transformers.models.whisper.modeling_whisper import WhisperEncoder

from benchmarks.workloads.base import Inference, build
from benchmarks.workloads.language import distilgpt2, llama_config


class Whisper(Inference):
    """Four layers of the encoder of Whisper large, in FP16."""

    def __init__(self, device, small):
        few = {"d_model": 48, "encoder_layers": 1, "encoder_ffn_dim": 64, "max_source_positions": 16}
        large = {"d_model": 1280, "encoder_attention_heads": 20, "encoder_ffn_dim": 5120, "num_mel_bins": 128}
        config = transformers.WhisperConfig(**few if small else large)
        self.function = build(WhisperEncoder, config, device, torch.float16).eval()
        shape = 2 if small else 16, config.num_mel_bins, 2 * config.max_source_positions
        self.features = torch.randn(shape, dtype=torch.float16, device=device)

    @torch.no_grad()
    def step(self, function):
        return [function(self.features).last_hidden_state]


class Prefill(Inference):
    """Batches of prompts of four lengths, with dynamic shapes."""

    dynamic, attended = True, 0.5

    def __init__(self, device, small):
        config = llama_config(4, small)
        self.function = build(LlamaForCausalLM, config, device).eval()
        shapes = ((2, 19), (3, 11)) if small else ((3, 1531), (2, 700), (5, 1093), (2, 3000))
        self.prompts = [torch.randint(config.vocab_size, shape, device=device) for shape in shapes]

    @torch.no_grad()
    def step(self, function):
        return [function(tokens, logits_to_keep=1).logits for tokens in self.prompts]

    @torch.no_grad()
    def profiled_step(self, function):
        return function(self.prompts[0], logits_to_keep=1)


class UserKernel(Inference):
    """A user's Triton kernel between two elementwise ops."""

    needs = ("triton",)

    def __init__(self, device, small):
        from benchmarks.workloads.user_kernel import between_elementwise_ops

        self.function = between_elementwise_ops
        self.x = torch.randn((64, 64) if small else (32768, 4096), dtype=torch.bfloat16, device=device)

    def step(self, function):
        return [function(self.x)]


class DistilGPT2(Inference):
    tolerance = 1e-4

    def __init__(self, device, small):
        self.function = distilgpt2(device, small).eval()
        self.tokens = torch.randint(self.function.config.vocab_size, (2, 128), device=device)

    @torch.no_grad()
    def step(self, function):
        return [function(input_ids=self.tokens).logits]
