"""Attention across ranks: by batch, by heads, by queries and by keys.

A layout has a letter for each of batch, heads, length and head dim. A bias or a mask has queries and keys last.
"""

import itertools
import math
import random

import pytest
import torch
from distributed.programs import annotate, chunk, distributed, world_mesh

import fusion
from fusion import DataType, FusionDefinition, ops
from fusion.multidevice import DeviceMesh

WHOLE, BATCH, HEADS, LENGTH = "....", "x...", ".x..", "..x."
KERNEL_CASES = [
    (WHOLE, LENGTH, True, 100, 301, 1),
    (LENGTH, WHOLE, True, 301, 301, 1),
    (LENGTH, LENGTH, True, 301, 301, 2),
    (WHOLE, LENGTH, False, 1, 1001, 2),
]
"""Arguments of `both_passes` whose diagonals cross tiles, or hide all of a rank's keys. The last one decodes."""


def reference(q, k, v, is_causal, bias=None, mask=None):
    """The output and the log-sum-exp in FP64. A query that sees no key gets zeros."""
    k, v = (x.double().repeat_interleave(q.size(1) // x.size(1), 1) for x in (k, v))
    scores = q.double() @ k.mT * q.size(-1) ** -0.5 + (0 if bias is None else bias)
    is_visible = torch.ones(scores.shape[-2:], dtype=torch.bool).tril(0 if is_causal else k.size(2))
    scores = scores.where(is_visible if mask is None else is_visible & mask, -math.inf)
    return scores.softmax(-1).nan_to_num() @ v, scores.logsumexp(-1)


def run(program, wholes, layouts, result_layouts, backend="aten", device="cpu"):
    """This rank's results, and the report."""
    mesh = world_mesh()
    with FusionDefinition(backend, matmul="fusion") as fd:
        shapes = ([1 if size == 1 else -1 for size in x.shape] for x in wholes)
        handles = [fd.define_tensor(shape, dtype=DataType.from_torch(x.dtype)) for shape, x in zip(shapes, wholes)]
        for result, layout in zip(program(*handles), result_layouts, strict=True):
            fd.add_output(annotate(result, mesh, layout))
    inputs = [distributed(whole, mesh, layout, device) for whole, layout in zip(wholes, layouts, strict=True)]
    return [x.cpu() for x in fd.execute(inputs)], fd.explain(inputs)


def expect(results, wholes, layouts):
    tolerance = {torch.bfloat16: 3e-2, torch.float32: 1e-5, torch.float64: 1e-12}[results[0].dtype]
    for result, whole, layout in zip(results, wholes, layouts, strict=True):
        expected = chunk(whole.detach(), world_mesh(), layout)
        torch.testing.assert_close(result.double(), expected, rtol=tolerance, atol=tolerance)


def kinds(report):
    return sorted(each.kind for each in report.collectives)


def operands(queries, keys, dtype=torch.float32, heads=3, key_heads=3, dim=8):
    """The query, the key, the value and the output's gradient."""
    shapes = (heads, queries), (key_heads, keys), (key_heads, keys), (heads, queries)
    return [torch.randn(2, *shape, dim).to(dtype) for shape in shapes]


def repeated(x, times):
    batch, heads, length, dim = x.shape()
    expanded = ops.broadcast_in_dim(x, [batch, heads, times, length, dim], [0, 1, 3, 4])
    return ops.reshape(expanded, [batch, ops.mul(heads, times), length, dim])


def both_passes(of_queries, of_keys, is_causal, queries, keys, group=1, backend="aten", device="cpu"):
    """Checks all the results of a training step, and returns the kinds of its collectives."""

    def program(q, k, v, gradient):
        own_shape = [k.size(0), k.size(1), group, k.size(2), k.size(3)]
        k, v = (repeated(x, group) if group > 1 else x for x in (k, v))
        output, sums, *state = ops.sdpfa_fwd(q, k, v, is_causal=is_causal)
        dq, *others = ops.sdpfa_bwd(gradient, q, k, v, output, sums, None, is_causal, *state, None)
        return output, sums, dq, *(ops.set(ops.sum(ops.reshape(x, own_shape), [2])) if group > 1 else x for x in others)

    is_for_gpu = backend == "emulator" or device == "cuda"
    dtype, dim = (torch.bfloat16, 64) if is_for_gpu else (torch.float32, 8)
    key_heads = 1 if is_for_gpu else 3 if group == 1 else 2
    wholes = operands(queries, keys, dtype, key_heads * group, key_heads, dim)
    layouts = of_queries, of_queries[:3], of_queries, of_keys, of_keys
    results, report = run(program, wholes, (of_queries, of_keys, of_keys, of_queries), layouts, backend, device)

    leaves = [x.double().requires_grad_() for x in wholes[:3]]
    output, sums = reference(*leaves, is_causal)
    expect(results, [output, sums, *torch.autograd.grad(output, leaves, wholes[3].double())], layouts)
    if backend in ("emulator", "cuda"):
        assert not report.fallbacks, report
    return kinds(report)


@pytest.mark.parametrize(("layout", "repeats"), [(BATCH, 1), (HEADS, 1), (HEADS, 3)])
def test_batches_and_heads_need_no_collective(two, layout, repeats):
    assert two.run(both_passes, layout, layout, True, 5, 5, repeats) == [[]] * 2


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(("queries", "keys"), [(7, 7), (3, 9), (9, 3), (4, 1)])
def test_sharded_keys_stay_where_they_are(two, is_causal, queries, keys):
    """The largest scores, the weighted outputs and the query's gradient are reduced."""
    assert two.run(both_passes, WHOLE, LENGTH, is_causal, queries, keys) == [["all_reduce"] * 3] * 2


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(("queries", "keys"), [(7, 7), (9, 6), (5, 9)])
def test_sharded_queries_reduce_only_the_gradients_of_keys_and_values(two, is_causal, queries, keys):
    assert two.run(both_passes, LENGTH, WHOLE, is_causal, queries, keys) == [["all_reduce"] * 2] * 2


@pytest.mark.parametrize("layouts", [("..y.", "..x."), (".yx.", ".yx."), ("y...", "y.x.")])
def test_a_square_mesh_shards_two_ways_at_once(four, layouts):
    four.run(both_passes, *layouts, True, 7, 9)


def passes_in_separate_definitions(backend):
    q, k, v, gradient = wholes = operands(7, 7)
    layouts = LENGTH, LENGTH[:3], ".", ""
    saved, _ = run(lambda *x: ops.sdpfa_fwd(*x, is_causal=True), wholes[:3], [LENGTH] * 3, layouts, backend)
    leaves = [x.double().requires_grad_() for x in wholes[:3]]
    output, sums = reference(*leaves, True)
    expect(saved[:2], [output, sums], layouts[:2])

    def backward(*handles):
        return ops.sdpfa_bwd(*handles[:6], None, True, *handles[6:], None)

    given = [gradient, q, k, v, output.detach().float(), sums.detach().float(), *saved[2:]]
    results, _ = run(backward, given, [*[LENGTH] * 4, *layouts], [LENGTH] * 3, backend)
    expect(results, torch.autograd.grad(output, leaves, gradient.double()), [LENGTH] * 3)


def test_the_passes_can_be_separate_definitions(two):
    two.run(passes_in_separate_definitions, "aten")


def test_ranks_on_the_cpu_back_end_call_atens_fused_kernels(two):
    two.run(both_passes, LENGTH, LENGTH, True, 7, 7, 1, "cpu")
    report = explain(training_step, [[1, 2, 4096, 8]] * 4, [WHOLE, LENGTH, LENGTH, WHOLE], "cpu")
    assert [each.op for each in report.fallbacks] == ["sdpfa_part", "sdpfa_bwd"]


def test_ranks_run_attention_kernels_on_their_own_keys(two):
    """The second rank's keys are hidden from the first half of the queries."""
    assert two.run(both_passes, WHOLE, LENGTH, True, 150, 150, 1, "emulator") == [["all_reduce"] * 3] * 2


@pytest.mark.long
@pytest.mark.parametrize("case", KERNEL_CASES)
def test_attention_kernels_follow_each_ranks_diagonal(two, case):
    two.run(both_passes, *case, "emulator")


@pytest.mark.long
def test_attention_kernels_join_parts_with_a_bias_and_a_mask(two):
    two.run(with_a_bias_and_a_mask, torch.bfloat16, WHOLE, LENGTH, "...x", "emulator")


def lengths_that_change(backend):
    """Returns the regions of each call. Once the lengths have varied, no region holds a rank's offset as a constant."""
    mesh, regions = world_mesh(), []
    with FusionDefinition(backend) as fd:
        handles = [fd.define_tensor([-1] * 4) for _ in range(3)]
        fd.add_output(annotate(ops.sdpfa_fwd(*handles, is_causal=True)[0], mesh, WHOLE))
    for length in (10, 14, 18):
        wholes = operands(length, length)[:3]
        inputs = [distributed(x, mesh, layout) for x, layout in zip(wholes, (WHOLE, LENGTH, LENGTH))]
        expect(fd.execute(inputs), reference(*wholes, True)[:1], [WHOLE])
        regions.append(fd.explain(inputs).graph)
    return regions


def test_a_new_length_reuses_the_regions_of_the_one_before(two):
    assert all(second == third for _, second, third in two.run(lengths_that_change, "aten"))


def with_a_bias_and_a_mask(dtype, of_queries, of_keys, of_masks, backend="aten", device="cpu"):
    q, k, v, _ = operands(6, 7, dtype)
    bias, mask = torch.randn(1, 3, 6, 7).to(dtype), torch.rand(2, 1, 6, 7) < 0.8
    mask[:, :, 2], mask[:, :, 4, :4], mask[:, :, 5] = False, False, True
    bias[:, :, 5] = -1e30  # Every key then has the same weight, however many of them a rank has.

    def program(*handles):
        return ops.sdpfa_fwd(*handles, is_causal=True)[:1]

    layouts = of_queries, of_keys, of_keys, of_masks, of_masks
    results, report = run(program, [q, k, v, bias, mask], layouts, [of_queries], backend, device)
    expect(results, reference(q, k, v, True, bias, mask)[:1], [of_queries])
    return kinds(report)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_a_bias_and_a_mask_are_sharded_with_the_scores(two, dtype):
    assert two.run(with_a_bias_and_a_mask, dtype, WHOLE, LENGTH, "...x") == [["all_reduce"] * 2] * 2
    assert two.run(with_a_bias_and_a_mask, dtype, LENGTH, WHOLE, WHOLE) == [[]] * 2


def random_layouts(seed):
    choose = random.Random(seed)
    layouts = ["".join(each) + "." for each in itertools.permutations("xy...", 3)]
    for _ in range(12):
        lengths = choose.randint(1, 11), choose.randint(1, 11)
        both_passes(*choose.choices(layouts, k=2), choose.random() < 0.7, *lengths, choose.choice([1, 1, 2]))


@pytest.mark.long
@pytest.mark.parametrize("seed", range(6))
def test_any_layouts_give_the_same_results(four, seed):
    four.run(random_layouts, seed)


def training_step(q, k, v, gradient):
    output, sums, *state = ops.sdpfa_fwd(q, k, v, is_causal=True)
    return output, *ops.sdpfa_bwd(gradient, q, k, v, output, sums, None, True, *state, None)


def explain(program, shapes, layouts, backend="aten", dtypes=()):
    """The report of the first of two ranks. The results are sharded as the first input is."""
    mesh = DeviceMesh([0, 1])
    dtypes = [*dtypes, *[DataType.BFloat16] * len(shapes)]
    with FusionDefinition(backend, matmul="fusion") as fd:
        handles = [fd.define_tensor(shape, True, dtype) for shape, dtype in zip(shapes, dtypes)]
        results = program(*(annotate(x, mesh, layout) for x, layout in zip(handles, layouts)))
        annotate(results[0], mesh, layouts[0])
        for result in results:
            fd.add_output(result)
    wholes = [torch.empty(shape, dtype=dtype.torch_dtype) for shape, dtype in zip(shapes, dtypes)]
    return fd.explain([fusion.multidevice.shard_tensor(*each) for each in zip(wholes, handles)])


@pytest.mark.parametrize("heads", [1, 4])
@pytest.mark.parametrize("queries", [8, 1024])
def test_keys_and_values_are_not_gathered_even_where_that_is_cheapest(heads, queries):
    shapes = [[1, heads, length, 8] for length in (queries, 96, 96, queries)]
    report = explain(training_step, shapes, [LENGTH] * 4)
    assert ("all_gather", heads * 96 * 8 * 2) not in [(each.kind, each.bytes_moved) for each in report.collectives]
    assert report.collectives


def test_a_mask_that_is_a_formula_is_neither_sent_nor_passed_between_regions():
    def program(q, k, v, documents):
        as_rows, as_columns = (
            ops.broadcast(documents, [False, True, *each]) for each in ([False, True], [True, False])
        )
        mask = ops.eq(as_rows, as_columns)
        first_layer = ops.sdpfa_fwd(q, k, v, mask=mask)[0]
        return ops.sdpfa_fwd(first_layer, k, v, mask=mask)[:1]

    shapes, dtypes = [*[[1, 1, 512, 8]] * 3, [1, 512]], [*[DataType.BFloat16] * 3, DataType.Int]
    for layouts in ([LENGTH] * 3 + [".x"], [WHOLE, LENGTH, LENGTH, ".x"], [LENGTH, WHOLE, WHOLE, ".x"]):
        report = explain(program, shapes, layouts, "cpu", dtypes)
        assert max(each.bytes_moved for each in report.collectives) < 512 * 256, report
        assert not any("Bool" in line for line in report.graph.splitlines() if line.startswith("region")), report
