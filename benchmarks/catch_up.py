"""When one model reaches another's validation score: `catch_up.py CACHE runs/paper/FT-Tiny runs/plus/Plus-Tiny`.

The second must have trained with `train.loss = "score"`, so that its log holds that score for each epoch.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from tabulate import tabulate

from tokatrain.objective import Objective
from tokatrain.plan import open_split
from tokatrain.results import task_folder
from tokatrain.runs import Run, finished_tasks


def log(folder: Path) -> tuple[np.ndarray, np.ndarray]:
    """Seconds since the first step, and the validation loss, after each epoch."""
    epochs = [json.loads(line) for line in (folder / "log.jsonl").read_text().splitlines()]
    return np.cumsum([epoch["seconds"] for epoch in epochs]), np.array([epoch["val_loss"] for epoch in epochs])


def validation_score(cache: Path, folder: Path, run: Run) -> float:
    data, plan = open_split(cache, run, "val", torch.device("cpu")), run.job.train.model_copy(update={"loss": "score"})
    objective, windows = Objective(run.model(folder), data, plan, training=False), np.arange(len(data))
    objective(windows, data.has_target(windows), torch.ones(len(objective.weights)))
    return float(objective.shots.end_epoch().mean())


def main(cache: Path, first: Path, second: Path) -> None:
    rows = []
    for name, run in finished_tasks(first)[1].items():
        folder, (seconds, scores) = task_folder(first, name), log(task_folder(second, name))
        goal = validation_score(cache, folder, run.restored(folder))
        rows.append(
            [name, log(folder)[0][-1], seconds[-1], goal, scores.min(), min(seconds[scores <= goal], default=None)]
        )
    header = ["Task", "First, s", "Second, s", "First's score", "Second's", "Caught up after, s"]
    print(tabulate(rows, header, "github", floatfmt=("", ".0f", ".0f", ".3f", ".3f", ".0f"), missingval="never"))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
