"""What gets scored: a trained model, the benchmark's two reference predictors, and the codecs' floor."""

from collections.abc import Callable

import torch
from torch import Tensor

from tokacore.tasks import Task
from tokatrain.data import Index, WindowSet
from tokatrain.hardware import autocast
from tokatrain.model import Model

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


def floor(data: WindowSet, windows: Index) -> list[Tensor]:
    """The truth, encoded and decoded."""
    truths = (data.values("output", name, windows).nan_to_num_(0) for name in data.layout.task.outputs)
    return [coder.decode(coder.encode(truth)) for coder, truth in zip(data.coders, truths, strict=True)]


def references(task: Task) -> dict[str, Predictor]:
    """Persistence applies only where every output is an input."""
    applies = set(task.outputs) <= set(task.inputs)
    return {"mean": mean} | ({"persistence": persistence} if applies else {}) | {"floor": floor}


def trained(model: Model, precision: str, device: torch.device) -> Predictor:
    model.to(device).eval()

    def predict(data: WindowSet, windows: Index) -> list[Tensor]:
        batch = model.read(data, windows)
        with autocast(device, precision):
            predictions = model(batch)
        return model.signals(predictions, data)

    return predict
