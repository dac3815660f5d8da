"""Trains a small mixture of experts on the bytes of Python's manual, in BF16 and in FP8, and plots both losses."""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure

from fusion import nn

CONTEXT, HIDDEN, INNER, EXPERTS, CHOSEN, LAYERS = 8, 256, 128, 4, 2, 2
RECIPES = {
    "block": nn.Float8BlockScaling(),
    "current": nn.Float8CurrentScaling(),
    "delayed": nn.DelayedScaling(),
    "mxfp8": nn.MXFP8BlockScaling(),
}


class Experts(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.router = nn.RMSNorm(HIDDEN), torch.nn.Linear(HIDDEN, EXPERTS, bias=False)
        self.mlp = nn.Sequential(
            nn.GroupedLinear(EXPERTS, HIDDEN, 2 * INNER), nn.ScaledSwiGLU(), nn.GroupedLinear(EXPERTS, INNER, HIDDEN)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        normal = self.norm(x)
        probs, experts = (each.flatten() for each in self.router(normal).softmax(-1).topk(CHOSEN))
        order = experts.argsort(stable=True)
        splits, tokens = F.one_hot(experts, EXPERTS).sum(0), order // CHOSEN  # The host never learns the sizes.
        return x.index_add(0, tokens, self.mlp(normal[tokens], splits, probs[order], splits).to(x.dtype))


def train(recipe: nn.Recipe | None, samples: torch.Tensor, steps: int, batch: int) -> tuple[list[float], float]:
    """The loss at each step, and at the end on text that was held out."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Embedding(256, HIDDEN // CONTEXT),
        torch.nn.Flatten(),
        *(Experts() for _ in range(LAYERS)),
        nn.RMSNorm(HIDDEN),
        torch.nn.Linear(HIDDEN, 256),
    ).to(samples.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    seen, held_out = samples.tensor_split([len(samples) * 9 // 10])

    def loss_of(rows: torch.Tensor) -> torch.Tensor:
        with torch.autocast(rows.device.type, torch.bfloat16), nn.autocast(recipe is not None, recipe=recipe):
            return F.cross_entropy(model(rows[:, :-1]).float(), rows[:, -1])

    losses = []
    for rows in torch.randint(len(seen), (steps, batch)).to(samples.device):
        (loss := loss_of(seen[rows])).backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    with torch.no_grad():
        return torch.stack(losses).tolist(), loss_of(held_out[::8]).item()


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--recipe", choices=RECIPES, default="block")
parser.add_argument("--steps", type=int, default=400)
parser.add_argument("--batch", type=int, default=256)
parser.add_argument("--plot", type=Path, default=Path("losses.png"))
arguments = parser.parse_args()

text = torch.tensor(list("".join(topics.values()).encode()), device="cuda" if torch.cuda.is_available() else "cpu")
figure, final = Figure(), {}
axes = figure.add_subplot(xlabel="step", ylabel="loss")
for name, recipe in (("BF16", None), ("FP8", RECIPES[arguments.recipe])):
    losses, final[name] = train(recipe, text.unfold(0, CONTEXT + 1, 1), arguments.steps, arguments.batch)
    axes.plot(losses, label=name, linewidth=0.8)
    print(f"{name}: the loss fell from {losses[0]:.3f} to {losses[-1]:.3f}, and is {final[name]:.4f} on held-out text")
axes.legend()
figure.savefig(arguments.plot)
print(f"FP8 / BF16 on held-out text: {final['FP8'] / final['BF16']:.4f}. Both losses are plotted in {arguments.plot}")
