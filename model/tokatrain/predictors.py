"""What gets scored: a trained model, and the benchmark's two reference predictors."""

from collections.abc import Callable

import torch
from torch import Tensor

from tokacore.tasks import Task
from tokatrain.data import Index, WindowSet
from tokatrain.decode import Decoder
from tokatrain.hardware import autocast
from tokatrain.mmt import MMT

# Given windows, returns each output's standardised prediction, broadcastable to (window, T, H, W).
Predictor = Callable[[WindowSet, Index], list[Tensor]]


def mean(data: WindowSet, windows: Index) -> list[Tensor]:
    """The published mean, which is zero once standardised."""
    return [torch.zeros((), device=data.device) for _ in data.layout.task.outputs]


def persistence(data: WindowSet, windows: Index) -> list[Tensor]:
    """Each channel's last measured value in the input window, else the mean."""
    predictions = []
    for name in data.layout.task.outputs:
        values = data.values("input", name, windows)
        steps = torch.arange(values.shape[1], dtype=values.dtype, device=data.device)[:, None, None]
        last = (values * 0).add_(steps).nan_to_num_(0).amax(dim=1, keepdim=True)  # each sample's step, or 0 for NaN
        predictions.append(values.gather(1, last.long()).nan_to_num_(0))
    return predictions


def references(task: Task) -> dict[str, Predictor]:
    """Persistence applies only where every output is an input."""
    return {"mean": mean} | ({"persistence": persistence} if set(task.outputs) <= set(task.inputs) else {})


def trained(model: MMT, precision: str, data: WindowSet) -> Predictor:
    decoders = [Decoder(data.layout.targets[name], data.device) for name in data.layout.task.outputs]
    model.to(data.device)

    def predict(data: WindowSet, windows: Index) -> list[Tensor]:
        with autocast(data.device, precision):
            coefficients = model(data.inputs(windows))
        return [decode(tokens) for decode, tokens in zip(decoders, coefficients, strict=True)]

    return predict
