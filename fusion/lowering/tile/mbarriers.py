"""Barriers in shared memory. A phase ends once all its arrivals, and all the bytes that they expect, have come."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from fusion.ir.dtypes import DataType
from fusion.ir.scalar import Scalar, as_index
from fusion.lowering.simt.kernel import For, If, Statement
from fusion.lowering.tile.cta import Cta
from fusion.lowering.tile.statements import Copy, TileError
from fusion.scheduler.schedule.buffers import SHARED, Buffer, load


@dataclass(frozen=True)
class Mbarrier:
    cta: Cta
    buffer: Buffer
    index: Scalar

    @property
    def place(self) -> Scalar:
        """The barrier as a TMA load names it."""
        return load(self.buffer, self.index)

    def wait(self, parity: Scalar) -> None:
        """Waits for the end of the phase with this parity. A new barrier is in phase 0, so parity 1 passes at once."""
        self.cta.call("mbarrier_wait", self.buffer, self.index, parity)

    def arrive(self) -> None:
        self.cta.call("mbarrier_arrive", self.buffer, self.index)

    def arrive_remote(self, cta_rank: Scalar) -> None:
        """Arrives at this barrier in another CTA of the cluster, or in this one."""
        self.cta.call("mbarrier_arrive_remote", self.buffer, self.index, cta_rank)

    def arrive_after_cp_async(self) -> None:
        """Arrives once all the `cp.async` copies that this thread has started are complete."""
        self.cta.call("cp_async_mbarrier_arrive", self.buffer, self.index)

    @contextmanager
    def expecting(self) -> Iterator[Scalar]:
        """Arrives, and expects the bytes of the TMA loads in its body. It yields the `barrier` for those loads."""
        with self.cta.captured(is_scope=False) as body:
            yield self.place
        self.arrive_expecting(body)
        self.cta.emit(*body)

    def arrive_expecting(self, loads: Iterable[Statement]) -> None:
        """Arrives, and expects the bytes of the TMA loads among these statements, which the caller emits later."""
        self.cta.call("mbarrier_arrive_expect_tx", self.buffer, self.index, _transaction_bytes(loads))


class Mbarriers:
    """An array of mbarriers, each of which needs `arrivals` arrivals to end a phase."""

    def __init__(self, cta: Cta, name: str, count: int, arrivals: int) -> None:
        self._cta, self._buffer = cta, Buffer(name, DataType.UInt64, SHARED, as_index(count))
        for index in cta.setup.unrolled("i", count):
            cta.setup.call("mbarrier_init", self._buffer, index, arrivals)

    def __getitem__(self, index: Scalar) -> Mbarrier:
        return Mbarrier(self._cta, self._buffer, index)


def _transaction_bytes(block: Iterable[Statement]) -> int:
    total = 0
    for statement in block:
        match statement:
            case Copy():
                total += statement.transaction_bytes
            case For(index, _, body) if each := _transaction_bytes(body):
                total += index.args[0].value * each
            case If(_, body, otherwise):
                if (each := _transaction_bytes(body)) != _transaction_bytes(otherwise):
                    raise TileError("both sides of a branch must load as many bytes, as one count is expected for both")
                total += each
    return total
