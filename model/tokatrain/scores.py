"""TokaMark's scores: from elements to windows, shots, signals and the task."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from tokacore.errors import UserError
from tokacore.terminal import progress
from tokatrain.data import Index, WindowSet
from tokatrain.hardware import Splitter
from tokatrain.predictors import Predictor

STATS = ("NRMSE", "NMAE", "RMSE", "MAE", "nan_fraction")


@dataclass(frozen=True)
class Scores:
    """One predictor on one task. The last axis of each array follows `STATS`."""

    signals: tuple[str, ...]
    shot_id: Index  # of each window
    window_index: Index
    windows: NDArray[np.float64]  # (window, signal, stat)

    def by_shot(self) -> tuple[Index, Index, NDArray[np.float64]]:
        """Shot numbers, their window counts, and (shot, signal, stat): root mean squares of RMSEs, else means."""
        ids, first, counts = np.unique(self.shot_id, return_index=True, return_counts=True)
        power = np.array([2 if "RMSE" in stat else 1 for stat in STATS])
        return ids, counts, (np.add.reduceat(self.windows**power, first) / counts[:, None, None]) ** (1 / power)


@torch.no_grad()
def score(data: WindowSet, predictors: Mapping[str, Predictor], splitter: Splitter) -> dict[str, Scores]:
    """Score every predictor in one pass, so that the truth is gathered once."""
    task = data.layout.task
    sizes = np.array([math.prod(data.layout.targets[name].shape) for name in task.outputs])

    def measure(pieces: list[Index]) -> NDArray[np.float64]:
        sums = torch.empty(len(predictors), len(data), len(task.outputs), 3, device=data.device)
        for windows in progress(f"Scoring {task.name}", len(pieces), "batch", iterable=pieces, leave=False, delay=2):
            predictions = [predict(data, windows) for predict in predictors.values()]
            for output, name in enumerate(task.outputs):
                truth = data.values("output", name, windows)
                count = (truth * 0).add_(1).nan_to_num_(0).sum(dim=(1, 2, 3))  # far quicker than summing booleans
                for total, prediction in zip(sums, predictions, strict=True):
                    error = (prediction[output] - truth).nan_to_num_(0).abs_().flatten(1)
                    absolute = error.sum(dim=1) + 0 * prediction[output].sum()  # a NaN prediction must not hide
                    row = torch.stack([error.square_().sum(dim=1), absolute, count], dim=1)
                    total[windows[0] : windows[-1] + 1, output] = row
        return sums.cpu().numpy().astype(float)

    std = np.array([data.layout.signals[name].std for name in task.outputs])
    scores = {}
    for label, sums in zip(predictors, splitter.run(len(data), measure), strict=True):
        for _, output, _ in np.argwhere(~np.isfinite(sums))[:1]:
            raise UserError(f"task {task.name}: the prediction of {task.outputs[output]} is not finite: train it again")
        squared, absolute, count = np.moveaxis(sums, -1, 0)
        nrmse, nmae = np.sqrt(squared / count), absolute / count
        windows = np.stack([nrmse, nmae, nrmse * std, nmae * std, 1 - count / sizes], axis=-1)
        scores[label] = Scores(task.outputs, data.store["shot"][data.shot], data.store["window_index"], windows)
    return scores
