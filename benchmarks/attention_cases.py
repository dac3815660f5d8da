"""The BF16 attention cases, as ordinary PyTorch code on inputs laid out as [batch, length, heads, dim].

Our contenders are `fusion` (with `matmul="fusion"`), `auto` (with the default setting) and `written` (with the softmax
written out). The rivals are `fa4` (FlashAttention-4), `torch` (eager SDPA), `inductor` (its FlexAttention) and `fa2`
(eager SDPA with only its FlashAttention-2 kernels, which are built on `mma.sync`).
"""

import functools
import importlib
import itertools
import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks import races, timing
from benchmarks.results import Record

SUITES = ("plain", "random", "masks", "variants", "dropout", "decoding", "long", "cold")
OURS = ("fusion", "auto", "written")
RIVALS = ("fa4", "torch", "inductor", "fa2")

TOKENS = 16384
HEADS = {64: 32, 96: 24, 128: 16, 256: 8}
SOFT_CAP = 30.0
DROPOUT = 0.1
# The largest RMS error as a share of the reference's RMS, and that of one row as a share of its own plus that RMS.
TOLERANCE, ROW_TOLERANCE = 2e-2, 0.6
REFERENCE_SCORES = 1 << 24

Function = Callable[..., Tensor]


def compiled(function: Function, name: str, backend: str | None, dynamic: bool = False) -> Function:
    # The cases of one kind share a code object, and would add up to Dynamo's limit on recompiles.
    config = importlib.import_module("torch._dynamo").config
    config.recompile_limit = config.accumulated_recompile_limit = 1000
    if name == "inductor":
        # Each worker would otherwise start a pool of its own, for graphs that have one large kernel.
        importlib.import_module("torch._inductor.config").compile_threads = 1
        return torch.compile(function, fullgraph=True, dynamic=dynamic)
    options = {"backend": backend, "strict": True, "matmul": "auto" if name == "auto" else "fusion"}
    return torch.compile(function, backend="fusion", options=options, fullgraph=True, dynamic=dynamic)


def repeat_kv(x: Tensor, heads: int) -> Tensor:
    """Repeats each key head over its query heads, as Hugging Face's models do."""
    batch, key_heads, length, dim = x.shape
    if key_heads == heads:
        return x
    return x[:, :, None].expand(batch, key_heads, heads // key_heads, length, dim).reshape(batch, heads, length, dim)


def sdpa(q: Tensor, k: Tensor, v: Tensor, causal: bool, drops: bool = False) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    grouped = {"enable_gqa": True} if q.size(1) != k.size(1) else {}
    out = F.scaled_dot_product_attention(q, k, v, dropout_p=DROPOUT if drops else 0.0, is_causal=causal, **grouped)
    return out.transpose(1, 2).contiguous()


def flash_sdpa(*arguments: Any) -> Tensor:
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return sdpa(*arguments)


def cached_sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    """SDPA with a mask, on keys and values that are laid out as [batch, heads, length, dim]."""
    heads = q.size(2)
    out = F.scaled_dot_product_attention(q.transpose(1, 2), repeat_kv(k, heads), repeat_kv(v, heads), mask)
    return out.transpose(1, 2).contiguous()


def masked_sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    return cached_sdpa(q, k.transpose(1, 2), v.transpose(1, 2), mask)


def paged_sdpa(q: Tensor, k_pages: Tensor, v_pages: Tensor, table: Tensor, lengths: Tensor) -> Tensor:
    k, v = k_pages[table].flatten(1, 2), v_pages[table].flatten(1, 2)
    return masked_sdpa(q, k, v, torch.arange(k.size(1), device=q.device) < lengths[:, None, None, None])


def _rms(x: Tensor, dim: int | None = None) -> Tensor:
    return x.square().mean(dim).sqrt()


@dataclass(frozen=True)
class Attention(races.Case):
    """Plain or causal attention. Its arguments are Q, K, V and, with `backward`, the output's gradient."""

    kind: str
    batch: int
    length: int
    heads: int
    group: int
    """The number of query heads of each key head."""
    dim: int
    backward: bool = False

    @property
    def name(self) -> str:
        sizes = f"{self.batch}x{self.length}x{self.heads}/{self.heads // self.group}x{self.dim}"
        return f"{self.kind} {sizes} {'bwd' if self.backward else 'fwd'}"

    @property
    def causal(self) -> bool:
        return "causal" in self.kind

    @property
    def density(self) -> float:
        """About the share of the scores that count."""
        return 0.5 if self.causal else 1.0

    @property
    def flops(self) -> int:
        return round((14 if self.backward else 4) * self.batch * self.heads * self.length**2 * self.dim * self.density)

    def shrunk(self) -> "Attention":
        group = min(self.group, 2)
        return replace(self, batch=min(self.batch, 2), length=128 + self.length % 31, heads=2 * group, group=group)

    def arguments(self, device: str, filled: bool = True) -> list[Tensor]:
        heads = [self.heads, *[self.heads // self.group] * 2, *[self.heads] * self.backward]
        return [
            torch.randn(self.batch, self.length, each, self.dim, dtype=torch.bfloat16, device=device) for each in heads
        ]

    def steering(self, device: torch.device) -> tuple[object, ...]:
        """The arguments after Q, K and V, such as a mask. They are the same in every call, and are built untimed."""
        return (self.causal,)

    def function(self, name: str, backend: str | None) -> Function | None:
        """The named contender, as a function of Q, K, V and `steering`."""
        if name == "fa4":
            flash = importlib.import_module("flash_attn.cute").flash_attn_func
            return lambda q, k, v, *_: flash(q, k, v, causal=self.causal)[0]
        if name == "fusion" or (name == "auto" and self.suite in ("plain", "random")):
            return compiled(sdpa, name, backend)
        return {"torch": sdpa, "fa2": flash_sdpa}.get(name)

    def contender(self, name: str, backend: str | None) -> timing.Run | None:
        if (function := self.function(name, backend)) is None:
            return None

        def run(arguments: list[Tensor]) -> list[Tensor]:
            others = steering_of(self, arguments[0].device)
            if self.backward:
                return races.with_gradients(lambda *qkv: function(*qkv, *others), arguments[:3], arguments[3])
            return [function(*arguments, *others)]

        return run

    def sample(self, results: Sequence[Tensor]) -> list[Tensor]:
        """The last key head of the last batch, and its query heads, as [heads, length, dim]."""
        return [x[-1, :, -(self.group if x.size(2) == self.heads else 1) :].transpose(0, 1) for x in results]

    def sampled_scores(self, scores: Tensor, m: Tensor, n: Tensor) -> Tensor:
        """Modifies and masks the scores of the sampled heads, at the queries `m` (a column) and the keys `n`."""
        return scores.masked_fill(n > m, -math.inf) if self.causal else scores

    def reference(self, arguments: list[Tensor]) -> list[Tensor]:
        return self.in_fp64(*Attention.sample(self, arguments))

    def in_fp64(self, q: Tensor, k: Tensor, v: Tensor, dy: Tensor | None = None, dropout: float = 0.0) -> list[Tensor]:
        """The sample's output and, given `dy`, its gradients, computed for a few queries at a time."""
        leaves = q, k, v = [x.double().requires_grad_(dy is not None) for x in (q, k, v)]
        m, n = (torch.arange(x.size(1), device=x.device) for x in (q, k))
        outputs, step = [], max(1, REFERENCE_SCORES // (self.group * len(n)))
        for start in range(0, len(m), step):
            rows, keys = slice(start, start + step), slice(start + step if self.causal else None)
            scores = self.sampled_scores(q[:, rows] @ k[0, keys].T * self.dim**-0.5, m[rows, None], n[keys])
            sees = scores.detach().amax(2, keepdim=True) > -math.inf
            out = F.dropout(scores.masked_fill(~sees, 0).softmax(2), dropout) @ v[0, keys] * sees
            if dy is not None:
                out.backward(dy[:, rows].double())
            outputs.append(out.detach())
        return [torch.cat(outputs, 1), *(x.grad for x in leaves if dy is not None)]

    def check(self, sample: Sequence[Tensor], reference: Sequence[Tensor]) -> Record:
        record: Record = {"rms_errors": []}
        for label, result, exact in zip(("out", "dq", "dk", "dv"), sample, reference):
            error, scale = result.double() - exact, _rms(exact)
            rms, row = (_rms(error) / scale).item(), (_rms(error, 2) / (_rms(exact, 2) + scale)).max().item()
            record["rms_errors"].append(rms)
            if not (rms <= TOLERANCE and row <= ROW_TOLERANCE):
                record.setdefault("error", f"{label} has RMS error {rms:.2g}, and {row:.2g} in its worst row")
        return record

    def figures(self, run: timing.Run, arguments: list[Tensor]) -> Record:
        """Measures the peak memory of one call, beyond its arguments and results."""
        if not arguments[0].is_cuda:
            return {}
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        results = run(arguments)
        return {"extra_mb": (torch.cuda.max_memory_allocated() - before - timing.nbytes(results)) / 1e6}

    def rotated(self, arguments: list[Tensor]) -> list[list[Tensor]]:
        # Inputs of half the usual total already exceed L2, and a second set would double the time of a slow case.
        is_large = 2 * timing.nbytes(arguments) >= timing.ROTATED_BYTES or not arguments[0].is_cuda
        return [arguments] if is_large else timing.input_sets(arguments)


@functools.cache
def steering_of(case: Attention, device: torch.device) -> tuple[object, ...]:
    return case.steering(device)


def _lengths(batch: int, least: int, most: int) -> list[int]:
    """Lengths that fall evenly from `most` towards `least`."""
    return [most - (most - least) * (2 * row + 1) // (2 * batch) for row in range(batch)]


@dataclass(frozen=True)
class Masked(Attention):
    """A causal or padding mask that arrives as a tensor. FlashAttention-4 gets the flag and the lengths instead."""

    @property
    def lengths(self) -> list[int]:
        return _lengths(self.batch, self.length // 2 if "padding" in self.kind else self.length, self.length)

    @property
    def density(self) -> float:
        shares = [length / self.length for length in self.lengths]
        return sum(share**2 / 2 if self.causal else share for share in shares) / self.batch

    def visible(self, m: Tensor, n: Tensor, length: Tensor | int) -> Tensor:
        """With a causal mask, padded queries see no key, since FlashAttention-4 can only be told to skip them."""
        return (n <= m) & (m < length) if self.causal else n < length

    def steering(self, device: torch.device) -> tuple[object, ...]:
        n, lengths = torch.arange(self.length, device=device), torch.tensor(self.lengths, device=device)
        mask = self.visible(n[:, None], n, lengths[:, None, None, None])
        return mask.expand(self.batch, 1, self.length, self.length), lengths.int()

    def function(self, name: str, backend: str | None) -> Function | None:
        if name == "fa4" and "padding" in self.kind:
            flash = importlib.import_module("flash_attn.cute").flash_attn_varlen_func
            told = {"max_seqlen_q": self.length, "max_seqlen_k": self.length, "causal": self.causal}
            return lambda q, k, v, mask, lengths: flash(
                q, k, v, seqused_q=lengths if self.causal else None, seqused_k=lengths, **told
            )[0]
        if name in ("fusion", "torch"):
            function = masked_sdpa if name == "torch" else compiled(masked_sdpa, name, backend)
            return lambda q, k, v, mask, lengths: function(q, k, v, mask)
        return None if name == "fa2" else super().function(name, backend)

    def sampled_scores(self, scores: Tensor, m: Tensor, n: Tensor) -> Tensor:
        return scores.masked_fill(~self.visible(m, n, self.lengths[-1]), -math.inf)

    def check(self, sample: Sequence[Tensor], reference: Sequence[Tensor]) -> Record:
        """Compares the live rows, as FlashAttention-4 does not write the others."""
        return super().check(*([x[:, : self.lengths[-1]] for x in each] for each in (sample, reference)))


def variant_mask(kind: str, window: int, documents: Tensor | None) -> Callable[..., Tensor] | None:
    """A variant's `mask_mod`. It also works on whole tensors of positions."""
    if "window" in kind:
        return lambda b, h, m, n: (m >= n) & (m - n < window)
    if kind == "documents":
        return lambda b, h, m, n: (m >= n) & (documents[b, m] == documents[b, n])
    return None if kind == "bias" else lambda b, h, m, n: m >= n


def soft_capped(scores: Tensor) -> Tensor:
    return torch.tanh(scores / SOFT_CAP) * SOFT_CAP


def flex(q: Tensor, k: Tensor, v: Tensor, kind: str, window: int, data: Tensor | None, block_mask: object) -> Tensor:
    def score_mod(score: Tensor, b: Tensor, h: Tensor, m: Tensor, n: Tensor) -> Tensor:
        if kind == "alibi":
            return score + data[h] * (n - m)
        return score + data[h, m, n] if kind == "bias" else soft_capped(score)

    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    modifies = kind not in ("window", "documents")
    out = torch.nn.attention.flex_attention.flex_attention(
        q, k, v, score_mod if modifies else None, block_mask, enable_gqa=q.size(1) != k.size(1)
    )
    return out.transpose(1, 2).contiguous()


def written_out(q: Tensor, k: Tensor, v: Tensor, kind: str, window: int, data: Tensor | None, _: object) -> Tensor:
    q, k, v = (repeat_kv(x.transpose(1, 2), q.size(2)) for x in (q, k, v))
    n = torch.arange(k.size(2), device=q.device)
    m = n[:, None]
    scores = q @ k.mT * q.size(3) ** -0.5
    if "softcap" in kind:
        scores = soft_capped(scores)
    elif kind == "alibi":
        scores = scores + data[:, None, None] * (n - m)
    if kind == "bias":
        scores = scores + data
    else:
        visible = (m >= n) & (m - n < window) if "window" in kind else m >= n
        if kind == "documents":
            visible = visible & (data[:, None, :, None] == data[:, None, None, :])
        scores = scores.masked_fill(~visible, -math.inf)
    return (scores.softmax(-1, dtype=torch.float32).to(q.dtype) @ v).transpose(1, 2).contiguous()


@dataclass(frozen=True)
class Variant(Attention):
    """A mask or score function that SDPA lacks. All but `bias`, a constant [heads, length, length], are causal."""

    @property
    def causal(self) -> bool:
        return self.kind != "bias"

    @property
    def window(self) -> int:
        return self.length // 8

    @property
    def documents(self) -> list[list[int]]:
        """The sizes of the six documents in each row of the batch."""
        draw = random.Random(0)
        cuts = [[0, *sorted(draw.sample(range(1, self.length), 5)), self.length] for _ in range(self.batch)]
        return [[end - start for start, end in itertools.pairwise(row)] for row in cuts]

    @property
    def density(self) -> float:
        if self.kind == "documents":
            return sum(size**2 / 2 for row in self.documents for size in row) / self.batch / self.length**2
        share = self.window / self.length
        return share - share**2 / 2 if "window" in self.kind else super().density

    def steering(self, device: torch.device) -> tuple[object, ...]:
        data = None
        if self.kind == "documents":
            data = torch.stack([torch.repeat_interleave(torch.tensor(row)) for row in self.documents]).int().to(device)
        elif self.kind == "alibi":
            data = torch.exp2(-8 * torch.arange(1, self.heads + 1, device=device) / self.heads)
        elif self.kind == "bias":
            shape, generator = (self.heads, self.length, self.length), torch.Generator(device).manual_seed(0)
            data = torch.randn(shape, generator=generator, dtype=torch.bfloat16, device=device)
        create = importlib.import_module("torch.nn.attention.flex_attention").create_block_mask
        mask_mod, batch = variant_mask(self.kind, self.window, data), self.batch if self.kind == "documents" else None
        return (
            self.kind,
            self.window,
            data,
            mask_mod and create(mask_mod, batch, None, self.length, self.length, device),
        )

    def function(self, name: str, backend: str | None) -> Function | None:
        function = {"fusion": flex, "inductor": flex, "written": written_out}.get(name)
        return function and compiled(function, name, backend)

    def sampled_scores(self, scores: Tensor, m: Tensor, n: Tensor) -> Tensor:
        _, _, data, _ = steering_of(self, scores.device)
        if self.kind == "bias":
            return scores + data[-self.group :, m[:, 0]]
        if self.kind == "alibi":
            scores = scores + data[-self.group :, None, None].double() * (n - m)
        visible = variant_mask(self.kind, self.window, data)(-1, None, m, n)
        return (soft_capped(scores) if "softcap" in self.kind else scores).masked_fill(~visible, -math.inf)


@dataclass(frozen=True)
class Dropout(Attention):
    """Each contender draws its own mask, so the check is that its results scatter as far as FP64's with dropout do."""

    def steering(self, device: torch.device) -> tuple[object, ...]:
        return self.causal, True

    def function(self, name: str, backend: str | None) -> Function | None:
        return None if name == "fa4" else super().function(name, backend)

    def reference(self, arguments: list[Tensor]) -> list[Tensor]:
        sample = self.sample(arguments)
        return [*self.in_fp64(*sample), *self.in_fp64(*sample, dropout=DROPOUT)]

    def check(self, sample: Sequence[Tensor], reference: Sequence[Tensor]) -> Record:
        triples = zip(sample, reference, reference[len(sample) :])
        ratios = [
            (_rms(result - mean, 2).median() / _rms(dropped - mean, 2).median()).item()
            for result, mean, dropped in triples
        ]
        wrong = [ratio for ratio in ratios if not 0.8 < ratio < 1.25]
        return {"scatter": ratios} | ({"error": f"scatters {wrong[0]:.2g} times as far as it should"} if wrong else {})


@dataclass(frozen=True)
class Decoding(Attention):
    """One query for each row of the batch, against a cache of `length` keys that is full, or about half live.

    A static cache is [batch, heads, length, dim], with a mask as Hugging Face builds it. A paged one is gathered from
    shuffled pages of [page, heads, dim], and its rows differ in length.
    """

    page: int = 0

    @property
    def lengths(self) -> list[int]:
        if "half" not in self.kind:
            return [self.length] * self.batch
        spread = self.length // 4 if self.page else 0
        return _lengths(self.batch, self.length // 2 - spread, self.length // 2 + spread)

    @property
    def live_bytes(self) -> int:
        return 2 * sum(self.lengths) * self.heads // self.group * self.dim * torch.bfloat16.itemsize

    @property
    def flops(self) -> int:
        return 4 * sum(self.lengths) * self.heads * self.dim

    def shrunk(self) -> "Attention":
        return replace(super().shrunk(), length=256, page=min(self.page, 64))

    def arguments(self, device: str, filled: bool = True) -> list[Tensor]:
        key_heads = self.heads // self.group
        cache = (self.batch, key_heads, self.length)
        if self.page:
            cache = (self.batch * self.length // self.page, self.page, key_heads)
        shapes = (self.batch, 1, self.heads), cache, cache
        return [torch.randn(*shape, self.dim, dtype=torch.bfloat16, device=device) for shape in shapes]

    def rotated(self, arguments: list[Tensor]) -> list[list[Tensor]]:
        copies = timing.copy_count(self.live_bytes) if arguments[0].is_cuda else 0
        return [arguments, *([x.clone() for x in arguments] for _ in range(copies))]

    def steering(self, device: torch.device) -> tuple[object, ...]:
        lengths = torch.tensor(self.lengths, device=device)
        if not self.page:
            return (torch.arange(self.length, device=device) < lengths[:, None, None, None],)
        pages = torch.randperm(self.batch * self.length // self.page, generator=torch.Generator().manual_seed(0))
        return pages.view(self.batch, -1).to(device), lengths

    def function(self, name: str, backend: str | None) -> Function | None:
        function = paged_sdpa if self.page else cached_sdpa
        return compiled(function, name, backend) if name == "fusion" else function if name == "torch" else None

    def reference(self, arguments: list[Tensor]) -> list[Tensor]:
        q, *caches = arguments
        table, *_ = steering_of(self, q.device)
        k, v = (x[table[-1], :, -1].flatten(0, 1) if self.page else x[-1, -1] for x in caches)
        return self.in_fp64(*self.sample([q]), k[None, : self.lengths[-1]], v[None, : self.lengths[-1]])


def _sized(kind: type[Attention], suite: str, name: str, length: int, group: int, dim: int) -> Attention:
    """A case with about `TOKENS` tokens, and a hidden size near 2048."""
    return kind(suite, name, round(TOKENS / length), length, HEADS[dim], group, dim)


def _with_and_without_backward(seed: int, count: int) -> Iterator[Attention]:
    # Each head dim is plain and causal, at a short and a long length. Each pair shares FlashAttention-4's kernels.
    for name, lengths, group, dim in (
        ("plain", (512, 4099), 1, 64),
        ("causal", (2048, 16384), 4, 64),
        ("plain", (1024, 8192), 8, 96),
        ("causal", (777, 4096), 1, 96),
        ("plain", (2048, 16384), 4, 128),
        ("causal", (1531, 8192), 1, 128),
        ("plain", (1023, 4096), 4, 256),
        ("causal", (512, 8191), 8, 256),
    ):
        yield from (_sized(Attention, "plain", name, length, group, dim) for length in lengths)
    draw = random.Random(seed)
    for _ in range(count):
        name, length = draw.choice(("plain", "causal")), round(2 ** draw.uniform(9, 14))
        yield _sized(Attention, "random", f"random-{name}", length, draw.choice((1, 4, 8)), draw.choice(list(HEADS)))
    for sizes in (
        ("causal-mask", 2048, 4, 64),
        ("causal-mask", 8192, 1, 128),
        ("padding", 1024, 1, 64),
        ("causal-padding", 4096, 4, 128),
    ):
        yield _sized(Masked, "masks", *sizes)
    for sizes in (
        ("window", 8192, 4, 64),
        ("window-softcap", 8192, 4, 128),
        ("documents", 8192, 1, 128),
        ("softcap", 4096, 1, 128),
        ("alibi", 2048, 1, 128),
        ("bias", 1024, 1, 64),
    ):
        yield _sized(Variant, "variants", *sizes)
    yield _sized(Dropout, "dropout", "dropout", 512, 1, 64)
    yield _sized(Dropout, "dropout", "causal-dropout", 4096, 1, 128)


def _decoding() -> Iterator[Attention]:
    for kind, batch, length, heads, group, dim, page in (
        ("static", 1, 2048, 32, 4, 64, 0),
        ("static", 1, 32768, 32, 4, 128, 0),
        ("static", 16, 4096, 32, 4, 128, 0),
        ("static", 128, 1024, 32, 4, 64, 0),
        ("static-half", 4, 16384, 64, 8, 128, 0),
        ("static-half", 24, 2048, 32, 4, 128, 0),
        ("static-half", 32, 2048, 16, 1, 128, 0),
        ("paged", 4, 8192, 32, 4, 128, 256),
        ("paged-half", 16, 8192, 64, 8, 64, 16),
        ("paged-half", 64, 2048, 32, 4, 128, 64),
    ):
        yield Decoding("decoding", kind, batch, length, heads, group, dim, page=page)


def all_cases(seed: int, count: int) -> list[Attention]:
    both = [replace(case, backward=each) for case in _with_and_without_backward(seed, count) for each in (False, True)]
    long = [Attention("long", "long-causal", 1, length, 2, 1, 128, backward=True) for length in (32768, 131072)]
    cold = [Variant("cold", kind, 2, 2048, 8, 1, 128, backward=True) for kind in ("window-softcap", "documents")]
    return [*both, *_decoding(), *long, *cold]
