"""Softmax and cross-entropy, forward and backward."""

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.families.base import Builder, Family, Handle, randn, wide

ANY_WIDTH = 1 << 31


class Softmax(Family):
    name = "softmax"
    liger_max_width = ANY_WIDTH

    def inputs(self, rows: int, width: int) -> list[Tensor]:
        return [randn(rows, width)]

    def formula(self, x: Tensor) -> list[Tensor]:
        return [torch.softmax(x, -1)]

    def define(self, b: Builder, x: Handle) -> list[Handle]:
        ops = b.ops
        x = b.wide(x)
        exp = ops.exp(ops.sub(x, ops.max(x, [1], keepdim=True)))
        return [b.narrow(ops.mul(exp, ops.reciprocal(b.row_sum(exp))))]

    def liger(self, x: Tensor) -> list[Tensor]:
        from liger_kernel.ops.softmax import _softmax_forward

        return [_softmax_forward(x)[0]]


class SoftmaxBackward(Family):
    name = "softmax_bwd"
    bytes_per_element = 6

    def inputs(self, rows: int, width: int) -> list[Tensor]:
        # A gradient with a mean keeps the row sums from vanishing, so the check sees them.
        return [randn(rows, width) + 0.25, torch.softmax(randn(rows, width), -1)]

    def formula(self, grad: Tensor, y: Tensor) -> list[Tensor]:
        grad, probabilities = wide(grad), wide(y)
        return [(probabilities * (grad - (grad * probabilities).sum(-1, keepdim=True))).to(y.dtype)]

    def define(self, b: Builder, grad: Handle, y: Handle) -> list[Handle]:
        ops = b.ops
        grad, y = b.wide(grad), b.wide(y)
        return [b.narrow(ops.mul(y, ops.sub(grad, b.row_sum(ops.mul(grad, y)))))]

    def liger(self, grad: Tensor, y: Tensor) -> list[Tensor]:
        from liger_kernel.ops.softmax import _softmax_backward
        from liger_kernel.ops.utils import calculate_settings

        return [_softmax_backward(grad, y, *calculate_settings(y.shape[1]), multi_block_launch=False)]


class CrossEntropy(Family):
    name = "cross_entropy"
    bytes_per_element = 2
    liger_max_width = ANY_WIDTH

    def inputs(self, rows: int, width: int) -> list[Tensor]:
        return [randn(rows, width), torch.randint(width, (rows,))]

    def formula(self, logits: Tensor, targets: Tensor) -> list[Tensor]:
        return [F.cross_entropy(wide(logits), targets, reduction="none")]

    def define(self, b: Builder, logits: Handle, targets: Handle) -> list[Handle]:
        ops = b.ops
        x = b.wide(logits)
        largest = ops.max(x, [1])
        total = ops.sum(ops.exp(ops.sub(x, b.per_row(largest))), [1])
        picked = ops.squeeze(ops.take_along_axis(logits, b.per_row(targets), 1), [1])
        return [ops.sub(ops.add(largest, ops.log(total)), b.wide(picked))]

    def liger(self, logits: Tensor, targets: Tensor) -> list[Tensor]:
        # Liger's wrapper reads the targets on the host, which a CUDA graph forbids. This is the launch it makes.
        from liger_kernel.ops.cross_entropy import MAX_FUSED_SIZE, liger_cross_entropy_kernel

        rows, width = logits.shape
        loss = torch.empty(rows, dtype=torch.float32, device=logits.device)
        liger_cross_entropy_kernel[(rows,)](
            X_ptr=logits,
            X_stride=width,
            Y_ptr=targets,
            Y_stride=1,
            weight_ptr=None,
            loss_ptr=loss,
            z_loss_ptr=None,
            loss_stride=1,
            token_accuracy_ptr=None,
            token_accuracy_stride=0,
            predicted_tokens_ptr=None,
            predicted_tokens_stride=0,
            n_cols=width,
            n_non_ignore=rows,
            sum_non_ignore_weight=rows,
            weight_sum=0.0,
            ignore_index=-100,
            lse_square_scale=0.0,
            label_smoothing=0.0,
            reduction="none",
            softcap=None,
            RETURN_Z_LOSS=False,
            RETURN_TOKEN_ACCURACY=False,
            RETURN_PREDICTED_TOKENS=False,
            BLOCK_SIZE=min(MAX_FUSED_SIZE, 1 << (width - 1).bit_length()),
            HAS_WEIGHT=False,
            HAS_SOFTCAPPING=False,
            HAS_GRADIENTS=False,
            num_warps=32,
        )
        return [loss]


class CrossEntropyBackward(Family):
    name = "cross_entropy_bwd"

    def inputs(self, rows: int, width: int) -> list[Tensor]:
        # Peaked rows, or the targets' terms would hide any error in the probabilities.
        logits = randn(rows, width) * 4
        return [logits, torch.randint(width, (rows,)), torch.logsumexp(logits.float(), -1), torch.randn(rows)]

    def formula(self, logits: Tensor, targets: Tensor, log_sum_exp: Tensor, grad: Tensor) -> list[Tensor]:
        probabilities = torch.exp(wide(logits) - log_sum_exp[:, None])
        is_target = torch.arange(logits.shape[1], device=logits.device) == targets[:, None]
        return [((probabilities - is_target.to(probabilities.dtype)) * grad[:, None]).to(logits.dtype)]

    def define(self, b: Builder, logits: Handle, targets: Handle, log_sum_exp: Handle, grad: Handle) -> list[Handle]:
        ops = b.ops
        probabilities = ops.exp(ops.sub(b.wide(logits), b.per_row(log_sum_exp)))
        is_target = ops.eq(b.per_column(ops.iota(logits.size(1), dtype=b.types.Int)), b.per_row(targets))
        return [b.narrow(ops.mul(ops.sub(probabilities, b.wide(is_target)), b.per_row(grad)))]
