"""Starts a transfer on `torch.distributed`. Whatever is not reduced travels as bytes, so any type will do."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
import torch.distributed as dist

from fusion.distributed.packing import sizes_of
from fusion.distributed.transfers import Message, Transfer
from fusion.distributed.transforms import TransformKind
from fusion.runtime.sharded import internals
from fusion.runtime.sharded.world import backend_for

Pending: TypeAlias = Callable[[], torch.Tensor | None]
"""Waits for the transfer, and gives its result. With NCCL it is the current stream that waits, and not the host."""

_OPS = {"sum": "SUM", "prod": "PRODUCT", "max": "MAX", "min": "MIN"}
_connected: weakref.WeakSet[dist.ProcessGroup] = weakref.WeakSet()


class Channel:
    """Runs one transfer on its process group, for tensors on `device`."""

    def __init__(self, transfer: Transfer, group: dist.ProcessGroup, device: torch.device) -> None:
        backend = backend_for(device.type, group)
        if backend is None:
            raise RuntimeError(
                f"the process group has no back end for {device.type} tensors: {dist.get_backend_config()}"
            )
        self._transfer, self._group, self._device = transfer, group, device
        # Gloo takes CUDA tensors only in some collectives, and copies them through the host in those too.
        self._carrier = torch.device("cpu") if backend == "gloo" else device
        self._shape = () if transfer.result is None else sizes_of(transfer.result)
        if transfer.kind is TransformKind.SEND_RECV and backend == "nccl" and group not in _connected:
            # All ranks must take part in a group's first operation, and some may have no message.
            dist.all_reduce(torch.zeros(1, device=device), group=group)
            _connected.add(group)

    def start(self, source: torch.Tensor | None) -> Pending:
        if source is not None:
            source = source.detach().resolve_neg().to(self._carrier)
        if self._transfer.kind is TransformKind.SEND_RECV:
            return self._send_recv(source)
        assert source is not None
        result, work = self._collective(_flat(source))

        def finish(_sent: object = source) -> torch.Tensor:
            work.wait()
            return result.to(self._device)

        return finish

    def _collective(self, source: torch.Tensor) -> tuple[torch.Tensor, Any]:
        kind = self._transfer.kind
        options: dict[str, Any] = {"group": self._group, "async_op": True}
        if self._transfer.op:
            options["op"] = getattr(dist.ReduceOp, _OPS[self._transfer.op])
        if kind is TransformKind.ALL_REDUCE:
            return source.view(self._shape), dist.all_reduce(source, **options)
        result = source.new_empty(self._shape)
        if kind is TransformKind.REDUCE_SCATTER:
            reduce_scatter = internals.collective("reduce_scatter_single", "reduce_scatter_tensor")
            return result, reduce_scatter(_flat(result), source, **options)
        all_gather = internals.collective("all_gather_single", "all_gather_into_tensor")
        collective = all_gather if kind is TransformKind.ALL_GATHER else dist.all_to_all_single
        return result, collective(_bytes(result), _bytes(source), **options)

    def _send_recv(self, source: torch.Tensor | None) -> Pending:
        transfer, rank = self._transfer, dist.get_rank()
        leaving = {} if source is None else {each.peer: _box(source, each) for each in transfer.sends}
        messages = [self._message(dist.isend, box, peer) for peer, box in leaving.items() if peer != rank]
        result, copies = None, []
        if transfer.result is not None:
            result = torch.empty(self._shape, dtype=transfer.result.dtype.torch_dtype, device=self._carrier)
            for message in transfer.receives:
                box = _box(result, message)
                if message.peer == rank:
                    box.copy_(leaving[rank])
                    continue
                landing = box if box.is_contiguous() else box.new_empty(box.shape)
                messages.append(self._message(dist.irecv, landing, message.peer))
                copies += [(box, landing)] * (landing is not box)
        works = dist.batch_isend_irecv(messages) if messages else []

        def finish(_sent: object = messages) -> torch.Tensor | None:
            for work in works:
                work.wait()
            for box, landing in copies:
                box.copy_(landing)
            return None if result is None else result.to(self._device)

        return finish

    def _message(self, operation: Callable[..., Any], x: torch.Tensor, peer: int) -> dist.P2POp:
        return dist.P2POp(operation, _bytes(x), peer, self._group)


def _box(x: torch.Tensor, message: Message) -> torch.Tensor:
    return x[tuple(slice(each.start, each.stop) for each in message.box)]


def _flat(x: torch.Tensor) -> torch.Tensor:
    return x.contiguous().as_strided((x.numel(),), (1,))


def _bytes(x: torch.Tensor) -> torch.Tensor:
    return _flat(x).view(torch.uint8)
