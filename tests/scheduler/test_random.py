"""A random element depends on a seed, an offset and its position, and on nothing else."""

import math

import pytest
import torch
from support import close

from fusion import DataType, FusionDefinition, ParallelType
from fusion.backends.aten.random import philox
from fusion.backends.cuda import nvrtc

SEED, OFFSET = -0x1234_5678_9ABC_DEF0, 2**40 + 7


def on(*names):
    return pytest.mark.parametrize("backend", names, indirect=True)


on_our_generator = on("aten", "emulator", "replay", "cuda")
on_kernel_backends = on("emulator", "cuda")


def define_draw(fd, op="uniform", shape=(37, 53), parameters=(0.0, 1.0), dtype=DataType.Float, *, seeded=False):
    with fd:
        state = {name: fd.define_scalar(dtype=DataType.Int) for name in ("rng_seed", "rng_offset") if seeded}
        fd.add_output(getattr(fd.ops, op)(*parameters, shape, dtype=dtype, **state))
    return fd


def reference(*args, **kwargs):
    fd = define_draw(FusionDefinition(backend="aten"), *args, **kwargs, seeded=True)
    return fd.execute([SEED, OFFSET], device="cpu")[0]


def fixed_state(fd):
    return {"rng_seed": fd.define_scalar(SEED), "rng_offset": fd.define_scalar(OFFSET)}


def define_dropout(fd):
    with fd:
        x = fd.define_tensor([-1, -1], contiguity=True)
        mask = fd.ops.cast(fd.ops.lt(fd.ops.rand_like(x), 0.75), DataType.Float)
        fd.add_output(fd.ops.mul(fd.ops.mul(x, mask), 1 / 0.75))
    return fd


def generator_state(backend):
    return torch.cuda.get_rng_state() if backend.device.type == "cuda" else torch.get_rng_state()


@pytest.mark.parametrize(
    ("key", "offset", "counter", "words"),
    [
        (0, 0, 0, [0x5F6FB709, 0x0D893F64, 0x4F121F81, 0x4F730A48]),
        (-1, -1, -1, [0x5207DDC2, 0x45165E59, 0x4D8EE751, 0x8C52F662]),
        (
            0x299F31D0_A4093822,
            0x85A308D3_243F6A88 - 2**64,
            0x03707344_13198A2E,
            [0x4DFCCABA, 0x190A87F0, 0xC47362BA, 0xB6B5242A],
        ),
    ],
)
def test_philox_gives_the_known_answers_of_random123(key, offset, counter, words):
    assert philox(torch.tensor(key), torch.tensor(offset), torch.tensor([counter])).tolist() == [words]


@on_our_generator
def test_the_first_elements_are_the_top_bits_of_the_first_counter(backend):
    (floats,) = backend.run(define_draw(backend.define(), shape=[4], seeded=True), [0, 0])
    (doubles,) = backend.run(define_draw(backend.define(), shape=[2], dtype=DataType.Double, seeded=True), [0, 0])
    assert (floats * 2**24).tolist() == [0x5F6FB7, 0x0D893F, 0x4F121F, 0x4F730A]
    assert (doubles * 2**53).tolist() == [0x0D893F64_5F6FB709 >> 11, 0x4F730A48_4F121F81 >> 11]


@on_kernel_backends
@pytest.mark.parametrize("dtype", [DataType.Float, DataType.Double, DataType.BFloat16])
@pytest.mark.parametrize("op", ["uniform", "normal"])
def test_kernels_equal_aten(backend, op, dtype):
    options = {"op": op, "parameters": (-0.3, 1.7), "dtype": dtype}
    (result,) = backend.run(define_draw(backend.define(), **options, seeded=True), [SEED, OFFSET])
    if op == "uniform":
        assert result.equal(reference(**options))
    else:
        close(result, reference(**options))


@on_kernel_backends
def test_a_counter_beyond_32_bits(backend):
    start = 2**35 + 4
    with backend.define() as fd:
        fd.add_output(fd.ops.slice(fd.ops.uniform(0.0, 1.0, [2**36], **fixed_state(fd)), [start], [start + 8]))
    words = philox(torch.tensor(SEED), torch.tensor(OFFSET), start // 4 + torch.arange(2))
    assert backend.run(fd, [])[0].equal((words.flatten() >> 8) / 2**24)


@pytest.mark.parametrize("dtype", [DataType.Float, DataType.Double])
@pytest.mark.parametrize("op", ["uniform", "normal"])
def test_distributions(backend, op, dtype):
    count = 1 << 16
    (x,) = backend.run(define_draw(backend.define(), op, [count], (2.0, 5.0), dtype), [])
    assert x.dtype == dtype.torch_dtype
    quantiles = (x.double() - 2) / 3 if op == "uniform" else torch.special.ndtr((x.double() - 2) / 5)
    # The Kolmogorov-Smirnov distance, and the correlation of neighbours within and across counters.
    assert (quantiles.sort().values - torch.arange(count) / count).abs().max() < 2.5 / math.sqrt(count)
    for lag in (1, 2, 4):
        assert torch.corrcoef(torch.stack([quantiles, quantiles.roll(lag)]))[0, 1].abs() < 5 / math.sqrt(count)


@pytest.mark.parametrize(
    ("dtype", "low", "high"),
    [
        (DataType.BFloat16, 0.0, 1.0),
        (DataType.Half, -2.0, -1.0),
        (DataType.Float8_e4m3fn, -0.7, 0.0),
        (DataType.BFloat16, 0.7, 0.8),
        (DataType.Float, 0.7, 0.700001),
        (DataType.Double, 1.0, 1.0 + 2**-46),
    ],
)
def test_uniform_stays_in_its_range_once_rounded(backend, dtype, low, high):
    with backend.define() as fd:
        fd.add_output(fd.ops.uniform(fd.define_scalar(), fd.define_scalar(), [1 << 14], dtype=dtype))
    x = backend.run(fd, [low, high])[0].double()
    assert low <= x.min() < low + (high - low) / 8 and high - (high - low) / 3 < x.max() < high


@on_our_generator
def test_a_mask_is_the_comparison_of_the_numbers(backend):
    with backend.define() as fd:
        x, bound = fd.ops.uniform(0.0, 1.0, (37, 53), **fixed_state(fd)), fd.define_scalar(dtype=DataType.Float)
        fd.add_output(fd.ops.lt(x, bound))
        fd.add_output(fd.ops.gt(x, bound))
    numbers = reference()
    drawn = numbers.min().item()
    for bound in (drawn, drawn + 2**-26, drawn - 2**-26, 0.9, 0.0, -1.0, 1.0, 1 - 2**-24, math.inf, math.nan):
        below, above = backend.run(fd, [bound])
        assert below.equal(numbers < bound) and above.equal(numbers > bound)


@on_our_generator
def test_values_follow_their_positions_through_movement_and_layout(backend):
    x, numbers = torch.randn(53, 37).t(), reference()
    with backend.define() as fd:
        given, drawn = fd.from_pytorch(x), fd.ops.uniform(0.0, 1.0, (37, 53), **fixed_state(fd))
        fd.add_output(fd.ops.add(given, drawn))
        fd.add_output(fd.ops.pad(fd.ops.permute(drawn, [1, 0]), [3, 1]))
        fd.add_output(fd.ops.max(drawn, [0]))
    added, padded, largest = backend.run(fd, [x])
    close(added, x.double() + numbers)
    assert padded.equal(torch.nn.functional.pad(numbers.t(), [3, 1])) and largest.equal(numbers.amax(0))


@on_kernel_backends
def test_a_manual_schedule_draws_the_same_numbers(backend):
    x = torch.zeros(5, 203, device=backend.device)

    def define(*, manual):
        with backend.define() as fd:
            given = fd.from_pytorch(x)
            fd.add_output(y := fd.ops.add(given, fd.ops.rand_like(given)))
            if manual:
                y.merge(0, 1).split(0, 32)
                y.axis(0).parallelize(ParallelType.grid_x)
                y.axis(1).parallelize(ParallelType.block_x)
        return fd

    (by_hand,) = define(manual=True).manual_execute([x])
    torch.manual_seed(0)
    assert by_hand.equal(define(manual=False).execute([x])[0]) and by_hand.std() > 0.2


def test_runs_differ_and_repeat_under_manual_seed(backend):
    fd, x = define_dropout(backend.define()), torch.ones(64, 64)

    def two_runs(seed):
        torch.manual_seed(seed)
        return torch.stack([backend.run(fd, [x])[0] for _ in range(2)])

    first = two_runs(2**64 - 1)
    assert first.equal(two_runs(2**64 - 1)) and not first.equal(two_runs(1)) and not first[0].equal(first[1])
    close(first.unique(), torch.tensor([0, 1 / 0.75]))
    assert abs(first.mean() - 1) < 0.04


def test_two_ops_never_share_numbers(backend):
    with backend.define() as fd:
        for _ in range(2):
            fd.add_output(fd.ops.uniform(0.0, 1.0, [100], dtype=DataType.Double))
    assert len(torch.cat(backend.run(fd, []) + backend.run(fd, [])).unique()) == 400


@pytest.mark.parametrize("shape", [(), (1,), (0, 3), (3, 1, 5)])
def test_like_keeps_shape_and_dtype(backend, shape):
    x = torch.zeros(shape, dtype=torch.float16)
    with backend.define() as fd:
        given = fd.define_tensor([-1] * len(shape), dtype=DataType.Half)
        fd.add_output(fd.ops.rand_like(given))
        fd.add_output(fd.ops.randn_like(given))
    for result in backend.run(fd, [x]):
        assert (result.shape, result.dtype) == (x.shape, x.dtype) and result.isfinite().all()


def test_a_broadcast_dropout_has_one_value_a_row(backend):
    with backend.define() as fd:
        x, gradient = fd.define_tensor([-1, 1]), fd.define_tensor([-1, 4096])
        mask = fd.ops.lt(fd.ops.rand_like(x), 0.5)
        fd.add_output(fd.ops.expand(fd.ops.mul(x, mask), [x.size(0), 4096]))
        fd.add_output(fd.ops.mul(gradient, mask))
    runs = [backend.run(fd, [torch.ones(4, 1), torch.ones(4, 4096)]) for _ in range(4)]
    forward, backward = map(torch.cat, zip(*runs, strict=True))
    assert forward.equal(backward) and backward.equal(backward[:, :1].expand(-1, 4096)) and 0 < backward.mean() < 1


def test_two_kernels_see_one_mask(backend):
    x = torch.ones(24, 24)
    with backend.define() as fd:
        given = fd.from_pytorch(x)
        mask = fd.ops.lt(fd.ops.rand_like(given), 0.5)
        first = fd.ops.mul(given, mask)
        fd.add_output(first)
        fd.add_output(fd.ops.mul(fd.ops.add(fd.ops.matmul(first, given), 1.0), mask))
    if backend.generates_kernels:
        assert ["uniform" in kernel.source for kernel in fd.explain([backend.move(x)]).kernels] == [True, True]
    first, second = backend.run(fd, [x])
    assert (first != 0).equal(second != 0) and 0.3 < first.mean() < 0.7


def test_an_in_place_output_that_overlaps_an_input_draws_once(backend):
    with backend.define() as fd:
        x, y = fd.define_tensor([-1]), fd.define_tensor([-1])
        fd.add_output(fd.ops.add(y, fd.ops.rand_like(x)), x)
    shared, apart, zeros = (torch.zeros(40, device=backend.device) for _ in range(3))
    fd.execute([shared, shared])
    torch.manual_seed(0)
    fd.execute([apart, zeros])
    assert shared.equal(apart) and shared.std() > 0.1


def test_the_generator_is_hidden_and_only_a_run_advances_it(backend):
    fd, x = define_dropout(backend.define()), torch.ones(4, 8, device=backend.device)
    before = generator_state(backend)
    fd.explain([x])
    with pytest.raises(RuntimeError, match="has 1 inputs, but 2 were given"):
        fd.execute([x, x])
    assert generator_state(backend).equal(before)
    assert len(fd.fusion.inputs()) == 1 and "generator" not in fd.fusion.print_math()
    fd.execute([x])
    assert not generator_state(backend).equal(before)


@on("aten", "replay", "nvfuser")
def test_a_run_that_fails_halfway_gives_its_numbers_back(backend):
    with backend.define() as fd:
        x, index = fd.define_tensor([-1]), fd.define_tensor([-1], dtype=DataType.Int)
        fd.add_output(fd.ops.gather(fd.ops.add(x, fd.ops.rand_like(x)), index, 0))
    before = generator_state(backend)
    with pytest.raises(RuntimeError, match="out of range"):
        backend.run(fd, [torch.ones(4), torch.tensor([1, 9])])
    assert generator_state(backend).equal(before)


@on("cuda", "nvfuser")
def test_run_n_equals_the_seeded_graph_at_offset_n(backend):
    drawing, seeded = define_draw(backend.define()), define_draw(backend.define(), seeded=True)
    torch.manual_seed(1234)
    for run in range(3):
        assert backend.run(drawing, [])[0].equal(backend.run(seeded, [1234, run])[0])
        assert torch.cuda.default_generators[0].get_offset() == 4 * (run + 1)


@on("cuda")
@pytest.mark.parametrize("name", ["cuda", "aten"])
def test_each_replay_draws_what_a_plain_run_would(backend, name):
    fd, x = define_dropout(FusionDefinition(backend=name)), torch.ones(64, 64, device=backend.device)
    fd.execute([x])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        (y,) = fd.execute([x])

    def two_replays(seed):
        torch.manual_seed(seed)
        return torch.stack([graph.replay() or y.clone() for _ in range(2)])

    first = two_replays(1)
    assert first.equal(two_replays(1)) and not first.equal(two_replays(2)) and not first[0].equal(first[1])
    assert abs(first.mean() - 1) < 0.04
    for seed in (1, 2**63 + 5):
        replayed = two_replays(seed)
        torch.manual_seed(seed)
        assert replayed.equal(torch.stack([fd.execute([x])[0] for _ in range(2)]))


@on("nvfuser")
def test_nvfuser_refuses_to_draw_under_capture(backend):
    fd, x = define_dropout(backend.define()), torch.ones(64, 64, device=backend.device)
    fd.execute([x])
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match="graph capture"):
        fd.execute([x])


@on_kernel_backends
@pytest.mark.parametrize("width", [53, 1031])
@pytest.mark.parametrize("centred", [False, True])
def test_dropout_at_an_odd_width_drops_what_aten_drops(backend, width, centred):
    def define(fd):
        with fd:
            x, bias = fd.define_tensor([-1, -1]), fd.define_tensor([-1])
            state = {name: fd.define_scalar(dtype=DataType.Int) for name in ("rng_seed", "rng_offset")}
            y = fd.ops.sub(x, fd.ops.max(x, [1], True)) if centred else x
            keep = fd.ops.lt(fd.ops.uniform(0.0, 1.0, x.shape(), **state), 0.75)
            fd.add_output(fd.ops.where(keep, fd.ops.add(y, bias), 0.0))
        return fd

    inputs = [torch.randn(11, width), torch.randn(width), SEED, OFFSET]
    (expected,) = define(FusionDefinition(backend="aten")).execute(inputs)
    assert backend.run(define(backend.define()), inputs)[0].equal(expected)


def test_the_elements_of_a_counter_share_one_philox():
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.uniform(0.0, 1.0, [1024], dtype=DataType.BFloat16))
    (kernel,) = fd.explain([], backend="cuda", device="cpu").kernels
    # A thread has 8 elements, and a Philox at most 20 `mul.hi`s.
    assert 20 < nvrtc.compile_ptx(kernel.source, "sm_90").count("mul.hi.u32") <= 40


@on_kernel_backends
def test_the_short_form_of_gelu_is_right_in_both_tails(backend):
    x = torch.cat([torch.linspace(-12, 12, 2001), torch.tensor([-math.inf, math.inf, math.nan])])
    with backend.define() as fd:
        y = fd.ops.add(fd.ops.tanh(fd.ops.mul(fd.from_pytorch(x), 0.8)), 1.0)
        fd.add_output(fd.ops.cast(y, DataType.BFloat16))
    close(*backend.run(fd, [x]), 2 * torch.sigmoid(1.6 * x.double()), scale=0)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda fd, x, n: fd.ops.uniform(0, 1, [2], dtype=DataType.Int), RuntimeError, "uniform: .*floating.*Int"),
        (lambda fd, x, n: fd.ops.randn_like(x), RuntimeError, "randn_like: .*floating.*Int32"),
        (lambda fd, x, n: fd.ops.rand_like(n), TypeError, "tensor handle"),
        (lambda fd, x, n: fd.ops.normal(0, 1, [2], rng_seed=n), RuntimeError, "rng_offset is missing"),
        (lambda fd, x, n: fd.ops.normal(0, 1, [2], rng_offset=n), RuntimeError, "rng_seed is missing"),
        (lambda fd, x, n: fd.ops.uniform(0, 1, [2], rng_seed=1, rng_offset=n), TypeError, "rng_seed must be a handle"),
        (lambda fd, x, n: fd.ops.uniform(x, 1, [2]), RuntimeError, "minval must be a scalar"),
        (lambda fd, x, n: fd.ops.uniform(0, 1, [2, -3]), RuntimeError, "dim 1"),
        (lambda fd, x, n: fd.ops.uniform(2, 1, [2]), RuntimeError, "minval cannot exceed maxval"),
        (lambda fd, x, n: fd.ops.uniform(-3e38, 3e38, [2]), RuntimeError, "not finite in Float"),
    ],
)
def test_bad_arguments(call, error, message):
    with FusionDefinition() as fd, pytest.raises(error, match=message):
        call(fd, fd.define_tensor([-1], dtype=DataType.Int32), fd.define_scalar(dtype=DataType.Int))
