"""Continues a prompt with a Hugging Face language model whose decoding step is compiled by fusion."""

import argparse
import time

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer, CompileConfig, LlamaConfig, StaticCache

device = "cuda" if torch.cuda.is_available() else "cpu"
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
parser.add_argument("--random", action="store_true", help="download nothing: use a Llama with random weights")
parser.add_argument("--prompt", default="The fastest way to move data is")
parser.add_argument("--tokens", type=int, default=64, help="how many to add")
parser.add_argument("--dtype", default="bfloat16" if device == "cuda" else "float32", choices=("bfloat16", "float32"))
parser.add_argument("--int8", action="store_true", help="store the weights of linear layers in 8 bits")
parser.add_argument("--generate", action="store_true", help="call model.generate, and not a plain loop")
arguments = parser.parse_args()
if arguments.tokens < 1:
    parser.error("--tokens must be at least 1")


class Int8Linear(nn.Module):
    """A linear layer with int8 weights and a scale for each row. On Hopper, a kernel dequantises them in registers."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        weight = linear.weight.detach()
        scales = weight.abs().amax(1).clamp(min=1e-4) / 127
        self.register_buffer("codes", (weight.float() / scales[:, None]).round().clamp(-127, 127).to(torch.int8))
        self.register_buffer("scales", scales)
        self.bias = linear.bias

    def forward(self, x: Tensor) -> Tensor:
        y = F.linear(x, self.codes.to(x.dtype)) * self.scales
        return y if self.bias is None else y + self.bias


def random_llama(dtype: torch.dtype) -> nn.Module:
    """A model with the sizes of Llama 3.2 1B, or a tiny one on a CPU."""
    hidden, layers, words = (2048, 16, 128256) if device == "cuda" else (256, 2, 1024)
    sizes = {"hidden_size": hidden, "intermediate_size": 4 * hidden, "num_hidden_layers": layers, "vocab_size": words}
    config = LlamaConfig(**sizes, num_key_value_heads=8, tie_word_embeddings=True)
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


dtype = getattr(torch, arguments.dtype)
if arguments.random:
    model, as_text = random_llama(dtype), str
    prompt = torch.tensor([list(arguments.prompt.encode())], device=device)
else:
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model, as_text = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype).to(device), tokenizer.decode
    prompt = tokenizer(arguments.prompt, return_tensors="pt").input_ids.to(device)
for name, module in list(model.named_modules()):
    if arguments.int8 and isinstance(module, nn.Linear):
        model.set_submodule(name, Int8Linear(module))

# A static cache keeps its size and its address, so one CUDA graph can replay every step. The prompt runs in eager.
cache = StaticCache(model.config, max_cache_len=prompt.shape[1] + arguments.tokens)
mode = "reduce-overhead" if device == "cuda" else "default"


def next_token(tokens: Tensor) -> Tensor:
    return model(tokens, past_key_values=cache).logits[:, -1:].argmax(-1)


decode = torch.compile(next_token, backend="fusion", mode=mode)


@torch.no_grad()
def with_a_loop() -> Tensor:
    """The fastest way, as the host never waits for a token."""
    tokens = [next_token(prompt)]
    while len(tokens) < arguments.tokens:
        tokens.append(decode(tokens[-1]).clone())  # The next replay writes over this one's result.
    return torch.cat([prompt, *tokens], 1)


def with_generate() -> Tensor:
    config = CompileConfig(backend="fusion", mode=mode)
    config._compile_all_devices = True  # Otherwise `generate` compiles nothing on a CPU.
    lengths = {"min_new_tokens": arguments.tokens, "max_new_tokens": arguments.tokens}
    return model.generate(prompt, past_key_values=cache, compile_config=config, do_sample=False, **lengths)


for label in ("with compiling", "compiled"):
    cache.reset()
    start = time.perf_counter()
    [tokens] = (with_generate() if arguments.generate else with_a_loop()).tolist()
    seconds = time.perf_counter() - start
    print(f"{arguments.tokens} tokens in {seconds:.2f} s, {label}: {arguments.tokens / seconds:.1f} tokens a second")
print(f"\n{as_text(tokens)}")
