"""What the trainer and the evaluator ask of a model."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tokacore.layout import Layout
from tokatrain.data import Flags, WindowSet
from tokatrain.job import Training
from tokatrain.tables import Numbers


class Model(nn.Module, ABC):
    """Its children are named for the four blocks. Calling it on a batch gives a prediction for each output."""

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
    def errors(self, predictions: list[Tensor], data: WindowSet, windows: Numbers, wanted: Numbers) -> Tensor:
        """(output,) mean squared errors, summed over the (window, output) pairs that are wanted."""

    @abstractmethod
    def signals(self, predictions: list[Tensor], data: WindowSet) -> list[Tensor]:
        """Each output's standardised (window, T, H, W) values."""

    @abstractmethod
    def activations(self, device: torch.device, *, training: bool) -> int:
        """An estimate of the numbers that one window's inputs and activations take."""
