"""TokaMark's scores of each window."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from tokacore.errors import UserError
from tokacore.terminal import progress
from tokatrain import team
from tokatrain.data import Index, WindowSet
from tokatrain.hardware import Splitter
from tokatrain.predictors import Predictor
from tokatrain.results import Scores


@torch.no_grad()
def score(
    data: WindowSet, predictors: Mapping[str, Predictor], splitter: Splitter, outputs: Sequence[str], windows: Index
) -> dict[str, Scores]:
    """Score every predictor in one pass, so that the truth is gathered once. Each window goes to one process."""
    task = data.layout.task
    mine = np.array_split(np.arange(len(windows)), team.size())[team.rank()]

    def measure(pieces: list[Index]) -> Tensor:
        sums = torch.zeros(len(predictors), len(windows), len(outputs), 3, device=data.device)
        pieces = [mine[piece] for piece in pieces if len(piece)]
        for rows in progress(f"Scoring {task.name}", len(pieces), "batch", iterable=pieces, leave=False, delay=2):
            predictions = [predict(data, windows[rows]) for predict in predictors.values()]
            for column, name in enumerate(outputs):
                truth, output = data.values("output", name, windows[rows]), task.outputs.index(name)
                count = (truth * 0).add_(1).nan_to_num_(0).sum(dim=(1, 2, 3))  # far quicker than summing booleans
                for total, prediction in zip(sums, predictions, strict=True):
                    error = (prediction[output] - truth).nan_to_num_(0).abs_()
                    absolute = error.sum(dim=(1, 2, 3)) + 0 * prediction[output].sum()  # a NaN must not hide
                    row = torch.stack([error.square_().sum(dim=(1, 2, 3)), absolute, count], dim=1)
                    total[rows[0] : rows[-1] + 1, column] = row
        return sums

    std = np.array([data.layout.signals[name].std for name in outputs])
    sizes = np.array([math.prod(data.layout.targets[name].shape) for name in outputs])
    shots, indices = data.store["shot"][data.shot[windows]], data.store["window_index"][windows]
    scores = {}
    for label, sums in zip(
        predictors, team.total(splitter.run(len(mine), measure)).cpu().double().numpy(), strict=True
    ):
        for _, column, _ in np.argwhere(~np.isfinite(sums))[:1]:
            raise UserError(f"task {task.name}: the prediction of {outputs[column]} is not finite: train it again")
        squared, absolute, count = np.moveaxis(sums, -1, 0)
        nrmse, nmae = np.sqrt(squared / count), absolute / count
        stats = np.stack([nrmse, nmae, nrmse * std, nmae * std, 1 - count / sizes], axis=-1)
        scores[label] = Scores(tuple(outputs), shots, indices, stats)
    return scores
