"""What all workloads share: how a step runs, and how its results are checked."""

import copy

import torch


def build(model_class, config, device, dtype=torch.bfloat16):
    with torch.device(device):
        return model_class(config).to(dtype)


def relative_error(actual, expected):
    pairs = list(zip(actual, expected, strict=True))
    squares = sum((a.float() - b.float()).square().sum() for a, b in pairs)
    return (squares / sum(b.float().square().sum() for _, b in pairs)).sqrt().item()


def expect_at_most(error, limit, what="the result"):
    if not error <= limit:
        raise AssertionError(f"{what} differs from eager's by {error:.3g}, where {limit:.3g} is allowed")
    return error


class Workload:
    """A `function` to compile, a `step` that calls it, and a `check` of the compiled function against eager."""

    needs: tuple[str, ...] = ()
    """The packages that it imports, besides `transformers`."""
    dynamic = False
    attended = 1.0
    """The share of attention's scores that the mask leaves."""

    def compile(self, compiler):
        return compiler(self.function)

    def profiled_step(self, function):
        """A step at the sizes that were traced, for which `explain` counts each kernel's bytes and operations."""
        return self.step(function)


class Inference(Workload):
    tolerance = 0.05
    """The relative error that BF16 can reach over a whole model."""

    def check(self, compiled):
        actual = [each.clone() for each in self.step(compiled)]
        return expect_at_most(relative_error(actual, self.step(self.function)), self.tolerance)


class Training(Workload):
    """A forward and a backward pass."""

    autocast = False

    def __init__(self, model, batch):
        self.function, self.batch = model.train(), batch
        self.device = next(model.parameters()).device.type

    def step(self, function):
        self.function.zero_grad()
        self.backward(function, self.batch, self.autocast)

    def backward(self, function, batch, autocast):
        with torch.autocast(self.device, torch.bfloat16, enabled=autocast):
            loss = function(**batch).loss
        loss.backward()
        return loss.detach()

    def reference(self):
        """The model in FP32."""
        return copy.deepcopy(self.function).float()

    def check(self, compiled):
        """Compares the loss and the gradients with those of eager in FP32.

        Eager's own distance from them sets the tolerance, since rounding, routing and dropout all cause some. With
        dropout that distance is most of the gradient, so the margin has a cap, without which zeros would pass.
        """

        def results(model, function, batch, autocast):
            model.zero_grad()
            loss = self.backward(function, batch, autocast)
            return loss, [each.grad for each in model.parameters() if each.grad is not None]

        reference = self.reference()
        wide = {name: x.float() if x.is_floating_point() else x for name, x in self.batch.items()}
        loss, gradients = results(reference, reference, wide, autocast=False)

        def errors(function):
            own_loss, own_gradients = results(self.function, function, self.batch, self.autocast)
            return relative_error([own_loss], [loss]), relative_error(own_gradients, gradients)

        eager, ours = errors(self.function), errors(compiled)
        expect_at_most(ours[0], 1.5 * eager[0] + 0.02, "the loss")
        return expect_at_most(ours[1], eager[1] + min(eager[1] / 2, 0.1) + 0.01, "the gradient")
