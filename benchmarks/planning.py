"""How the time that fusion spends planning a model grows with its layers, once the kernels are cached.

Planning is all that fusion does between getting an ATen graph and returning the function that runs it.
"""

import argparse
import time
from unittest import mock

import torch
import transformers

from fusion.frontend.dynamo.capture import Capture

LAYERS = (4, 40)
REPEATS = 3


def planning_seconds(layers: int, device: str) -> float:
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=layers, vocab_size=512, **sizes))
    tokens = torch.randint(512, (2, 32), device=device)
    plan, spent = Capture.compile, []

    def timed(*arguments):
        start = time.perf_counter()
        run = plan(*arguments)
        spent.append(time.perf_counter() - start)
        return run

    torch.compiler.reset()
    options = {"backend": "cuda" if device == "cuda" else "emulator", "strict": True}
    with mock.patch.object(Capture, "compile", timed), torch._functorch.config.patch(enable_autograd_cache=False):
        torch.compile(model.to(device), backend="fusion", options=options)(tokens, labels=tokens).loss.backward()
    return sum(spent)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu", choices=("cuda", "cpu"))
    device = parser.parse_args(argv).device
    planning_seconds(LAYERS[0], device)  # Compiles the kernels.
    few, many = (min(planning_seconds(layers, device) for _ in range(REPEATS)) for layers in LAYERS)
    print(f"{LAYERS[0]} layers: {few:.2f} s; {LAYERS[1]} layers: {many:.2f} s; ratio {many / few:.1f}")


if __name__ == "__main__":
    main()
