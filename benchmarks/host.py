"""What a call of a compiled model costs the host, with fusion and with Inductor.

The models are too small to fill a GPU, so the wall time of many calls in a row is the host's. The contenders take
turns in one process, as a host's speed drifts by more than their difference.
"""

import argparse
import itertools
import json
import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import torch
from torch import nn

import fusion  # noqa: F401 - it need not be installed

CONTENDERS = ("fusion", "inductor")
MODES = ("inference", "training")
WIDTH, VOCABULARY = 128, 512
LENGTH, LENGTHS = 320, range(257, 513)
"""The static length, and the dynamic ones."""
REPEATED = 8
"""The number of dynamic lengths that take turns."""
ROUNDS, CALLS = 21, 24
NEW_ROUNDS, NEW_CALLS = 9, 12
"""Fewer calls are made at new lengths, as each length serves once."""


class MLP(nn.Module):
    """Residual blocks of a norm and two linear layers."""

    def __init__(self, layers: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH))
            for _ in range(layers)
        )

    def example(self, length: int) -> torch.Tensor:
        return torch.randn(1, length, WIDTH, dtype=torch.bfloat16)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for block in self.blocks:
            x = x + block(x)
        return x.float().square().mean() if self.training else x


class LanguageModel(nn.Module):
    """A model of `transformers`, which gives its loss in training and otherwise its logits."""

    def __init__(self, kind: str, layers: int, **sizes: int) -> None:
        import transformers

        super().__init__()
        common = {"vocab_size": VOCABULARY, "hidden_size": WIDTH, "num_attention_heads": 2, "use_cache": False}
        config = transformers.AutoConfig.for_model(kind, num_hidden_layers=layers, **common, **sizes)
        self.model = transformers.AutoModelForCausalLM.from_config(config)

    def example(self, length: int) -> torch.Tensor:
        return torch.randint(VOCABULARY, (1, length))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.model(tokens, labels=tokens).loss if self.training else self.model(tokens).logits


MODELS: dict[str, Callable[[int], nn.Module]] = {
    "mlp": MLP,
    "llama": lambda layers: LanguageModel("llama", layers, intermediate_size=2 * WIDTH, num_key_value_heads=1),
    "gpt2": lambda layers: LanguageModel("gpt2", layers, bos_token_id=0, eos_token_id=0),
}


class Case:
    """One model, compiled by each contender."""

    def __init__(self, model: nn.Module, device: str, *, is_dynamic: bool) -> None:
        torch.compiler.reset()
        self.model, self.device, self.is_dynamic = model.to(device, torch.bfloat16), device, is_dynamic
        self.parameters = list(model.parameters())
        self.compiled = {
            "fusion": torch.compile(model, backend="fusion", options={"strict": True}),
            "inductor": torch.compile(model),
        }

    def example(self, length: int) -> torch.Tensor:
        x = self.model.example(length).to(self.device)
        if self.is_dynamic:
            torch._dynamo.mark_dynamic(x, 1)
        return x

    def call(self, function: Callable[..., torch.Tensor], x: torch.Tensor) -> torch.Tensor:
        result = function(x)
        if self.model.training:
            result.backward()
            for each in self.parameters:
                each.grad = None
        return result

    def warm_up(self, examples: Sequence[torch.Tensor]) -> None:
        """Compiles, and compares each result with eager's. The tolerance covers BF16 and dropout."""
        for x, function in itertools.product(examples, self.compiled.values()):
            actual, expected = self.call(function, x).float(), self.call(self.model, x).float()
            if not (error := ((actual - expected).norm() / expected.norm()).item()) < 0.05:
                raise AssertionError(f"a result differs from eager's by {error:.3g}")

    def microseconds(self, examples: Iterator[torch.Tensor], rounds: int, calls: int) -> dict[str, float]:
        """The median time of a call. Each call takes the next example."""
        synchronize = torch.cuda.synchronize if self.device == "cuda" else lambda: None
        times: dict[str, list[float]] = {name: [] for name in CONTENDERS}
        for turn in range(rounds):
            for name in CONTENDERS[:: 1 if turn % 2 else -1]:
                function, batch = self.compiled[name], list(itertools.islice(examples, calls))
                synchronize()
                start = time.perf_counter()
                for x in batch:
                    self.call(function, x)
                synchronize()
                times[name].append((time.perf_counter() - start) / calls * 1e6)
        return {name: statistics.median(each) for name, each in times.items()}


def measure(
    case: Case, seed: int, timing: Callable[[], AbstractContextManager] = nullcontext
) -> Iterator[tuple[str, dict[str, float]]]:
    """Each kind of length with the contenders' times. The timed calls are made inside `timing`."""
    if not case.is_dynamic:
        case.warm_up([x := case.example(LENGTH)] * 2)
        with timing():
            yield "static", case.microseconds(itertools.repeat(x), ROUNDS, CALLS)
        return
    others = random.Random(seed).sample(LENGTHS[1:-1], len(LENGTHS) - 2)
    examples = list(map(case.example, [LENGTHS[0], LENGTHS[-1], *others]))
    case.warm_up(examples[:REPEATED])
    with timing():
        yield "dynamic, seen", case.microseconds(itertools.cycle(examples[:REPEATED]), ROUNDS, CALLS)
        yield "dynamic, new", case.microseconds(iter(examples[REPEATED:]), NEW_ROUNDS, NEW_CALLS)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=list(MODELS), choices=list(MODELS))
    parser.add_argument("--modes", nargs="+", default=MODES, choices=MODES)
    parser.add_argument("--shapes", nargs="+", default=("static", "dynamic"), choices=("static", "dynamic"))
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--device", default="cuda", choices=("cuda", "cpu"))
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="of the order of the lengths")
    parser.add_argument("--json", type=Path, help="where to write the results")
    arguments = parser.parse_args(argv)

    card = torch.cuda.get_device_name() if arguments.device == "cuda" else "a CPU"
    print(f"{card}, torch {torch.__version__}, seed {arguments.seed}. Times are microseconds a call.\n")
    print("| Model | Mode | Lengths | fusion | Inductor | Ratio |\n|---|---|---|---:|---:|---:|", flush=True)
    results = []
    for name, mode, shapes in itertools.product(arguments.models, arguments.modes, arguments.shapes):
        model = MODELS[name](arguments.layers).train(mode == "training")
        with torch.set_grad_enabled(model.training):
            for lengths, times in measure(
                Case(model, arguments.device, is_dynamic=shapes == "dynamic"), arguments.seed
            ):
                ours, theirs = times["fusion"], times["inductor"]
                print(f"| {name} | {mode} | {lengths} | {ours:.0f} | {theirs:.0f} | {ours / theirs:.2f} |", flush=True)
                results.append({"model": name, "mode": mode, "lengths": lengths, **times})
    ratios = [each["fusion"] / each["inductor"] for each in results]
    print(f"\nGeometric mean {statistics.geometric_mean(ratios):.2f}, greatest {max(ratios):.2f}")
    if arguments.json:
        arguments.json.parent.mkdir(parents=True, exist_ok=True)
        arguments.json.write_text(json.dumps({"card": card, "torch": str(torch.__version__), "results": results}))


if __name__ == "__main__":
    main()
