"""Common ways to train a Llama: with LoRA, in mixed precision with an optimiser, and in torchao's float8."""

import copy

import torch
import transformers
from transformers import LlamaForCausalLM, LlamaModel
from transformers.modeling_outputs import CausalLMOutput

from benchmarks.workloads.base import Training, build, expect_at_most, relative_error
from benchmarks.workloads.language import SMALL_DECODER, OnTokens, llama_config


class LoRA(OnTokens):
    """FP32 adapters of rank 16 on every linear layer of a frozen BF16 model, with checkpointing and autocast."""

    needs, autocast = ("peft",), True

    def __init__(self, device, small):
        import peft

        model = build(LlamaForCausalLM, llama_config(4, small), device)
        model.config.use_cache = False
        model.gradient_checkpointing_enable({"use_reentrant": False})
        # By default one factor starts at zero, and the other's gradient could then not be wrong.
        adapters = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", init_lora_weights=False)
        super().__init__(peft.get_peft_model(model, adapters), (4, 2048), device, small)


def _update(optimizer):
    torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)
    optimizer.step()


class AdamW(OnTokens):
    """FP32 weights under autocast. Gradient clipping and the optimiser's step are compiled too."""

    autocast = True

    def __init__(self, device, small):
        model = build(LlamaForCausalLM, llama_config(4, small), device, torch.float32)
        super().__init__(model, (4, 2048), device, small)
        self.optimizer, self.update = torch.optim.AdamW(model.parameters(), lr=1e-6), _update

    def compile(self, compiler):
        self.update = compiler(_update)
        return super().compile(compiler)

    def step(self, function):
        super().step(function)
        self.update(self.optimizer)

    def check(self, compiled):
        error, twin = super().check(compiled), copy.deepcopy(self.optimizer)
        ours, eager = (each.param_groups[0]["params"] for each in (self.optimizer, twin))
        for own, copied in zip(ours, eager, strict=True):
            copied.grad = own.grad.clone()
        before = [each.detach().clone() for each in ours]
        self.update(self.optimizer)
        _update(twin)
        steps = ([after.detach() - old for after, old in zip(each, before)] for each in (ours, eager))
        expect_at_most(relative_error(*steps), 0.01, "the optimiser's step")
        return error


class _Layer(LlamaModel):
    """A Llama without its embedding and its head."""

    def forward(self, inputs_embeds, target):
        hidden = super().forward(inputs_embeds=inputs_embeds, use_cache=False).last_hidden_state
        return CausalLMOutput(loss=torch.nn.functional.mse_loss(hidden.float(), target.float()))


class _Float8(Training):
    """One layer of Llama 3 8B, whose linear layers torchao has converted."""

    needs, attended = ("torchao",), 0.5
    recipe: str

    def __init__(self, device, small):
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training

        widths = {"intermediate_size": 14336, "num_key_value_heads": 8, "num_hidden_layers": 1, "vocab_size": 8}
        config = transformers.LlamaConfig(**SMALL_DECODER if small else widths)
        model = build(_Layer, config, device)
        convert_to_float8_training(model, config=Float8LinearConfig.from_recipe_name(self.recipe))
        shape = (2, 16, config.hidden_size) if small else (4, 2048, config.hidden_size)
        x, target = (torch.randn(shape, dtype=torch.bfloat16, device=device) for _ in range(2))
        super().__init__(model, {"inputs_embeds": x.requires_grad_(), "target": target})

    def step(self, function):
        self.batch["inputs_embeds"].grad = None
        super().step(function)

    def reference(self):
        model = build(_Layer, self.function.config, self.device, torch.float32)
        model.load_state_dict(self.function.state_dict())
        return model


class RowwiseFloat8(_Float8):
    recipe = "rowwise"


class TensorwiseFloat8(_Float8):
    recipe = "tensorwise"
