"""What ends up in one kernel, why the rest does not, and how the work of deciding grows."""

import cProfile
import pstats
import random

import pytest
import torch
from random_programs import RandomProgram

import fusion
from fusion import DataType
from fusion.backends.cuda.target import gpu_target
from fusion.ir.binding import bind
from fusion.ir.passes import specialize
from fusion.ir.passes.specialize import Specialization, Specializer
from fusion.ir.tensor import ExternMatmul, Input
from fusion.runtime import program as programs
from fusion.runtime.plan_builder import make_plan
from fusion.scheduler.device import H100
from fusion.scheduler.partition.segmenter import MAX_TENSORS, segment_graph


def record(function, inputs, backend="emulator"):
    with fusion.FusionDefinition(backend=backend) as fd:
        for output in function(fd.ops, *map(fd.from_pytorch, inputs)):
            fd.add_output(output)
    return fd


def build(fd, inputs):
    graph = fd._recorded().graph()
    sizes = bind(graph, inputs)
    specialized = Specialization(Specializer(graph), inputs, sizes, on_host=True).graph()
    return programs.build_program(specialized, sizes, gpu_target(H100)), sizes


def segmented(function, *shapes):
    """The program and its launches. Nothing is compiled."""
    inputs = [torch.empty(shape) for shape in shapes]
    program, sizes = build(record(function, inputs), inputs)
    return program, make_plan(program, sizes).launches


def rms_norm(ops, x):
    return ops.mul(x, ops.rsqrt(ops.add(ops.sum(ops.mul(x, x), [-1], True), 1e-5)))


def standardize(ops, x, dims):
    variance, mean = ops.var_mean(x, dims, 0, True)
    return ops.mul(ops.sub(x, mean), ops.rsqrt(ops.add(variance, 1e-5)))


def softmax(ops, x):
    weights = ops.exp(ops.sub(x, ops.max(x, [-1], True)))
    return ops.div(weights, ops.sum(weights, [-1], True))


def quantize(ops, x, blocks, dims):
    tiled = ops.reshape(x, blocks)
    scale = ops.div(ops.max(ops.abs(tiled), dims, True), 448.0)
    return [ops.reshape(ops.cast(ops.div(tiled, scale), DataType.Float8_e4m3fn), x.shape()), scale]


def rotate_halves(ops, x):
    first, second = ops.slice(x, [0, 0], [64, 128]), ops.slice(x, [0, 128], [64, 256])
    return ops.cat([ops.neg(second), first], 1)


ONE_KERNEL = {
    "rms norm": lambda ops, x, y: [ops.mul(rms_norm(ops, x), y)],
    "layer norm": lambda ops, x, y: [ops.add(standardize(ops, x, [1]), y)],
    "residual and norm": lambda ops, x, y: [total := ops.add(x, y), rms_norm(ops, total)],
    "masked softmax": lambda ops, x, y: [softmax(ops, ops.add(x, y))],
    "softmax of a norm": lambda ops, x, _: [softmax(ops, rms_norm(ops, x))],
    "elementwise siblings": lambda ops, x, y: [ops.sin(x), ops.cos(x), ops.mul(x, y)],
    "reducing siblings": lambda ops, x, y: [ops.sum(x, [1]), ops.max(x, [1]), ops.sum(ops.mul(x, y), [1])],
    "sums both ways": lambda ops, x, _: [ops.sum(x, [1]), ops.sum(x, [0])],
    "group norm": lambda ops, x, y: [
        ops.mul(ops.reshape(standardize(ops, ops.reshape(x, [64, 8, 4, 8]), [2, 3]), x.shape()), y)
    ],
    "quantised activation": lambda ops, x, y: quantize(ops, ops.mul(ops.silu(x), y), [64, 2, 128], [2]),
    "quantised tiles": lambda ops, x, _: quantize(ops, x, [2, 32, 8, 32], [1, 3]),
    "quantised norm": lambda ops, x, _: quantize(ops, rms_norm(ops, x), [64, 256], [1]),
    "rotary embedding": lambda ops, x, y: [ops.add(ops.mul(x, y), rotate_halves(ops, x))],
}


@pytest.mark.parametrize("name", ONE_KERNEL)
def test_one_segment(name):
    program, _ = segmented(ONE_KERNEL[name], (64, 256), (64, 256))
    assert len(program.steps) == 1, [cut.reason for cut in program.cuts]


BLOCKS = {
    "constant": lambda ops, x, _: [x.size(0), 4, 32],
    "inferred count": lambda ops, x, _: [x.size(0), -1, 32],
    "inferred rows": lambda ops, x, _: [-1, 32],
    "count of another tensor": lambda ops, x, scales: [x.size(0), scales.size(1), 32],
}


@pytest.mark.parametrize("blocks", BLOCKS)
def test_blocks_of_a_run_time_length_are_one_kernel(backend, monkeypatch, blocks):
    monkeypatch.setattr(specialize, "CONSTANT_LENGTHS", 0)
    with backend.define() as fd:
        x, scales = fd.define_tensor([-1, -1]), fd.define_tensor([-1, -1])
        tiled = fd.ops.reshape(x, BLOCKS[blocks](fd.ops, x, scales))
        fd.add_output(fd.ops.add(fd.ops.reshape(fd.ops.sub(tiled, fd.ops.sum(tiled, [-1], True)), x.shape()), x))
    for rows, count in ((6, 4), (9, 4 if blocks == "constant" else 6)):
        inputs = [torch.randint(-3, 4, (rows, count, 32)).float().flatten(1), torch.empty(rows, count)]
        expected = 2 * inputs[0] - inputs[0].view(rows, count, 32).sum(-1).repeat_interleave(32, 1)
        assert backend.run(fd, inputs)[0].equal(expected)
        assert len(build(fd, inputs)[0].steps) == 1


def around_a_matmul(ops, x):
    total = ops.sum(x, [1], True)
    return [ops.add(ops.matmul(ops.mul(x, total), x), total)]


CUTS = {
    "runs by itself": lambda ops, x: [ops.sin(ops.matmul(ops.cos(x), x))],
    "must be stored": lambda ops, x: [ops.sin(ops.segment_set(ops.cos(x)))],
    "another kernel must run between": around_a_matmul,
    "of one row is needed in another": lambda ops, x: [ops.pad(ops.sum(x, [1]), [1, -1])],
    "needs loops of its own": lambda ops, x: [ops.max(ops.sum(x, [1]), [0])],
    "not computed once|needed in another|needs loops": lambda ops, x: [ops.sub(rms_norm(ops, x), ops.sum(x, [0]))],
}


@pytest.mark.parametrize("reason", CUTS)
def test_a_cut_has_its_reason(reason):
    program, _ = segmented(CUTS[reason], (48, 48))
    reasons = [cut.reason for cut in program.cuts]
    assert len(program.steps) > 1
    assert any(part in each for part in reason.split("|") for each in reasons), reasons


@pytest.mark.parametrize("seed", range(1000, 1040))
def test_each_segment_reads_only_what_is_there(seed, monkeypatch):
    def checked(graph, *arguments):
        segments, cuts = segment_graph(graph, *arguments)
        there = {x for x in graph.nodes if isinstance(x, Input)}
        for segment in segments:
            assert there.issuperset(segment.reads) and there.isdisjoint(segment.writes)
            there.update(segment.writes)
        missing.append({output.value for output in graph.outputs} - there)
        return segments, cuts

    missing = []
    monkeypatch.setattr(programs, "segment_graph", checked)
    drawn = RandomProgram(seed, fusion.FusionDefinition())
    build(drawn.fd, drawn.draw_inputs(random.Random(seed), {"a": 5, "b": 6, "c": 7}, dense=False))
    assert missing == [set()]


def transformer(layers):
    """Each layer also reads a mask and a scale that the first kernel computes, as all others do."""

    def function(ops, x, mask, weight):
        scale = ops.sum(mask, [1], True)
        for _ in range(layers):
            hidden = ops.matmul(rms_norm(ops, x), weight)
            weights = softmax(ops, ops.add(ops.mul(ops.matmul(hidden, ops.permute(hidden, [1, 0])), scale), mask))
            x = ops.add(x, ops.matmul(weights, hidden))
            x = ops.add(x, ops.matmul(ops.silu(ops.matmul(rms_norm(ops, x), weight)), weight))
        return [x]

    return function


def chain(length):
    def function(ops, x, y, _):
        for _ in range(length // 2):
            x = ops.sin(ops.add(x, y))
        return [x]

    return function


def siblings(count):
    return lambda ops, x, *_: [ops.add(x, number + 1.0) for number in range(count)]


def shuffles(count):
    def function(ops, x, *_):
        for _ in range(count):
            x = ops.reshape(ops.permute(ops.reshape(ops.sin(x), [9, 5, 20]), [2, 0, 1]), [30, 30])
        return [x]

    return function


SQUARES = [(30, 30)] * 3


def test_equal_segments_share_their_code():
    few, many = (segmented(transformer(layers), *SQUARES) for layers in (3, 9))
    assert sum(isinstance(step, ExternMatmul) for step in many[0].steps) == 9 * 5
    assert len(many[1]) > 2 * len(few[1])
    assert {id(launch.code) for launch in many[1]} == {id(launch.code) for launch in few[1]}


def test_a_very_long_chain():
    _, launches = segmented(chain(10_000), *SQUARES)
    assert len(launches) < 20
    assert sum(launch.kernel.scheduler == "pointwise" for launch in launches) == len(launches)


def test_a_kernel_takes_a_bounded_number_of_tensors():
    _, launches = segmented(siblings(150), *SQUARES)
    assert 3 <= len(launches) <= 6
    assert max(len(launch.slots) for launch in launches) <= MAX_TENSORS


def calls_to_build(function):
    inputs = [torch.empty(shape) for shape in SQUARES]
    fd = record(function, inputs)
    with cProfile.Profile() as profile:
        build(fd, inputs)
    return pstats.Stats(profile).total_calls


@pytest.mark.parametrize(("family", "size"), [(transformer, 8), (chain, 1100), (siblings, 64)])
def test_work_grows_near_linearly(family, size):
    small, large = calls_to_build(family(size)), calls_to_build(family(4 * size))
    assert large < 6 * small


def test_work_on_nested_reshapes_is_not_exponential():
    small, large = calls_to_build(shuffles(6)), calls_to_build(shuffles(18))
    assert large < 3**3 * small


def hadamard(ops, x):
    for stage in range(6):
        shape = [3, 32 >> stage, 2, 1 << stage]
        pairs = ops.reshape(x, shape)
        a, b = (ops.slice(pairs, [0, 0, half, 0], [*shape[:2], half + 1, shape[3]]) for half in (0, 1))
        x = ops.reshape(ops.cat([ops.add(a, b), ops.sub(a, b)], 2), [3, 64])
    return [x]


def doublings(ops, x):
    for _ in range(10):
        x = ops.cat([x, x], 0)
    return [x]


def shifts_of_a_view(ops, x):
    for _ in range(10):
        transposed = ops.permute(x, [1, 0])
        x = ops.add(ops.pad(transposed, [1, -1]), ops.pad(transposed, [0, 0, -1, 1]))
    return [x]


@pytest.mark.parametrize("function", [hadamard, doublings, shifts_of_a_view])
def test_values_needed_at_ever_more_indices_are_stored(backend, function):
    if (backend.name, function) == ("nvfuser", shifts_of_a_view):
        pytest.skip("nvFuser does not finish compiling it in minutes")
    inputs = [torch.randint(-3, 4, (3, 64)).float()]
    (expected,) = record(function, inputs, "aten").execute(inputs)
    with backend.define() as fd:
        fd.add_output(*function(fd.ops, fd.from_pytorch(inputs[0])))
    assert backend.run(fd, inputs)[0].equal(expected)


@pytest.mark.parametrize("dims", [(1, 0), (0, 1), (2, 1), (1, 2)], ids=str)
def test_sums_of_a_cube_with_equal_shapes_are_not_confused(backend, dims):
    x = torch.randint(-9, 10, (6, 6, 6)).float()
    with backend.define() as fd:
        cube = fd.from_pytorch(x, static_sizes=True)
        for dim in dims:
            fd.add_output(fd.ops.sum(cube, [dim]))
    assert [each.tolist() for each in backend.run(fd, [x])] == [x.sum(dim).tolist() for dim in dims]


def test_a_library_reads_a_view_that_is_also_returned(backend):
    x, weight = torch.randint(-3, 4, (6, 8)).float(), torch.randint(-3, 4, (4, 5)).float()
    with backend.define() as fd:
        view = fd.ops.reshape(fd.ops.neg(fd.from_pytorch(x, static_sizes=True)), [12, 4])
        fd.add_output(view)
        fd.add_output(fd.ops.matmul(view, fd.from_pytorch(weight)))
    returned, product = backend.run(fd, [x, weight])
    assert returned.equal(-x.view(12, 4)) and product.equal(-x.view(12, 4) @ weight)
