"""The BF16 GEMMs that are timed: plain ones through `fusion.gemm`, and fused ones through `torch.compile`."""

import importlib
import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

import fusion
from benchmarks import accuracy, races, timing
from benchmarks.results import Record
from fusion.backends.cuda.archs import DEFAULT
from fusion.backends.cuda.backend import current_gpu
from fusion.runtime import Report

SUITES = ("dense", "decode", "random", "fused")

# DeepGEMM's (n, k), by the type of the result.
BF16_WEIGHTS = ((2112, 7168), (576, 7168), (24576, 1536), (32768, 512), (7168, 16384), (4096, 7168), (7168, 2048))
FP32_WEIGHTS = ((256, 7168), (129280, 7168))
TOKENS = 4096
# Tokens, hidden size and FFN size.
MODELS = {"llama-8b": (8192, 4096, 14336), "llama-1b": (8192, 2048, 8192), "gpt2": (16384, 768, 3072)}


@dataclass(frozen=True)
class Case(races.Case):
    kind: str
    m: int
    n: int
    k: int

    @property
    def name(self) -> str:
        return f"{self.kind} {self.m}x{self.n}x{self.k}"

    @property
    def flops(self) -> int:
        return 2 * self.m * self.n * self.k

    def shrunk(self) -> "Case":
        m, n, k = (size if size <= 64 else 64 + size % 56 // 8 * 8 for size in (self.m, self.n, self.k))
        return replace(self, m=m, n=n, k=k)

    def check(self, sample: Sequence[Tensor], reference: Sequence[Tensor]) -> Record:
        """Holds every result to BF16's tolerance. Tensor cores truncate as they add, so long sums would miss FP32's."""
        try:
            return {"rms_error": accuracy.rms_errors([x.bfloat16() for x in sample], reference)[0]}
        except accuracy.WrongResult as wrong:
            return {"error": str(wrong)}


@dataclass(frozen=True)
class Plain(Case):
    """A GEMM with no epilogue but an optional accumulation. Its arguments are `a`, `b` and `d`."""

    layout: str = "nt"
    dtype: torch.dtype = torch.bfloat16
    accumulates: bool = False

    @property
    def name(self) -> str:
        result = "fp32" if self.dtype is torch.float32 else "bf16"
        return f"{self.kind} {self.layout} {result}{'+c' * self.accumulates} {self.m}x{self.n}x{self.k}"

    def arguments(self, device: str, filled: bool = True) -> list[Tensor]:
        make = torch.randn if filled else torch.empty
        a = (self.m, self.k) if self.layout[0] == "n" else (self.k, self.m)
        b = (self.k, self.n) if self.layout[1] == "n" else (self.n, self.k)
        operands = [make(shape, dtype=torch.bfloat16, device=device) for shape in (a, b)]
        return [*operands, make((self.m, self.n), dtype=self.dtype, device=device)]

    def rotated(self, arguments: list[Tensor]) -> list[list[Tensor]]:
        *operands, d = arguments
        return [[*each, d.clone()] for each in timing.input_sets(operands)]

    def reference(self, arguments: list[Tensor]) -> list[Tensor]:
        a, b = (x.double() if letter == "n" else x.double().T for x, letter in zip(arguments, self.layout))
        return [a @ b + arguments[2] if self.accumulates else a @ b]

    def contender(self, name: str, backend: str | None) -> timing.Run | None:
        if name == "triton" and not self.accumulates:
            return self._in_triton
        if name not in ("fusion", "cublas", "deep_gemm"):
            return None
        module = importlib.import_module(name) if name == "deep_gemm" else fusion.gemm
        function = getattr(module, f"{'cublaslt' if name == 'cublas' else 'bf16'}_gemm_{self.layout}")
        compiled_dims = [] if name == "cublas" else ["nk" if self.layout[0] == "n" else "mn"]

        def run(arguments: list[Tensor]) -> list[Tensor]:
            a, b, d = arguments
            with fusion.gemm.backend(backend):
                function(a, b, d, d if self.accumulates else None, *compiled_dims)
            return [d]

        return run

    def _in_triton(self, arguments: list[Tensor]) -> list[Tensor]:
        a, b = (x if letter == "n" else x.T for x, letter in zip(arguments, self.layout))
        importlib.import_module("benchmarks.triton_gemm").gemm(a, b, arguments[2])
        return arguments[2:]

    def explain(self, device: str, backend: str | None) -> Report:
        return fusion.gemm.explain(self.contender("fusion", backend), self.arguments(device, filled=False))


def swiglu(x: Tensor, gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(F.linear(x, gate)) * F.linear(x, up)


def swiglu_halves(x: Tensor, weight: Tensor) -> Tensor:
    gate, up = F.linear(x, weight).chunk(2, -1)
    return F.silu(gate) * up


def bias_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.gelu(F.linear(x, weight, bias), approximate="tanh")


def residual(x: Tensor, weight: Tensor, skipped: Tensor) -> Tensor:
    return skipped + F.linear(x, weight)


@dataclass(frozen=True)
class Fused(Case):
    """A PyTorch function of linear layers and an epilogue. `n` is the total number of rows in its weights."""

    function: Callable[..., Tensor]

    def arguments(self, device: str, filled: bool = True) -> list[Tensor]:
        def randn(*shape: int) -> Tensor:
            return (torch.randn if filled else torch.empty)(shape, dtype=torch.bfloat16, device=device)

        count = 2 if self.function is swiglu else 1
        weights = [randn(self.n // count, self.k) / math.sqrt(self.k) for _ in range(count)]
        others = {bias_gelu: [(self.n,)], residual: [(self.m, self.n)]}.get(self.function, [])
        return [randn(self.m, self.k), *weights, *(randn(*shape) for shape in others)]

    def reference(self, arguments: list[Tensor]) -> list[Tensor]:
        return [self.function(*(x.double() for x in arguments))]

    def contender(self, name: str, backend: str | None) -> timing.Run | None:
        if name not in ("fusion", "inductor", "eager"):
            return None
        options = _options(backend) if name == "fusion" else None
        function = self.function
        if name != "eager":
            _allow_recompiles()
            function = torch.compile(function, backend=name, options=options, fullgraph=True, dynamic=False)
        return lambda arguments: [function(*arguments)]

    def explain(self, device: str, backend: str | None) -> Report:
        _allow_recompiles()
        return fusion.explain(self.function, *self.arguments(device), **_options(backend))


def _options(backend: str | None) -> dict[str, str | None]:
    """Except on Hopper, "auto" would leave each of these cases to cuBLAS."""
    return {"backend": backend, "matmul": "auto" if current_gpu(DEFAULT.arch).has_wgmma else "fusion"}


def _allow_recompiles() -> None:
    """Raises Dynamo's limit on recompiles, which cases of one kind would reach, as they share a code object."""
    importlib.import_module("torch._dynamo").config.recompile_limit = 20 * len(MODELS)


def _forward(suite: str, tokens: tuple[int, ...]) -> Iterator[Case]:
    for m in tokens:
        yield from (Plain(suite, "forward", m, n, k) for n, k in BF16_WEIGHTS)
        yield from (Plain(suite, "forward", m, n, k, dtype=torch.float32) for n, k in FP32_WEIGHTS)


def _backward() -> Iterator[Case]:
    for n, k in BF16_WEIGHTS:
        yield Plain("dense", "dgrad", TOKENS, k, n, "nn")
        yield Plain("dense", "wgrad", n, TOKENS, k, "tn", torch.float32, accumulates=True)
        yield Plain("dense", "wgrad", n, TOKENS, k, "tn")


def _random(seed: int, count: int) -> Iterator[Case]:
    """Draws log-uniform sizes. A size that is a row's length is rounded to a multiple of 8, for TMA."""
    draw = random.Random(seed)
    while count:
        layout = draw.choice(("nt", "nn", "tn", "tt"))
        in_rows = {"m": layout[0] == "t", "n": True, "k": layout != "tn"}
        m, n, k = (round(2 ** draw.uniform(7, 14)) // step * step for step in (8**x for x in in_rows.values()))
        can_leave_l2 = 2 * (m + n) * k * timing.MAX_INPUT_SETS >= timing.ROTATED_BYTES
        if can_leave_l2 and all(size % 64 for size in (m, n, k)):
            count -= 1
            yield Plain("random", "random", m, n, k, layout)


def _fused() -> Iterator[Case]:
    for model, (tokens, hidden, ffn) in MODELS.items():
        yield Fused("fused", f"swiglu {model}", tokens, 2 * ffn, hidden, swiglu)
        yield Fused("fused", f"swiglu-halves {model}", tokens, 2 * ffn, hidden, swiglu_halves)
        yield Fused("fused", f"bias-gelu {model}", tokens, ffn, hidden, bias_gelu)
        yield Fused("fused", f"residual-attention {model}", tokens, hidden, hidden, residual)
        yield Fused("fused", f"residual-down {model}", tokens, hidden, ffn, residual)


def all_cases(seed: int, count: int) -> list[Case]:
    dense = [*_forward("dense", (128, TOKENS)), *_backward()]
    return [*dense, *_forward("decode", (1, 8, 16, 32, 64)), *_random(seed, count), *_fused()]
