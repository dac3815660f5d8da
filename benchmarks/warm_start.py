"""The time to the end of the first training step of a Llama in a new process, with fusion and with Inductor.

One process for each contender fills that contender's caches, and the two run at once. The warm processes then run one
at a time. A process has imported torch and built its model before its clock starts, and has not imported fusion.
"""

import argparse
import multiprocessing
import os
import statistics
import tempfile
import time
from multiprocessing.connection import Connection

CONTENDERS = ("fusion", "inductor")
SIZES = {"hidden_size": 512, "intermediate_size": 1408, "num_attention_heads": 8, "num_key_value_heads": 2}
VOCABULARY = 4096
TOKENS = {"cuda": (4, 1024), "cpu": (2, 64)}
TOLERANCE = 0.1
"""The largest error of the gradients that is accepted, relative to their norm in eager."""


def first_step(contender: str, folder: str, device: str, layers: int, pipe: Connection) -> None:
    """Builds the model, waits for its turn, and sends the times of the first step."""
    os.environ.update({f"{name}_CACHE_DIR": f"{folder}/{name}" for name in ("FUSION", "TORCHINDUCTOR", "TRITON")})
    import torch
    import transformers

    torch.manual_seed(0)
    with torch.device(device):
        config = transformers.LlamaConfig(num_hidden_layers=layers, vocab_size=VOCABULARY, use_cache=False, **SIZES)
        model = transformers.LlamaForCausalLM(config).to(torch.bfloat16 if device == "cuda" else torch.float32)
        tokens = torch.randint(VOCABULARY, TOKENS[device])

    def gradients(function):
        model.zero_grad()
        function(tokens, labels=tokens).loss.backward()
        torch.get_device_module(device).synchronize()
        return [each.grad for each in model.parameters()]

    expected = gradients(model)  # This also loads the libraries that both contenders call.
    pipe.send("ready")
    pipe.recv()
    wall, cpu = time.perf_counter(), time.process_time()
    if contender == "fusion":
        import fusion  # noqa: F401 - it need not be installed
    actual = gradients(torch.compile(model, backend=contender))
    times = time.perf_counter() - wall, time.process_time() - cpu
    error = sum((a.float() - b.float()).square().sum() for a, b in zip(actual, expected, strict=True))
    if not error <= TOLERANCE**2 * sum(each.float().square().sum() for each in expected):
        raise AssertionError(f"the gradients of {contender} differ from eager's")
    pipe.send(times)


class Process:
    """A new interpreter that takes one first step when it is told to."""

    def __init__(self, *arguments: object) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self._process = context.Process(target=first_step, args=(*arguments, theirs))
        self._process.start()
        theirs.close()

    def start(self) -> None:
        self.pipe.recv()
        self.pipe.send("go")

    def seconds(self) -> tuple[float, float]:
        """The wall time of the step, and the CPU time of the process itself."""
        times = self.pipe.recv()
        self._process.join()
        return times


def measure(device: str, layers: int, rounds: int, folder: str) -> dict[str, dict[str, float]]:
    cold, *warm = (
        {name: Process(name, f"{folder}/{name}", device, layers) for name in CONTENDERS} for _ in range(1 + rounds)
    )
    for process in cold.values():
        process.start()
    found = {name: {"cold": process.seconds()[0]} for name, process in cold.items()}
    times = {name: [] for name in CONTENDERS}
    for name, process in (pair for each in warm for pair in each.items()):
        process.start()
        times[name].append(process.seconds())
    for name in CONTENDERS:
        found[name]["warm"], found[name]["warm, CPU time"] = map(statistics.median, zip(*times[name]))
    return found


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", choices=TOKENS)
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=1, help="the warm starts of each contender; the median is shown")
    options = parser.parse_args(argv)
    with tempfile.TemporaryDirectory(prefix="fusion-warm-start-") as folder:
        try:
            found = measure(options.device, options.layers, options.rounds, folder)
        finally:
            for waiting in multiprocessing.active_children():
                waiting.kill()
    ours, theirs = (found[name] for name in CONTENDERS)
    print(f"{'First step (s)':<16}{'fusion':>8}{'Inductor':>10}{'ratio':>8}")
    for row in ours:
        print(f"{row:<16}{ours[row]:>8.1f}{theirs[row]:>10.1f}{ours[row] / theirs[row]:>8.2f}")


if __name__ == "__main__":
    main()
