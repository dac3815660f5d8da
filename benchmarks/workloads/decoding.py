"""One decoding step of an unchanged model from `transformers`, with random weights and a static cache."""

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from benchmarks.decoding_cases import BF16, Case, Sizes
from benchmarks.quantized import FP8, GROUP, INT4, INT8, in_groups, row_scaled
from benchmarks.workloads.base import relative_error

STD = 0.02
"""The standard deviation of every weight matrix."""
EXACT_SEQUENCES = 4
"""The number of a batch's sequences that are also computed in FP64."""


def frozen(x: Tensor) -> nn.Parameter:
    return nn.Parameter(x, requires_grad=False)


def random_scales(shape: tuple[int, ...], codes_std: float, device: str) -> nn.Parameter:
    return frozen(((torch.rand(shape, device=device) + 0.5) * (STD / codes_std)).bfloat16())


class RowScaledLinear(nn.Module):
    """A linear layer with random int8 or FP8 codes, and a scale for each row of them."""

    def __init__(self, n: int, k: int, weights: str, device: str) -> None:
        super().__init__()
        dtype = {INT8: torch.int8, FP8: torch.float8_e4m3fn}[weights]
        self.codes = frozen(torch.empty(n, k, device=device).normal_(0, 32).clamp_(-127, 127).to(dtype))
        self.scales = random_scales((n,), 32, device)

    def forward(self, x: Tensor) -> Tensor:
        return row_scaled(x, self.codes, self.scales)


class Int4Linear(nn.Module):
    """A linear layer with two random codes in each byte, and a scale and a zero point for each group of them."""

    def __init__(self, n: int, k: int, device: str) -> None:
        super().__init__()
        self.packed = frozen(torch.randint(256, (n, k // 2), dtype=torch.uint8, device=device))
        self.scales = random_scales((n, k // GROUP, 1), 4.6, device)
        self.zeros = frozen(torch.randint(7, 9, self.scales.shape, device=device).bfloat16())

    def forward(self, x: Tensor) -> Tensor:
        return in_groups(x, self.packed, self.scales.to(x.dtype), self.zeros.to(x.dtype))


def meta_model(sizes: Sizes) -> nn.Module:
    """The model without memory. Its experts run as `generate` has them run when it decodes on a GPU."""
    shared = {
        "num_hidden_layers": sizes.layers,
        "hidden_size": sizes.hidden,
        "head_dim": sizes.head_dim,
        "num_attention_heads": sizes.heads,
        "num_key_value_heads": sizes.kv_heads,
        "vocab_size": sizes.vocabulary,
        "max_position_embeddings": 8192,
    }
    with torch.device("meta"):
        if not sizes.experts:
            config = transformers.LlamaConfig(**shared, intermediate_size=sizes.intermediate)
            return transformers.LlamaForCausalLM(config)
        config = transformers.Qwen3MoeConfig(
            **shared,
            moe_intermediate_size=sizes.intermediate,
            num_experts=sizes.experts,
            num_experts_per_tok=sizes.chosen_experts,
            norm_topk_prob=True,
            experts_implementation="batched_mm",
        )
        return transformers.Qwen3MoeForCausalLM(config)


def decisive_router(sizes: Sizes, device: str) -> nn.Parameter:
    """A router's weight of rank one, whose choice depends only on a sign.

    With independent rows, rounding would often change which experts are chosen, and that would hide all other errors.
    """
    levels = torch.zeros(sizes.experts, 1)
    first, second = torch.randperm(sizes.experts)[: 2 * sizes.chosen_experts].chunk(2)
    levels[first] = 0.5 ** torch.randint(3, (sizes.chosen_experts, 1))
    levels[second] = -levels[first]
    return frozen((levels * STD * torch.randn(sizes.hidden)).to(device, torch.bfloat16))


def random_model(case: Case, device: str) -> nn.Module:
    """The model in BF16, with each weight drawn once, on the device. Its head shares the embedding's weight."""
    model = meta_model(case.sizes).eval()
    layers = model.model.layers
    for name, module in list(layers.named_modules()):
        if isinstance(module, nn.Linear) and case.weights != BF16:
            n, k = module.weight.shape
            linear = Int4Linear(n, k, device) if case.weights == INT4 else RowScaledLinear(n, k, case.weights, device)
            layers.set_submodule(name, linear)
    for layer in layers if case.sizes.experts else ():
        layer.mlp.gate.weight = decisive_router(case.sizes, device)
    for module in model.model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            if weight.is_meta:
                drawn = torch.empty(weight.shape, dtype=torch.bfloat16, device=device)
                setattr(module, name, frozen(drawn.normal_(1 if weight.dim() == 1 else 0, STD)))
    model.lm_head.weight = model.model.embed_tokens.weight
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config).to(device)
    return model


class InFloat64(TorchFunctionMode):
    """Runs a model in FP64. Each weight is widened in pieces where it is used, so no wide copy of it is kept."""

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        if function is F.linear:
            x, weight = arguments[:2]  # These models have no biases.
            return torch.cat([F.linear(x, rows.double()) for rows in weight.split(4096)], -1)
        if function is torch.bmm:
            return torch.bmm(*(each.double() for each in arguments))
        result = function(*arguments, **keywords or {})
        return result.double() if function is F.embedding else result


class Decoding:
    """Each step adds a token to every sequence, until `rewind` takes the cache back to the case's length."""

    def __init__(self, case: Case, device: str) -> None:
        self.case, self.device, self.attended = case, device, case.live / case.capacity
        self.model = random_model(case, device)
        self.cache = self._empty_cache(case.batch, case.capacity, torch.bfloat16)
        self.tokens = torch.randint(case.sizes.vocabulary, (case.batch, 1), device=device)
        torch._dynamo.mark_static_address(self.tokens)
        self._fill_cache(start=0)
        self.rewind()

    def function(self, tokens: Tensor) -> Tensor:
        return self.model(tokens, past_key_values=self.cache).logits

    @torch.no_grad()
    def step(self, function) -> Tensor:
        return function(self.tokens)

    def rewind(self) -> None:
        for layer in self.cache.layers:
            layer.cumulative_length.fill_(self.case.live)

    def errors(self, compiled) -> dict[str, float]:
        """The relative RMS errors of the logits, and of eager's, against FP64, and the difference between the two."""

        def logits(function) -> Tensor:
            self._fill_cache(start=self.case.live)  # Earlier steps have left the right keys and values there.
            self.rewind()
            return self.step(function).clone()

        ours, eager = logits(compiled), logits(self.function)
        sequences = torch.linspace(0, self.case.batch - 1, min(self.case.batch, EXACT_SEQUENCES)).long().tolist()
        exact = torch.cat([self._exact_logits(each) for each in sequences])
        return {
            "error": relative_error([ours[sequences]], [exact]),
            "eager_error": relative_error([eager[sequences]], [exact]),
            "difference": relative_error([ours], [eager]),
        }

    @torch.no_grad()
    def _exact_logits(self, sequence: int) -> Tensor:
        live = self.case.live
        cache = self._empty_cache(1, live + 1, torch.float64)
        for wide, layer in zip(cache.layers, self.cache.layers, strict=True):
            wide.keys[0, :, :live] = layer.keys[sequence, :, :live]
            wide.values[0, :, :live] = layer.values[sequence, :, :live]
            wide.cumulative_length.fill_(live)
        with InFloat64():
            return self.model(self.tokens[sequence, None], past_key_values=cache).logits

    def _empty_cache(self, batch: int, capacity: int, dtype: torch.dtype) -> transformers.StaticCache:
        cache, sizes = transformers.StaticCache(self.model.config, max_cache_len=capacity), self.case.sizes
        cache.early_initialization(batch, sizes.kv_heads, sizes.head_dim, dtype, torch.device(self.device))
        return cache

    def _fill_cache(self, start: int) -> None:
        for layer in self.cache.layers:
            layer.keys[:, :, start:].normal_()
            layer.values[:, :, start:].normal_()
