"""What only a real driver can show."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from runtime.programs import define_centre, define_scale, in_new_process
from support import close, unpoisoned

pytestmark = pytest.mark.parametrize("backend", ["cuda"], indirect=True)


@pytest.fixture(autouse=True)
def direct_allocation():
    """Deterministic mode would keep outputs on torch's public allocator."""
    torch.use_deterministic_algorithms(False)
    yield
    torch.use_deterministic_algorithms(True, warn_only=True)


@pytest.mark.parametrize("warm_rows", [2048, 2000], ids=["a cached plan", "a new plan"])
def test_a_cuda_graph_replays_on_new_contents(backend, warm_rows):
    fd, x = define_centre(backend.name), torch.randn(2048, 1024, device=backend.device)
    assert len(fd.explain([x]).kernels) > 1
    fd.execute([x[:warm_rows]])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        (y,) = fd.execute([x])
    for _ in range(2):
        fd.execute([torch.zeros_like(x)])  # This refills the argument buffers, of which the graph must have copies.
        x.normal_()
        graph.replay()
        close(y, x - x.max())


def test_a_kernel_runs_in_order_on_the_current_stream(backend):
    fd, x = define_scale(backend.name), torch.zeros(6, 40, device=backend.device)
    fd.execute([x, 2.0])
    torch.cuda.synchronize()
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        torch.cuda._sleep(200_000_000)  # On any other stream the kernel would overtake the fill.
        (y,) = fd.execute([x.fill_(3.0), 2.0])
    side.synchronize()
    close(y, torch.full((6, 40), 6.0))


@pytest.mark.parametrize("warm", [False, True])
def test_a_thread_that_has_never_used_cuda(backend, warm):
    fd, x = define_scale(backend.name), torch.randn(6, 40, device=backend.device)
    if warm:
        fd.execute([x, 2.0])
    # Poisoning the output would launch one of torch's kernels first, which gives the thread a context.
    with unpoisoned(), ThreadPoolExecutor(1) as pool:
        (y,) = pool.submit(fd.execute, [x, 3.0]).result()
    close(y, x * 3)


def test_an_index_out_of_range_is_a_device_side_assertion(backend):
    # The assertion ruins its process's CUDA context.
    done = in_new_process(f"""
import torch, fusion
x, index = torch.ones(4, 8, device="{backend.device}"), torch.full((4, 2), 7, device="{backend.device}")
with fusion.FusionDefinition(backend="{backend.name}") as fd:
    fd.add_output(fd.ops.gather(fd.from_pytorch(x), fd.from_pytorch(index), 1))
print(fd.execute([x, index])[0].sum().item(), flush=True)
print(fd.execute([x, index + 1])[0].sum().item())
""")
    assert done.returncode != 0 and done.stdout.split()[:1] == ["8.0"], done.stderr
    assert "device-side assert" in done.stderr and "index out of bounds" in done.stdout + done.stderr


def test_several_streams_share_one_definition(backend):
    fd, streams = define_centre(backend.name), [torch.cuda.Stream() for _ in range(4)]
    inputs = [torch.randn(2048, 1024, device=backend.device) for _ in streams]
    torch.cuda.synchronize()
    results = []
    for _ in range(10):
        for stream, x in zip(streams, inputs):
            with torch.cuda.stream(stream):
                results.append((x, *fd.execute([x])))
    torch.cuda.synchronize()
    assert all(y.equal(x - x.max()) for x, y in results)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="it needs two GPUs")
@pytest.mark.parametrize(("home", "current"), [(0, 1), (1, 0), (1, 1)])
def test_the_inputs_device_need_not_be_the_current_one(backend, home, current):
    fd, x = define_centre(backend.name), torch.randn(2048, 1024, device=f"cuda:{home}")
    with torch.cuda.device(current):
        for _ in range(3):
            (y,) = fd.execute([x])
            assert (y.device, torch.cuda.current_device()) == (x.device, current)
            close(y, x - x.max())
