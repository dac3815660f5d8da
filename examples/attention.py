"""Compiles a variant of attention that no library has, checks it against FP64, and prints its plan.

Without a Hopper GPU, the same kernels run on the emulator.
"""

import torch

import fusion


def attend(q, k, v, slopes):
    """Causal attention with a sliding window, a soft cap, and a slope for each head."""
    position = torch.arange(q.size(2), device=q.device)
    distance = position[:, None] - position
    scores = q @ k.mT / q.size(3) ** 0.5
    scores = 30 * torch.tanh(scores / 30) - slopes[:, None, None] * distance
    scores = scores.masked_fill((distance < 0) | (distance >= 256), -torch.inf)
    return scores.softmax(-1).to(v.dtype) @ v


def with_gradients(function, q, k, v, slopes, d_output):
    leaves = [x.detach().requires_grad_() for x in (q, k, v)]
    output = function(*leaves, slopes)
    return [output.detach(), *torch.autograd.grad(output, leaves, d_output)]


def main() -> None:
    on_hopper = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
    backend, device, heads, length = ("cuda", "cuda", 8, 4096) if on_hopper else ("emulator", "cpu", 2, 400)
    q, k, v, d_output = torch.randn(4, 1, heads, length, 64, dtype=torch.bfloat16, device=device)
    slopes = 2.0 ** -torch.arange(4, 4 + heads, device=device)

    compiled = torch.compile(attend, backend="fusion", options={"backend": backend})
    results = with_gradients(compiled, q, k, v, slopes, d_output)
    references = with_gradients(attend, *(x.double() for x in (q, k, v, slopes, d_output)))

    print(*fusion.explain(attend, q, k, v, slopes, backend="cuda").plan, sep="\n")
    for name, result, reference in zip(("output", "dq", "dk", "dv"), results, references):
        error = (result - reference).norm() / reference.norm()
        assert error < 5e-3, f"{name} differs from FP64 by {error:.1e}"
        print(f"The {name} matches FP64, with a relative RMS error of {error:.1e}.")


if __name__ == "__main__":
    main()
