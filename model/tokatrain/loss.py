"""The paper's masked loss, extended to targets with gaps, and the benchmark's score as a loss."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokatrain.coders import Coder
from tokatrain.data import Flags, Target, WindowSet
from tokatrain.pca import PCA
from tokatrain.tables import Numbers

SAMPLES, TARGET_VALUES = 256, 1 << 15  # that `sampled_error` reads of a target


def measured_in(values: Tensor) -> Tensor:
    """0 for NaN and else 1; far quicker than booleans."""
    return (values * 0).add_(1).nan_to_num_(0)


def spaced(count: int, length: int, device: torch.device | None = None) -> Tensor:
    """The middles of `count` equal parts of `length` samples."""
    return length * (2 * torch.arange(count, device=device) + 1) // (2 * count)


def masked_error(prediction: Tensor, values: Tensor) -> Tensor:
    """(B,) mean squared errors over the values of (B, T, H, W) that are not NaN."""
    measured = measured_in(values)
    error = (prediction - values.nan_to_num(0)) * measured
    return error.square().sum(dim=(1, 2, 3)) / measured.sum(dim=(1, 2, 3)).clamp(min=1)


def coefficient_error(coder: Coder, prediction: Tensor, target: Target) -> Tensor:
    """The mean squared error of an output's (B, K) coefficients, summed over the windows."""
    error = torch.where(target.whole[:, None], prediction - target.coefficients, 0).view(-1)
    total = error.dot(error) / prediction.shape[1]
    if target.partial is None or target.values is None:
        return total
    # Encoding a target with gaps would mix measured values with fill, so it is compared in signal space.
    prediction = prediction.index_select(0, target.partial)
    values = coder.decode(prediction)
    if coder.gain:
        return total + coder.gain * masked_error(values, target.values).sum()
    # No gradient passes through this decoder. Filled with the prediction itself, the gaps pull it nowhere.
    goal = coder.encode(torch.where(target.values.isnan(), values, target.values))
    return total + (prediction - goal).square().mean(dim=1).sum()


def sampled_error(coder: Coder, prediction: Tensor, data: WindowSet, name: str, windows: Numbers) -> Tensor:
    """(B,) mean squared errors of (B, K) coefficients in signal space; for a long target, at evenly spaced samples."""
    h, w, t = coder.codec.shape
    # With fewer than two samples for each cosine, the quick ones could pass for slow ones and grow unseen.
    count = min(t, max(2 * coder.times, min(SAMPLES, TARGET_VALUES // (h * w))))
    values = coder.decode_at(prediction, spaced(count, t, prediction.device))
    return masked_error(values, data.picked("output", name, windows, spaced(count, t, data.home)))


def shares(wanted: Flags, weights: NDArray[np.float64]) -> NDArray[np.float32]:
    """(output,): average each output over the windows that have it, then by weight over the outputs that any has."""
    counts = wanted.sum(axis=0)
    present = weights * (counts > 0)
    return np.asarray(present / np.maximum(counts, 1) / (present.sum() or 1), np.float32)


class ShotErrors:
    """Weights under which squared errors have the gradient of the score, a mean over shots of root mean squares.

    The gradient of a root is that of its square over twice the root, and the roots are those of the epoch before.
    """

    def __init__(self, data: WindowSet) -> None:
        counts = np.zeros((len(data.store["shot"]), len(data.layout.targets)), np.float32)
        np.add.at(counts, data.shot, data.has_target(np.arange(len(data))))
        usual = counts.sum(axis=0) / np.count_nonzero(counts, axis=0).clip(1).astype(np.float32)
        self._even = data.tensor(usual / counts.clip(1))  # so that a long shot counts as much as a short one
        codecs = (data.layout.targets[name] for name in data.layout.task.outputs)
        self._bursts = data.tensor(np.array([isinstance(codec, PCA) and codec.bursts for codec in codecs]))
        self.weights = self._even.clone()  # (shot, output)
        self.sums = self._even.new_zeros(*counts.shape, 2)  # of this epoch's squared errors, and their number
        self.batch = torch.zeros_like(self.sums)  # apart, since it may be begun again, and is one process's

    def weighted(self, errors: Tensor, shots: Tensor, wanted: Tensor) -> Tensor:
        """(output,) sums of the wanted (window, output) errors."""
        errors = errors * wanted
        self.batch.index_add_(0, shots, torch.stack([errors.detach(), wanted.float()], dim=2))
        return (errors * self.weights.index_select(0, shots)).sum(dim=0)

    def end_epoch(self) -> Tensor:
        """(output,) scores."""
        squares, counts = self.sums.unbind(2)
        roots, present = (squares / counts.clamp(min=1)).sqrt(), counts > 0
        scores = roots.sum(dim=0) / present.sum(dim=0).clamp(min=1)
        # A fifth of the usual root keeps a shot that is already fitted from taking all the weight.
        medians = roots.masked_fill(~present, torch.nan).nanmedian(dim=0).values.nan_to_num(0)
        usual = torch.where(self._bursts, medians, scores)
        self.weights.copy_(self._even / (torch.where(present, roots.lerp(usual, 0.2), scores) + 1e-3))
        self.sums.zero_()
        return scores
