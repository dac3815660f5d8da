"""Fine-tunes a Hugging Face language model on a text, with the model and the optimiser step compiled by fusion."""

import argparse
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import fusion

SAMPLE = """A compiler for tensors reads a whole program before it runs any of it. It finds the operations that can
share one trip through memory, and writes a single kernel for them. The answers stay the same, and they arrive sooner.
"""

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder")
parser.add_argument("--text", type=Path, help="a file to learn from, instead of a short sample")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--batch", type=int, default=4)
parser.add_argument("--length", type=int, default=32, help="the tokens in each sequence")
parser.add_argument("--output", type=Path, help="a folder to save the tuned model in")
arguments = parser.parse_args()

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained(arguments.model)
model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32).to(device).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)

tokens = torch.tensor(tokenizer(arguments.text.read_text() if arguments.text else SAMPLE).input_ids, device=device)
if len(tokens) <= arguments.length:
    parser.error(f"the text has only {len(tokens)} tokens, and --length is {arguments.length}")
sequences = tokens.unfold(0, arguments.length + 1, 1)


@torch.compile(backend="fusion")
def loss_of(batch: torch.Tensor) -> torch.Tensor:
    with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
        logits = model(batch[:, :-1], use_cache=False).logits
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())


@torch.compile(backend="fusion")
def update() -> None:
    optimizer.step()


for step in range(arguments.steps):
    start = time.perf_counter()
    loss = loss_of(sequences[torch.randint(len(sequences), (arguments.batch,))])
    loss.backward()
    update()
    optimizer.zero_grad()
    print(f"step {step}: loss {loss.item():.3f} in {1000 * (time.perf_counter() - start):.0f} ms")

print(fusion.stats())

if arguments.output:
    model.save_pretrained(arguments.output)
    tokenizer.save_pretrained(arguments.output)
