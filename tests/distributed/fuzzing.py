"""Random programs, with random shardings on random values, give each rank its part of the single-device result."""

import copy
import random

import torch
import torch.distributed as dist
from random_programs import RandomProgram

import fusion
from fusion.distributed.mesh import Mesh
from fusion.distributed.overlap import Overlap
from fusion.distributed.rules import is_matmul
from fusion.distributed.sharding import REPLICATED, LocalShape, Shard, Sharding
from fusion.ir.binding import bind
from fusion.ir.tensor import Input
from fusion.runtime import Executor
from fusion.runtime.sharded.calls import Annotation, Annotations, ArgumentSpec
from fusion.runtime.sharded.executor import ShardedExecutor

MESHES = (
    Mesh(range(4), (2, 2)),
    Mesh(range(4), (4,)),
    Mesh((3, 1, 0, 2), (2, 1, 2)),
    Mesh((2, 0, 1), (3,)),
    Mesh((0, 1), (2,)),
    Mesh((3, 2), (2,)),
    Mesh((1,), (1,)),
    Mesh((2, 0), (1, 2)),
)


def own_part(whole, sharding):
    """By `torch.chunk`, and independently of the package."""
    mesh = torch.tensor(sharding.mesh.ranks).view(sharding.mesh.shape or (0,))
    if mesh.numel() and dist.get_rank() not in mesh:
        return None
    for axis, shard in sharding.shards.items():
        part = (mesh == dist.get_rank()).nonzero()[0, axis]
        blocks = whole.tensor_split(shard.blocks, shard.dim)
        chunks = [(*x.chunk(mesh.size(axis), shard.dim), *[x.narrow(shard.dim, 0, 0)] * 4)[part] for x in blocks]
        whole = torch.cat(chunks, shard.dim)
    return whole


def random_sharding(rng, mesh, shapes):
    """One that fits all of these shapes."""
    placements, left = [], [LocalShape(shape) for shape in shapes]
    for parts in mesh.shape:
        cuts = shapes[0] and rng.random() < 0.75
        choice = Shard(rng.randrange(len(shapes[0])), rng.choice((1, 1, 1, 2, 3))) if cuts else REPLICATED
        if not all(each.fits(choice, parts) for each in left):
            choice = Shard(choice.dim)
        placements.append(choice)
        left = [each.cut(choice, parts) for each in left]
    return Sharding(mesh, tuple(placements))


def check_program(seed, backend):
    """Returns the number of calls that were compared."""
    rng, program = random.Random(seed), RandomProgram(seed, fusion.FusionDefinition(backend="aten"))
    graph, calls = program.fd.fusion._recording.graph(), []
    torch.manual_seed(seed)
    for shortest, dense in ((2, True), (0, False), (2, False)):
        try:
            inputs = program.draw_inputs(rng, program.draw_sizes(rng, shortest=shortest), dense=dense)
            calls.append((inputs, written := copy.deepcopy(inputs), program.fd.execute(written)))
        except (RuntimeError, AttributeError):  # An empty dim has no maximum, or no sizes are small enough.
            continue
    if not calls:
        return 0

    sizes = [bind(graph, inputs) for inputs, _, _ in calls]
    targets = {graph.inputs[each.target] for each in graph.outputs if each.target is not None}
    meshes = rng.sample(MESHES, rng.choice((1, 1, 2)))
    declared = {
        x: random_sharding(rng, rng.choice(meshes), [each.all(x.shape) for each in sizes])
        for x in graph.nodes
        if x is graph.nodes[0] or x in targets or rng.random() < (0.7 if isinstance(x, Input) else 0.12)
    }
    overlaps = {x: Overlap(rng.randrange(x.rank), rng.choice((2, 3))) for x in graph.nodes if is_matmul(x)}
    tensors = {x: Annotation(each.outline, lambda _, each=each: each) for x, each in declared.items()}
    executor = ShardedExecutor(graph, Annotations(tensors, lambda _: overlaps), backend, Executor)

    tolerance = 0 if program.exact else 1e-8
    for inputs, written, expected in calls:
        given = [
            ArgumentSpec(declared[x], tuple(whole.shape)) if x in declared else None
            for x, whole in zip(graph.inputs, inputs)
        ]
        parts = [own_part(whole, each.sharding) if each else whole for whole, each in zip(inputs, given)]
        results, shares = executor.run([torch.empty(0) if x is None else x for x in parts], given, None)
        pairs = [
            (x, own_part(whole, share.sharding)) for x, whole, share in zip(results, expected, shares, strict=True)
        ]
        pairs += [(x, own_part(whole, each.sharding)) for x, whole, each in zip(parts, written, given) if each]
        for actual, wanted in pairs:
            if wanted is not None:
                message = f"seed {seed}: {{}}".format
                torch.testing.assert_close(actual, wanted, rtol=tolerance, atol=tolerance, equal_nan=True, msg=message)
    return len(calls)


def check_programs(seeds, backend):
    return sum(check_program(seed, backend) for seed in seeds)
