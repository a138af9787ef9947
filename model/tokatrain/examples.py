"""What a model predicts over its best, median and worst shots, for a report to draw."""

import math

import numpy as np
import torch

from tokacore.pairs import Pair
from tokacore.windows import TEST_STRIDE
from tokatrain.data import Index, WindowSet
from tokatrain.hardware import Splitter
from tokatrain.predictors import Predictor
from tokatrain.results import Scores


@torch.no_grad()
def examples(
    data: WindowSet, predict: Predictor, splitter: Splitter, windows: Index, scores: Scores
) -> dict[str, dict[str, Pair]]:
    """By a title for each shot, and by signal. The windows are laid end to end."""
    ids, _, stats = scores.by_shot()
    nrmse, task, found = stats[..., 0].mean(axis=1), data.layout.task, {}
    order = np.argsort(nrmse, kind="stable")
    ranks = {order[len(order) // 2]: "Median", order[-1]: "Worst", order[0]: "Best" if len(ids) > 1 else "Only"}
    for row in sorted(ranks, key=nrmse.__getitem__):
        chosen, free = [], -math.inf
        for window in (own := windows[scores.shot_id == ids[row]]):
            if (cut := data.store["cut"][window]) > free or window == own[-1]:  # the end is often the hard part
                chosen.append(window)
                free = cut + task.output_length - TEST_STRIDE / 2
        some, pairs = np.array(chosen), {}
        pieces = [predict(data, piece) for piece in np.array_split(some, math.ceil(len(some) / splitter.most))]
        for name in scores.signals:
            true, other = data.values("output", name, some), torch.cat([p[task.outputs.index(name)] for p in pieces])
            arrays = (tensor.numpy(force=True) for tensor in (true, other))
            pairs[name] = Pair.of(data.layout.signals[name], data.times(name, some), *arrays)
        found[f"{ranks[row]} shot, {ids[row]}: NRMSE {nrmse[row]:.3f}"] = pairs
    return found
