"""The paper's masked loss, extended to targets with gaps."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokacore.layout import Layout
from tokatrain.data import Target
from tokatrain.decode import Decoder


class Loss:
    def __init__(self, layout: Layout, device: torch.device) -> None:
        self._decoders = [Decoder(layout.targets[name], device) for name in layout.task.outputs]

    def __call__(self, predictions: list[Tensor], targets: list[Target]) -> Tensor:
        """(output,) sums over windows, which add across the pieces of a batch. `weights` turns them into the loss."""
        return torch.stack([_total(*terms) for terms in zip(self._decoders, predictions, targets, strict=True)])


def _total(decode: Decoder, prediction: Tensor, target: Target) -> Tensor:
    total = (prediction.index_select(0, target.whole) - target.coefficients).square().sum()
    if len(target.partial):
        # The mean squared error over measured values, times all N of them, stands for the sum over coefficients.
        # The transform is orthonormal, so with no gaps the gradient is the same as above.
        error = torch.where(target.measured, decode(prediction.index_select(0, target.partial)) - target.values, 0)
        mean = error.square().sum(dim=(1, 2, 3)) / target.measured.count_nonzero(dim=(1, 2, 3))
        total = total + mean.sum() * math.prod(decode.codec.shape)
    return total / decode.codec.size


def weights(has_target: NDArray[np.bool_], device: torch.device) -> Tensor:
    """(output,): average each output over the windows that have it, then over the outputs that some window has."""
    counts = has_target.sum(axis=0)
    shares = (counts > 0) / np.maximum(counts, 1) / max(1, np.count_nonzero(counts))
    return torch.from_numpy(shares.astype(np.float32)).to(device, non_blocking=True)
