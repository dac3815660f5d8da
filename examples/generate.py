"""Continues a prompt with a Hugging Face language model whose decoding step is compiled by fusion."""

import argparse
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, StaticCache

import fusion

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder")
parser.add_argument("--prompt", default="The fastest way to move data is")
parser.add_argument("--tokens", type=int, default=32, help="how many to add")
arguments = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained(arguments.model)
model = AutoModelForCausalLM.from_pretrained(arguments.model).to(device).eval()
prompt = tokenizer(arguments.prompt, return_tensors="pt").input_ids.to(device)

# A static cache keeps its size and its address, so one CUDA graph can replay every step.
cache = StaticCache(model.config, max_cache_len=prompt.shape[1] + arguments.tokens)


def next_token(tokens: torch.Tensor) -> torch.Tensor:
    return model(tokens, past_key_values=cache).logits[:, -1:].argmax(-1)


decode = torch.compile(next_token, backend="fusion", mode="reduce-overhead" if device == "cuda" else "default")


@torch.no_grad()
def generate() -> str:
    cache.reset()
    tokens = [next_token(prompt)]
    while len(tokens) < arguments.tokens:
        # The next replay writes over this one's result.
        tokens.append(decode(tokens[-1]).clone())
    return tokenizer.decode(torch.cat([prompt, *tokens], 1)[0])


for label in ("with compiling", "compiled"):
    start = time.perf_counter()
    text = generate()
    print(f"{arguments.tokens} tokens in {time.perf_counter() - start:.2f} s, {label}")
print(f"{fusion.stats()}\n\n{text}")
