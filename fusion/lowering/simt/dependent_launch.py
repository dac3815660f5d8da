"""Makes a kernel wait for the one before it, so that programmatic dependent launch may start it early."""

from dataclasses import replace

from fusion.lowering.simt.kernel import Effect, Kernel, leading_prefetches, statements

GRIDDEPCONTROL_WAIT = Effect("griddepcontrol_wait")


def insert_griddepcontrol_wait(kernel: Kernel) -> Kernel:
    """Puts the wait at the top of the kernel, unless the kernel's program has placed it."""
    if has_wait(kernel):
        return kernel
    early = [Effect("launch_dependents")] * kernel.schedule.launches_dependents_first
    top = len(leading_prefetches(kernel))
    return replace(kernel, body=(*early, *kernel.body[:top], GRIDDEPCONTROL_WAIT, *kernel.body[top:]))


def has_wait(kernel: Kernel) -> bool:
    return any(isinstance(x, Effect) and x.function == GRIDDEPCONTROL_WAIT.function for x in statements(kernel.body))
