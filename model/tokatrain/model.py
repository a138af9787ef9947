"""What the trainer and the evaluator ask of a model."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tokacore.layout import Layout
from tokatrain.data import Flags, Index, WindowSet
from tokatrain.job import Training
from tokatrain.loss import masked_error
from tokatrain.tables import Numbers

CALIBRATION_WINDOWS = 1024


def key(name: str) -> str:
    """A signal's name among a module's parts. With a hyphen, it cannot be one of the module's own attributes."""
    return name if "-" in name else f"{name}-"


class Model(nn.Module, ABC):
    """Its children are named for the four blocks. Calling it on a batch gives a prediction for each output."""

    replayable = True  # as a CUDA graph

    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self.layout = layout

    def draw(self, count: int, plan: Training, rng: np.random.Generator) -> Flags:
        """(window, ...) flags of the inputs that a training batch keeps."""
        return np.ones((count, 0), bool)

    @abstractmethod
    def read(self, data: WindowSet, windows: Numbers, keep: Numbers | None = None) -> Any:
        """A batch."""

    @abstractmethod
    def embed(self, batch: Any) -> Any:
        """(window, feature): what all the outputs are made from."""

    @abstractmethod
    def outputs(self, embedding: Any, batch: Any) -> list[Tensor]:
        """In float32, since bfloat16's 8 bits would show in the scores."""

    def forward(self, batch: Any) -> list[Tensor]:
        return self.outputs(self.embed(batch), batch)

    def errors(self, predictions: list[Tensor], data: WindowSet, windows: Numbers, wanted: Numbers) -> Tensor:
        """(output,) mean squared errors, summed over the (window, output) pairs that are wanted."""
        return (self.window_errors(predictions, data, windows) * data.tensor(wanted)).sum(dim=0)

    def window_errors(self, predictions: list[Tensor], data: WindowSet, windows: Numbers) -> Tensor:
        """(window, output) mean squared errors of the measured values."""
        pairs = zip(self.layout.task.outputs, predictions, strict=True)
        return torch.stack([masked_error(values, data.values("output", name, windows)) for name, values in pairs], 1)

    def calibrate(self, data: WindowSet, windows: Index) -> None:
        """Before it learns, measure whatever it needs to know of some training windows."""

    def signals(self, predictions: list[Tensor], data: WindowSet) -> list[Tensor]:
        """Each output's standardised (window, T, H, W) values."""
        return predictions

    @abstractmethod
    def activations(self, device: torch.device, *, training: bool) -> int:
        """An estimate of the numbers that one window's inputs and activations take."""
