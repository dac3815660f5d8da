"""The cases of `benchmarks.decoding`, and the bytes that each must read for a token."""

from dataclasses import dataclass, replace

from benchmarks.quantized import FP8, GROUP, INT4, INT8

BF16 = "bf16"
WEIGHT_BYTES = {BF16: 2.0, INT8: 1.0, FP8: 1.0, INT4: 0.5 + 4 / GROUP}
"""The bytes of one element of a layer's weight. An int4 group has a scale and a zero point in BF16."""
FEW_WORDS = 1024
"""The vocabulary of a case that times only some layers of a model. Its head is at most 1% of the bytes."""
PROCESS_BYTES = 2 << 30
"""The GPU memory that a process needs for its CUDA context, its activations and the FP64 reference."""


@dataclass(frozen=True)
class Sizes:
    layers: int
    hidden: int
    intermediate: int
    """The width of the MLP, or of one expert."""
    head_dim: int
    vocabulary: int = FEW_WORDS
    heads: int = 32
    kv_heads: int = 8
    experts: int = 0
    chosen_experts: int = 0


LLAMA_1B = Sizes(16, 2048, 8192, 64, vocabulary=128256)
LLAMA_8B = Sizes(8, 4096, 14336, 128)
QWEN3_30B_A3B = Sizes(8, 2048, 768, 128, kv_heads=4, experts=128, chosen_experts=8)


@dataclass(frozen=True)
class Case:
    name: str
    sizes: Sizes
    batch: int = 1
    live: int = 128
    """The number of tokens that each sequence has in the cache."""
    capacity: int = 1024
    weights: str = BF16
    batch_invariant: bool = False
    baseline: str | None = None
    """The name of the same case with BF16 weights and default options."""

    @property
    def floor_bytes(self) -> float:
        """The weights that a step reads, and the live keys and values. Norms and row scales are too small to count."""
        return self._weight_bytes(self.sizes.chosen_experts) + self._cache_bytes(self.live)

    @property
    def memory_bytes(self) -> float:
        """The GPU memory that one contender needs."""
        return self._weight_bytes(self.sizes.experts) + self._cache_bytes(self.capacity) + PROCESS_BYTES

    def shrunk(self) -> "Case":
        """A tiny case of the same kind, to try the benchmark itself."""
        experts = {"experts": 8, "chosen_experts": 2} if self.sizes.experts else {}
        sizes = Sizes(1, GROUP, GROUP, 32, vocabulary=96, heads=4, kv_heads=2, **experts)
        return replace(self, sizes=sizes, batch=min(self.batch, 5), live=16, capacity=64)

    def _weight_bytes(self, experts: int) -> float:
        sizes = self.sizes
        attention = 2 * (sizes.heads + sizes.kv_heads) * sizes.head_dim
        layer = (attention + 3 * sizes.intermediate * max(experts, 1) + sizes.experts) * sizes.hidden
        return sizes.layers * layer * WEIGHT_BYTES[self.weights] + sizes.vocabulary * sizes.hidden * WEIGHT_BYTES[BF16]

    def _cache_bytes(self, tokens: int) -> float:
        return 2 * self.sizes.layers * self.batch * self.sizes.kv_heads * tokens * self.sizes.head_dim * 2


_LONG = {"live": 4096, "capacity": 4352}
_HALF_FULL = {"live": 1024, "capacity": 2048}
_CASES = (
    Case("8b", LLAMA_8B),
    *(Case(f"8b-{weights}", LLAMA_8B, weights=weights, baseline="8b") for weights in (INT4, INT8, FP8)),
    Case("experts", QWEN3_30B_A3B),
    Case("1b", LLAMA_1B),
    Case("1b-long", LLAMA_1B, **_LONG),
    *(Case(f"1b-batch{batch}", LLAMA_1B, batch, **_HALF_FULL) for batch in (8, 32, 64)),
    Case("8b-long", LLAMA_8B, **_LONG),
    Case("1b-invariant", LLAMA_1B, batch_invariant=True, baseline="1b"),
    Case("1b-batch32-invariant", LLAMA_1B, 32, **_HALF_FULL, batch_invariant=True, baseline="1b-batch32"),
)
CASES = {case.name: case for case in _CASES}
"""Cases start in this order, so those that Inductor is slowest to tune come early."""
