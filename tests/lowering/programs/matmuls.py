"""Programs with matmuls, each written once for the builder and once in torch."""

import contextlib
import dataclasses
import functools
from unittest import mock

import torch
import torch.nn.functional as F

import fusion
from fusion import DataType, ops
from fusion.scheduler import gemm
from fusion.scheduler.gemm.analysis import analyze
from fusion.scheduler.gemm.candidates import fit
from fusion.scheduler.gemm.multistage import candidates as multistage

BF16 = torch.bfloat16


def aligned(x):
    """A copy whose rows start at multiples of 8 elements, with NaN between them."""
    memory = x.new_full((*x.shape[:-1], -(-x.size(-1) // 8) * 8), torch.nan)
    return memory[..., : x.size(-1)].copy_(x)


def matrix(rows, columns, *, batch=(), transposed=False, dtype=BF16):
    """A random matrix whose rows, or columns if transposed, start at multiples of 16 bytes, with NaN in between."""
    outer, inner = (columns, rows) if transposed else (rows, columns)
    view = aligned((torch.randint(-4, 5, (*batch, outer, inner)) / 8).to(dtype))
    return view.mT if transposed else view


def define(program, inputs, backend="cuda", matmul="fusion", **options):
    with fusion.FusionDefinition(backend=backend, matmul=matmul, **options) as fd:
        for output in program(*map(fd.from_pytorch, inputs)):
            fd.add_output(output)
    return fd


def working_kernels(report):
    """A report's kernels, without those that only zero the counters of a split-K that has no clusters."""
    following = [*(each.source for each in report.kernels[1:]), ""]
    return [each for each, later in zip(report.kernels, following) if "count_arrival" not in later]


def force(monkeypatch, config, **changes):
    """Makes the scheduler take these tiles, on so few CTAs that each computes several.

    A generation without TMA takes the nearest tiles that it has, unless `config` is one of its own.
    """

    def distance(other):
        return abs(other.tile_m - config.tile_m) + abs(other.tile_n - config.tile_n), other.warpgroups_n

    def choose(formulas, sizes, target):
        problem, device, atoms = analyze(formulas, config.swap_ab), target.device, target.atoms
        if atoms.has_tma:
            fitted = fit(problem, config, device)
        elif config.atoms.has_tma:
            fitted = min(multistage.candidates(problem, config.swap_ab, config.split_k, device, atoms), key=distance)
        else:
            fitted = multistage.fit(problem, dataclasses.replace(config, atoms=atoms), device)
        assert fitted is not None, f"{config} does not fit"
        few = {
            "persistent_clusters": fitted.persistent_clusters and 2,
            "raster_swizzle": 2,
            "stages": min(fitted.stages, 3 + 9 * (config.split_k > 1 or not atoms.has_tma)),
        }
        return dataclasses.replace(fitted, **few | changes)

    monkeypatch.setattr(gemm, "choose", choose)


@contextlib.contextmanager
def any_config(rank, clusters):
    """Makes the scheduler take the config of this rank among all that fit, and gives a list of those it has taken.

    With few `clusters`, each CTA computes several tiles.
    """
    taken = []

    def choose(formulas, sizes, target):
        configs = gemm.alternatives(formulas, sizes, target)
        config = configs[rank % len(configs)]
        few = config.persistent_clusters and clusters * config.partitions
        taken.append(dataclasses.replace(config, persistent_clusters=few or config.persistent_clusters))
        return taken[-1]

    with mock.patch.object(gemm, "choose", choose):
        yield taken


narrow = functools.partial(ops.cast, dtype=DataType.BFloat16)


def _rounded(x):
    """Entries are small multiples of 1/8, so FP32 sums them exactly, and rounding gives the kernel's very bits."""
    return x.to(BF16).double()


def _columns(x, start, end):
    return ops.slice(x, [0, start], [x.size(0), end])


def _gelu(x):
    return ops.mul(ops.mul(x, 0.5), ops.add(ops.erf(ops.mul(x, 0.5**0.5)), 1.0))


def _swiglu(gate, up):
    return narrow(ops.mul(ops.silu(gate), up))


@dataclasses.dataclass(frozen=True)
class Case:
    inputs: object
    program: object
    reference: object


def _linear(m, n, k):
    return [matrix(m, k), matrix(n, k)]


def halves(half):
    def program(x, w):
        both = ops.linear(x, w)
        return [_swiglu(_columns(both, 0, half), _columns(both, half, 2 * half)), both]

    def reference(x, w):
        gate, up = _rounded(x @ w.T).chunk(2, -1)
        return [F.silu(gate) * up, x @ w.T]

    return Case(lambda m, n, k: _linear(m, 2 * half, k), program, reference)


def interleaved(half, run):
    def program(x, w):
        pairs = ops.reshape(ops.linear(x, w), [x.size(0), half // run, 2, run])
        gate, up = (ops.slice(pairs, [0, 0, at, 0], [x.size(0), half // run, at + 1, run]) for at in (0, 1))
        return [ops.reshape(_swiglu(gate, up), [x.size(0), half])]

    def reference(x, w):
        gate, up = _rounded(x @ w.T).unflatten(1, (-1, 2, run)).unbind(2)
        return [(F.silu(gate) * up).flatten(1)]

    return Case(lambda m, n, k: _linear(m, 2 * half, k), program, reference)


def _gate_gradients(dy, w, gate, up):
    d, s = ops.matmul(dy, w), ops.sigmoid(gate)
    d_gate = ops.mul(ops.mul(d, up), ops.mul(s, ops.add(ops.mul(gate, ops.sub(1.0, s)), 1.0)))
    return [ops.cat([narrow(d_gate), narrow(ops.mul(d, ops.mul(gate, s)))], 1)]


def _gate_gradients_reference(dy, w, gate, up):
    both = torch.cat([gate, up], 1).requires_grad_()
    gate, up = both.chunk(2, 1)
    return torch.autograd.grad(F.silu(gate) * up, both, _rounded(dy @ w))


def _bias_gelu(x, w, bias):
    before = ops.linear(x, w, bias)
    return [narrow(_gelu(before)), before]


def _many_types(x, w, row_scale, mask):
    scaled = ops.mul(ops.linear(x, w), ops.broadcast(row_scale, [False, True]))
    kept = ops.where(mask, scaled, 0.0)
    return [kept, ops.gt(scaled, 0.25), ops.cast(kept, DataType.Float8_e4m3fn)]


def _many_types_reference(x, w, row_scale, mask):
    scaled = _rounded(x @ w.T) * row_scale[:, None]
    return [scaled * mask, scaled > 0.25, scaled * mask]


def _bias_gradient(x, w, gate):
    gradient = ops.mul(ops.add(ops.cast(ops.linear(x, w), DataType.Float), 1.0), gate)
    return [narrow(gradient), narrow(ops.sum(gradient, [0]))]


def _bias_gradient_reference(x, w, gate):
    gradient = (_rounded(x @ w.T) + 1) * gate
    return [gradient, gradient.sum(0)]


def _only_column_sums(x, w):
    shifted = ops.add(ops.cast(ops.linear(x, w), DataType.Float), 1.0)
    return [ops.sum(shifted, [0]), ops.sum(ops.abs(shifted), [0])]


PLAIN = Case(_linear, lambda x, w: [ops.linear(x, w)], lambda x, w: [x @ w.T])
RESIDUAL = Case(
    lambda m, n, k: [*_linear(m, n, k), matrix(m, n)],
    lambda x, w, r: [narrow(ops.add(ops.linear(x, w), r))],
    lambda x, w, r: [_rounded(x @ w.T) + r],
)
BIAS_GELU = Case(
    lambda m, n, k: [*_linear(m, n, k), matrix(1, n)[0]],
    _bias_gelu,
    lambda x, w, b: [F.gelu(_rounded(x @ w.T + b)), x @ w.T + b],
)
TWO_WEIGHTS = Case(
    lambda m, n, k: [*_linear(m, n, k), matrix(n, k)],
    lambda x, w, v: [_swiglu(ops.linear(x, w), ops.linear(x, v))],
    lambda x, w, v: [F.silu(_rounded(x @ w.T)) * _rounded(x @ v.T)],
)
GATE_GRADIENTS = Case(
    lambda m, n, k: [matrix(m, k), matrix(k, n), matrix(m, n), matrix(m, n)], _gate_gradients, _gate_gradients_reference
)
BIAS_GRADIENT = Case(lambda m, n, k: [*_linear(m, n, k), matrix(m, n)], _bias_gradient, _bias_gradient_reference)
ONLY_COLUMN_SUMS = Case(_linear, _only_column_sums, lambda x, w: [(y := _rounded(x @ w.T) + 1).sum(0), y.abs().sum(0)])
MANY_TYPES = Case(
    lambda m, n, k: [*_linear(m, n, k), torch.randint(1, 4, (m,)) / 2, torch.rand(m, n) < 0.5],
    _many_types,
    _many_types_reference,
)
TRANSPOSED = Case(
    _linear,
    lambda x, w: [ops.stride_order(narrow(ops.relu(ops.linear(x, w))), [0, 1])],
    lambda x, w: [(x @ w.T).relu()],
)
LOOKUP = Case(
    lambda m, n, k: [*_linear(m, n, k), matrix(5, n), torch.randint(5, (m,))],
    lambda x, w, table, at: [narrow(ops.add(ops.linear(x, w), ops.index_select(table, at, 0)))],
    lambda x, w, table, at: [_rounded(x @ w.T) + table[at]],
)
