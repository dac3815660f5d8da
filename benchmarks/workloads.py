"""The models that `benchmarks.models` runs. Those for GPUs are in BF16, with random weights."""

import torch
import transformers
from transformers import (
    BertForMaskedLM,
    DistilBertForMaskedLM,
    GPT2LMHeadModel,
    LlamaForCausalLM,
    ViTForImageClassification,
)

TOLERANCE = 0.05
"""The relative error that BF16 can reach over a whole model."""
_LLAMA = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
_SMALL = {"num_hidden_layers": 1, "hidden_size": 96, "intermediate_size": 64, "vocab_size": 101}
_SMALL_LLAMA = _SMALL | {"num_attention_heads": 4, "num_key_value_heads": 2}


def _build(model_class, config, device):
    with torch.device(device):
        return model_class(config).bfloat16()


def _relative_error(actual, expected):
    pairs = list(zip(actual, expected, strict=True))
    squares = sum((a.float() - b.float()).square().sum() for a, b in pairs)
    return (squares / sum(b.float().square().sum() for _, b in pairs)).sqrt().item()


def _expect_at_most(error, limit):
    if not error <= limit:
        raise AssertionError(f"the result differs from eager's by {error:.3g}, where {limit:.3g} is allowed")
    return error


class Training:
    """A forward and a backward pass."""

    cuda_graphs, in_means = False, True

    def __init__(self, model, batch):
        self.function, self.batch = model.train(), batch

    def step(self, function):
        self.function.zero_grad()
        function(**self.batch).loss.backward()

    def check(self, compiled):
        """Compares the gradients with eager's. With dropout two eager steps differ too, which sets the tolerance."""

        def gradients(function):
            self.step(function)
            return [each.grad for each in self.function.parameters()]

        eager = gradients(self.function)
        noise = _relative_error(gradients(self.function), eager)
        return _expect_at_most(_relative_error(gradients(compiled), eager), 1.5 * noise + TOLERANCE)


class _OnTokens(Training):
    def __init__(self, model_class, config, shape, device, small):
        tokens = torch.randint(config.vocab_size, (2, 16) if small else shape, device=device)
        super().__init__(_build(model_class, config, device), {"input_ids": tokens, "labels": tokens})


class WarmUp(_OnTokens):
    """A model unlike every workload. Compiling it pays for a process's start-up, and fills no cache that they read."""

    def __init__(self, device, small):
        config = transformers.DistilBertConfig(n_layers=1, dim=32, hidden_dim=40, n_heads=2, vocab_size=56)
        super().__init__(DistilBertForMaskedLM, config, (2, 24), device, small)


class Llama(_OnTokens):
    def __init__(self, device, small):
        config = transformers.LlamaConfig(**_SMALL_LLAMA if small else _LLAMA | {"num_hidden_layers": 4})
        super().__init__(LlamaForCausalLM, config, (4, 2048), device, small)


class GPT2(_OnTokens):
    def __init__(self, device, small):
        super().__init__(GPT2LMHeadModel, transformers.GPT2Config(**_SMALL if small else {}), (16, 1024), device, small)


class Bert(_OnTokens):
    def __init__(self, device, small):
        super().__init__(BertForMaskedLM, transformers.BertConfig(**_SMALL if small else {}), (32, 512), device, small)


class MaskedBert(Bert):
    """BERT with a padding mask, which `transformers` turns into a mask that torch's fused attention accepts."""

    in_means = False

    def __init__(self, device, small):
        super().__init__(device, small)
        self.batch["attention_mask"] = torch.ones_like(self.batch["input_ids"])


class ViT(Training):
    def __init__(self, device, small):
        config = transformers.ViTConfig(num_labels=1000, **_SMALL | {"image_size": 32} if small else {})
        count = 2 if small else 128
        images = torch.randn(count, 3, config.image_size, config.image_size, dtype=torch.bfloat16, device=device)
        batch = {"pixel_values": images, "labels": torch.randint(1000, (count,), device=device)}
        super().__init__(_build(ViTForImageClassification, config, device), batch)


class Decoding:
    """One token of one sequence, with the sizes of Llama 3.2 1B and a static cache."""

    cuda_graphs, in_means = True, False
    PROMPT, CACHE = 128, 1024

    def __init__(self, device, small):
        config = transformers.LlamaConfig(**_SMALL_LLAMA if small else _LLAMA | {"num_hidden_layers": 16})
        self.model = _build(LlamaForCausalLM, config, device).eval()
        self.cache = transformers.StaticCache(config=config, max_cache_len=self.CACHE)
        tokens = torch.randint(config.vocab_size, (1, self.PROMPT + 1), device=device)
        self.token = tokens[:, -1:].clone()
        with torch.no_grad():
            self.model(tokens[:, :-1], past_key_values=self.cache)
        self.lengths = [layer.cumulative_length for layer in self.cache.layers]

    def function(self, token):
        logits = self.model(token, past_key_values=self.cache).logits
        for length in self.lengths:  # Each step decodes the same position.
            length.fill_(self.PROMPT)
        return logits

    @torch.no_grad()
    def step(self, function):
        return function(self.token)

    def check(self, compiled):
        return _expect_at_most(_relative_error([self.step(compiled).clone()], [self.step(self.function)]), TOLERANCE)


class DistilGPT2(Training):
    """A pretrained model in FP32, small enough for a CPU."""

    in_means = False

    def __init__(self, device, small):
        if small:
            model = GPT2LMHeadModel(transformers.GPT2Config(**_SMALL))
        else:
            model = GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2", dtype=torch.float32)
        for parameter in model.parameters():  # Out of the mapped file, where they are misaligned for every contender.
            parameter.data = parameter.data.to(device, copy=True)
        tokens = torch.randint(model.config.vocab_size, (2, 128), device=device)
        super().__init__(model, {"input_ids": tokens, "labels": tokens})


class DistilGPT2Inference(DistilGPT2):
    def __init__(self, device, small):
        super().__init__(device, small)
        self.function.eval()

    @torch.no_grad()
    def step(self, function):
        return function(input_ids=self.batch["input_ids"]).logits

    def check(self, compiled):
        return _expect_at_most(_relative_error([self.step(compiled)], [self.step(self.function)]), 1e-4)


_FOR_GPUS = {"llama": Llama, "gpt2": GPT2, "bert": Bert, "vit": ViT, "masked-bert": MaskedBert, "decoding": Decoding}
_FOR_CPUS = {"distilgpt2-inference": DistilGPT2Inference, "distilgpt2-training": DistilGPT2}
WORKLOADS = _FOR_GPUS | _FOR_CPUS
DEFAULTS = {"cuda": list(_FOR_GPUS), "cpu": list(_FOR_CPUS)}
