"""What each rank does in the tests of `fusion.nn`."""

import functools
import io

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from layers import RECIPES, compiled, expect_near, expect_same, fill, reference, trained
from torch.distributed.tensor import DTensor

from fusion import gemm, nn


def _mlp(**options):
    modes = ("column", "row") if options else (None, None)
    first, second = (
        nn.Linear(*sizes, device="cpu", tensor_parallel_mode=mode, **options)
        for sizes, mode in zip(((8, 12), (12, 8)), modes)
    )
    return nn.Sequential(first, nn.GELU(), second)


def parallel_mlp(by_sequence, compiles):
    def shard(x, dim):
        return x if dim is None else x.chunk(dist.get_world_size(), dim)[dist.get_rank()]

    whole, sharded = _mlp(), _mlp(sequence_parallel=by_sequence)
    dims, rows = (0, 0, 1, None), 0 if by_sequence else None
    with torch.no_grad():
        for full, own, dim in zip(whole.parameters(), sharded.parameters(), dims, strict=True):
            own.copy_(shard(full.normal_(), dim))
    x, dy = torch.randn(2, 6, 5, 8)
    call = torch.compile(sharded, backend="fusion", options={"backend": "aten"}, fullgraph=True) if compiles else None
    with gemm.backend("aten"):
        actual = trained(sharded, [shard(x, rows)], shard(dy, rows), call=call)
    expect_near(actual, [*map(shard, reference(whole, [x], dy), (rows, rows, *dims))], 1e-5)
    with pytest.raises(ValueError, match="out_features is 7, but 2 tensor-parallel ranks must share it evenly"):
        nn.Linear(8, 7, tensor_parallel_mode="column")


def uneven_sequence():
    layer = nn.Linear(8, 8, device="cpu", tensor_parallel_mode="column", sequence_parallel=True)
    with gemm.backend("aten"):
        layer(torch.ones(3, 8))
        with pytest.raises(ValueError, match="needs equal shards on all ranks"):
            layer(torch.ones(3 + dist.get_rank(), 8))
        for mode, by_sequence, width in (("row", True, 4), ("row", False, 4), ("column", False, 8)):
            other = nn.Linear(8, 8, device="cpu", tensor_parallel_mode=mode, sequence_parallel=by_sequence)
            with pytest.raises(ValueError, match="needs equal shards on all ranks"):
                other(torch.ones(*((2, 4), (4, 2))[dist.get_rank()], width, requires_grad=True))
        return len(layer(torch.ones(4, 8)))


def collectives(how):
    """Each rank's input and gradient are multiples of tensors that both know."""
    torch.manual_seed(0)
    rank, x, dy = dist.get_rank(), torch.randn(4, 3), torch.randn(8, 3)
    cases = [
        (nn.AllReduce(), dy[:4], x * 3, dy[:4] * (rank + 1)),
        (nn.AllGather(dist.group.WORLD), dy, torch.cat([x, x * 2]), dy.chunk(2)[rank] * 3),
        (nn.ReduceScatter(), dy[:2], x.chunk(2)[rank] * 3, torch.cat([dy[:2], dy[:2] * 2])),
    ]
    for op, gradient, *expected in cases:
        torch.compiler.reset()
        model, given = nn.Sequential(nn.Quantize(), op, nn.Quantize(False, True)), (x.T * (rank + 1)).contiguous().T
        calls = {"checkpoint": functools.partial(nn.checkpoint, model), "compiled": compiled(model, x.device)}
        recipe = nn.Float8CurrentScaling(fp8_format=nn.Format.E4M3) if how == "quantised" else None
        with gemm.backend("aten"):
            actual = trained(model, [given], gradient * (rank + 1), recipe, calls.get(how))
        expect_near([*actual, given], [*expected, x * (rank + 1)], 0.06 if recipe else 1e-6)


def bad_collectives():
    for op in (nn.AllReduce(), nn.AllGather(), nn.ReduceScatter()):
        with pytest.raises(ValueError, match=f"{type(op).__name__} needs equal shards on all ranks"):
            op(torch.ones(2 + 2 * dist.get_rank()))
    with pytest.raises(ValueError, match="dim 0 of the input of ReduceScatter is 3, but 2"):
        nn.ReduceScatter()(torch.ones(3))
    with pytest.raises(ValueError, match="AllGather shards dim 0, but its input is 0-d"):
        nn.AllGather()(torch.ones(()))
    return nn.AllReduce()(torch.ones(())).item()


def converted_row_parallel_bias():
    """The manual's step, on a layer that is built as Transformer Engine's is."""
    torch.manual_seed(dist.get_rank())
    theirs = nn.FusedOperation([nn.BasicLinear(4, 8, device="cpu"), fill(nn.Bias(8, device="cpu")), nn.AllReduce()])
    ours, state, x = nn.Linear(8, 8, device="cpu", tensor_parallel_mode="row"), theirs.state_dict(), torch.randn(3, 4)
    with gemm.backend("aten"):
        expected = theirs(x)
        dist.all_reduce(state["basic_ops.1.bias"])
        del state["basic_ops.2._extra_state"]
        ours.load_state_dict(state)
        expect_near([ours(x)], [expected], 1e-6)


def resume(folder):
    """From a distributed checkpoint, from this rank's own file, and from plain shards."""
    torch.manual_seed(dist.get_rank())
    saved, x, file = _mlp(sequence_parallel=True), torch.randn(2, 8), io.BytesIO()
    with gemm.backend("aten"):
        trained(saved, [x], x, nn.DelayedScaling())
        dcp.save(saved.state_dict(), checkpoint_id=folder)
        dcp.load(distributed := _mlp(sequence_parallel=True).state_dict(), checkpoint_id=folder)
        torch.save(saved.state_dict(), file)
        own = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        plain = {key: each.to_local() if isinstance(each, DTensor) else each for key, each in own.items()}
        expected = trained(saved, [x], x, nn.DelayedScaling())
        for state in (distributed, own, plain):
            resumed = _mlp(sequence_parallel=True)
            resumed.load_state_dict(state)
            expect_same(trained(resumed, [x], x, nn.DelayedScaling()), expected)


def checkpointed(compiles):
    """The recomputation repeats the layers' collectives and the update's."""

    def steps(wrap):
        torch.manual_seed(dist.get_rank())
        model, x = _mlp(sequence_parallel=True), torch.randn(2, 8)

        def block(x):
            with nn.autocast():
                return model(x).sin()

        def forward(x):
            return wrap(block, wrap(block, x))

        call = torch.compile(forward, backend="fusion", options={"backend": "aten"}, fullgraph=True)
        for size in (1, 4):
            (call if compiles else forward)(x * size).sum().backward()
        return [each.grad for each in model.parameters()]

    torch.compiler.reset()
    with gemm.backend("aten"):
        expect_same(steps(nn.checkpoint), steps(lambda function, x: function(x)))


def scales(reduces):
    op, x = nn.BasicLinear(8, 8, device="cpu"), torch.full((2, 8), 1.0 + dist.get_rank())
    with gemm.backend("aten"):
        trained(op, [x], x, nn.DelayedScaling(reduce_amax=reduces))
    return op.scaling["input"].scale.item(), op.scaling["gradient"].scale.item()


def masks():
    """One for a tensor that is sharded, and one for a replica."""
    tracker, ones = nn.CudaRNGStatesTracker(), torch.ones(64, device=nn.utils.canonicalize_device(None))
    tracker.add("model-parallel-rng", 100 + dist.get_rank())
    with tracker.fork():
        of_shard = torch.nn.functional.dropout(ones)
    return of_shard.tolist(), torch.nn.functional.dropout(ones).tolist()


def state_without_a_process_group():
    layer = nn.Linear(8, 8, device="cpu", tensor_parallel_mode="column")
    dist.destroy_process_group()
    expect_same([layer.state_dict()["basic_ops.0.weight"]], [layer.weight.detach()])


def resume_quantised(folder):
    def step(model):
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        with nn.autocast():
            model(torch.ones(2, 8)).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        return [x for layer in (model[0], model[-1]) for x in (layer.weight.master, layer.weight.dequantize())]

    torch.manual_seed(dist.get_rank())
    with gemm.backend("aten"):
        with nn.quantized_model_init():
            model, resumed = (_mlp(sequence_parallel=False) for _ in range(2))
        step(model)
        dcp.save(model.state_dict(), checkpoint_id=folder)
        dcp.load(state := resumed.state_dict(), checkpoint_id=folder)
        resumed.load_state_dict(state)
        expect_same(step(resumed), step(model))


def quantised_shards():
    """Each rank quantises half of a tensor with the scale of the whole, and then receives the first rank's half."""
    torch.manual_seed(0)
    whole, rank = torch.randn(2, 16, 32), dist.get_rank()
    makers = functools.partial(nn.Float8CurrentScalingQuantizer, nn.DType.kFloat8E4M3, "cpu"), nn.NVFP4Quantizer
    with gemm.backend("aten"):
        for make in makers:
            expected, shard = make()(whole).dequantize(), make(with_amax_reduction=True)(whole[rank])
            expect_same(shard.dequantize(), expected[rank])
            dist.broadcast(shard, 0)
            expect_same(shard.master, expected[0])


def data_parallel_start(name, trained_ranks):
    """The ranks start with different weights, of which only those on `trained_ranks` have master copies."""

    def built(rank):
        torch.manual_seed(rank)
        with nn.quantized_model_init(recipe=RECIPES[name]):
            place = {"device": "cpu", "dtype": torch.bfloat16}
            grouped = (nn.GroupedLinear(2, 32, 32, single_grouped_weight=single, **place) for single in (False, True))
            model = nn.Sequential(nn.Linear(32, 32, **place), *grouped)
        for each in model.parameters() if rank in trained_ranks else ():
            each.data.add_(torch.randn(each.shape) / 1000)
        return model

    def contents(model):
        weights = [x for x in model.parameters() if nn.is_quantized_tensor(x)]
        values = [x for key, x in model.state_dict().items() if "extra" not in key]
        return values, [array.float() for x in weights for array in x.arrays]

    with gemm.backend("aten"):
        model = torch.nn.parallel.DistributedDataParallel(built(dist.get_rank())).module
        expect_same(contents(model), contents(built(0)))
        assert (model[0].weight.master is not None) == bool({0, dist.get_rank()} & {*trained_ranks})


def shards_under_other_keys():
    """A hook renames the `DTensor` of a layer that has no memory yet."""
    torch.manual_seed(dist.get_rank())
    saved, layer = (nn.BasicLinear(8, 8, device=device, tensor_parallel_mode="row") for device in ("cpu", "meta"))
    layer.register_load_state_dict_pre_hook(lambda _, state, *rest: state.update(weight=state.pop("kernel")))
    with torch.device("cpu"):
        layer.load_state_dict({key.replace("weight", "kernel"): x for key, x in saved.state_dict().items()})
    expect_same(layer.weight.cpu(), saved.weight)
