"""TokaMark's scores of each window."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from tokacore.errors import UserError
from tokacore.layout import Layout
from tokacore.prepare import Floats
from tokacore.terminal import progress
from tokacore.windows import leads
from tokatrain import team
from tokatrain.data import Index, WindowSet
from tokatrain.hardware import Splitter
from tokatrain.loss import measured_in
from tokatrain.predictors import Predictor
from tokatrain.results import Horizon, Scores

HORIZON_POINTS = 25


@torch.no_grad()
def score(
    data: WindowSet, predictors: Mapping[str, Predictor], splitter: Splitter, outputs: Sequence[str], windows: Index
) -> dict[str, Scores]:
    """Score every predictor in one pass, so that the truth is gathered once. Each window goes to one process."""
    task = data.layout.task
    mine = np.array_split(np.arange(len(windows)), team.size())[team.rank()]

    # Each output's squared errors under each predictor and, last, its counts: (predictor + 1, T, H, W).
    shapes = [(len(predictors) + 1, *np.roll(data.layout.targets[name].shape, 1)) for name in outputs]

    def measure(pieces: list[Index]) -> tuple[Tensor, list[Tensor]]:
        pooled = [torch.zeros(shape, device=data.device) for shape in shapes]
        sums = torch.zeros(len(predictors), len(windows), len(outputs), 3, device=data.device)
        pieces = [mine[piece] for piece in pieces if len(piece)]
        for rows in progress(f"Scoring {task.name}", len(pieces), "batch", iterable=pieces, leave=False, delay=2):
            predictions = [predict(data, windows[rows]) for predict in predictors.values()]
            for column, name in enumerate(outputs):
                truth, output = data.values("output", name, windows[rows]), task.outputs.index(name)
                measured = measured_in(truth)
                count = measured.sum(dim=(1, 2, 3))
                pooled[column][-1] += measured.sum(dim=0)
                for total, squares, prediction in zip(sums, pooled[column], predictions, strict=False):
                    error = (prediction[output] - truth).nan_to_num_(0).abs_()
                    absolute = error.sum(dim=(1, 2, 3)) + 0 * prediction[output].sum()  # a NaN must not hide
                    row = torch.stack([error.square_().sum(dim=(1, 2, 3)), absolute, count], dim=1)
                    total[rows[0] : rows[-1] + 1, column] = row
                    squares += error.sum(dim=0)
        return sums, [values.sum(dim=(2, 3)) for values in pooled]

    std = np.array([data.layout.signals[name].std for name in outputs])
    sizes = np.array([math.prod(data.layout.targets[name].shape) for name in outputs])
    shots, indices = data.store["shot"][data.shot[windows]], data.store["window_index"][windows]
    scores = {}
    totals, pooled = splitter.run(len(mine), measure)
    by_lead = [team.total(values).numpy(force=True) for values in pooled]
    for number, (label, sums) in enumerate(zip(predictors, team.total(totals).cpu().double().numpy(), strict=True)):
        for _, column, _ in np.argwhere(~np.isfinite(sums))[:1]:
            raise UserError(f"task {task.name}: the prediction of {outputs[column]} by {label} is not finite")
        squared, absolute, count = np.moveaxis(sums, -1, 0)
        nrmse, nmae = np.sqrt(squared / count), absolute / count
        stats = np.stack([nrmse, nmae, nrmse * std, nmae * std, 1 - count / sizes], axis=-1)
        horizons = [_horizon(data.layout, n, of[number], of[-1]) for n, of in zip(outputs, by_lead, strict=True)]
        scores[label] = Scores(tuple(outputs), shots, indices, stats, horizons)
    return scores


def _horizon(layout: Layout, name: str, squares: Floats, counts: Floats) -> Horizon:
    seconds = leads(layout.task, layout.protocol, layout.signals[name])
    bins = np.array_split(np.arange(len(seconds)), min(len(seconds), HORIZON_POINTS))
    return [(seconds[at].mean(), math.sqrt(squares[at].sum() / counts[at].sum())) for at in bins if counts[at].any()]
