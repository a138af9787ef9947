"""The paper's masked loss, extended to targets with gaps."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokatrain.coders import Coder
from tokatrain.data import Flags, Target


def masked_error(prediction: Tensor, values: Tensor) -> Tensor:
    """(B,) mean squared errors over the values of (B, T, H, W) that are not NaN."""
    measured = (values * 0).add_(1).nan_to_num_(0)  # far quicker than booleans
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


def shares(wanted: Flags, weights: NDArray[np.float64]) -> NDArray[np.float32]:
    """(output,): average each output over the windows that have it, then by weight over the outputs that any has."""
    counts = wanted.sum(axis=0)
    present = weights * (counts > 0)
    return np.asarray(present / np.maximum(counts, 1) / (present.sum() or 1), np.float32)
