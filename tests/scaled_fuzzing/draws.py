"""The random choices that cases share."""

import torch

EDGES = (1, 2, 7, 8, 15, 16, 17, 63, 64, 65, 127, 128, 129, 192, 255, 256, 257)
"""Sizes at the edges of vectors, warps and tiles."""
MANY_GROUPS = 300
"""Enough for the blocks to share out the groups."""


class Draws:
    def __init__(self, generator):
        self.random, self.notes = generator, {}

    def note(self, **choices):
        """Keeps choices for the message of a failure."""
        self.notes |= choices

    def choose(self, *options):
        return self.random.choice(options)

    def chance(self, probability=0.5):
        return self.random.random() < probability

    def size(self, multiple=1, most=400):
        size = self.choose(*EDGES) if self.chance() else self.random.randint(1, most)
        return -(-min(size, most) // multiple) * multiple

    def dense_sizes(self, multiple_n=1, multiple_k=1):
        """M, N and K. Some have few tiles and a long K, which blocks can split."""
        if self.chance(0.15):
            return self.size(most=70), self.size(multiple_n, 70), 1024 + self.size(multiple_k, 1024)
        return self.size(), self.size(multiple_n), self.size(multiple_k, 700)

    def group_sizes(self, multiple=1, *, may_be_many=False):
        """Ragged sizes, of which a quarter are 0, but not all."""
        is_many = may_be_many and self.chance(0.08)
        count, most = (MANY_GROUPS, 3) if is_many else (self.choose(1, 2, 3, 4, 5, 9), self.choose(20, 140, 270))
        sizes = [0 if self.chance(0.25) else self.size(multiple, most) for _ in range(count)]
        return sizes if any(sizes) else [*sizes[1:], self.size(multiple, most)]

    def laid_out(self, x):
        """The same values in row-major order, column-major order, or with gaps, at an odd address."""
        if x.dim() < 2 or (layout := self.choose("rows", "columns", "columns", "gaps")) == "rows":
            return x.contiguous()
        if layout == "columns":
            return x.mT.contiguous().mT
        return torch.stack([torch.full_like(x, -1), x], -1)[..., 1]
