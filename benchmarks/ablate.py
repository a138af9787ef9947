"""`plus` with one change undone at a time, at equal time: `ablate.py CACHE [SECONDS] [ROW]...`.

The Tiny model trains on one thread, with a schedule that follows its clock, and is scored on validation shots.
"""

import sys
import tempfile
import time
from contextlib import nullcontext
from itertools import count
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

from tokacore.cache import Manifest
from tokatrain.data import WindowSet
from tokatrain.hardware import Splitter, pick_device
from tokatrain.imputer import Imputer
from tokatrain.model import CALIBRATION_WINDOWS
from tokatrain.objective import Batches
from tokatrain.plan import Planner, open_split
from tokatrain.predictors import trained
from tokatrain.readout import Readout
from tokatrain.recipe import load_recipe
from tokatrain.recode import fitted
from tokatrain.scores import score
from tokatrain.streams import Conditioner
from tokatrain.train import Learner, schedule

TASKS = ("1-1", "2-1", "3-1", "4-1")
_clock, _readout = WindowSet.clock, Readout.forward


def _clock_times(cut: int, offsets: int):
    return patch.object(WindowSet, "clock", lambda *a: tuple(map(torch.mul, _clock(*a), (cut, offsets))))


# Settings, and a patch for what no recipe can turn off.
ROWS = {
    "plus": ((), None),
    "seed 1": (("seed=1",), None),
    "paper": (("run.models=Scratch-Tiny", "train.min_steps=64", "model.attention_dropout=0"), None),
    "dct3d": ((), patch("tokatrain.plan.recoded", lambda layout, codecs: layout)),
    "no gate": ((), patch.object(Readout, "forward", lambda self, latent, last: _readout(self, latent, None))),
    "no imputing": ((), patch.object(Imputer, "forward", lambda self, values, dead: values)),
    "no offsets": ((), _clock_times(1, 0)),
    "no time": ((), _clock_times(0, 1)),
    "no conditioning": ((), patch.object(Conditioner, "forward", lambda self, values: values.nan_to_num(0))),
    "no shift": (("train.shift=false",), None),
    "squared loss": (("train.shift=false", "train.loss=squared"), None),
    "stored tokens": (("train.shift=false", "model.spans=[]"), None),
    "full layers": (("model.bottleneck=false",), None),
}


def validation_score(cache: Path, task: str, settings: tuple[str, ...], seconds: float, scratch: Path) -> float:
    manifest, cpu = Manifest.load(cache), pick_device("cpu")
    recipe = load_recipe("plus", ("run.models=Plus-Tiny", *settings), manifest=manifest)
    (item,) = Planner(cache, manifest, recipe, scratch / "run").items([task])
    run, plan = item.run, item.run.job.train
    run = run.model_copy(update={"layout": fitted(run.layout, run.job, open_split(cache, run, "train", cpu), scratch)})
    data, held_out = (open_split(cache, run, split, cpu) for split in ("train", "val"))
    torch.manual_seed(run.job.seed)
    model, batches, rng = run.new_model(), Batches(data, run.job), np.random.default_rng(run.job.seed)
    model.calibrate(data, batches.sample(CALIBRATION_WINDOWS))
    learner, began = Learner(model, data, plan.phases[0], plan), time.process_time()
    for epoch in count():
        if plan.shift:
            data.shift(rng)
        for windows in batches.of(epoch):
            if (share := (time.process_time() - began) / seconds) >= 1:
                outputs, splitter = run.layout.task.outputs, Splitter.fitting(held_out, model, training=False)
                predictors = {"": trained(model, plan.precision, cpu)}
                scores = score(held_out, predictors, splitter, outputs, held_out.having(outputs))
                return float(scores[""].by_shot()[2][..., 0].mean())
            learner.objective.step(windows, rng)
            learner.update(batches.rate_scale * schedule(int(1000 * share), 1000, plan))
        if learner.objective.shots:
            learner.objective.shots.end_epoch()


def main(cache: str, seconds: str = "30", *rows: str) -> None:
    torch.set_num_threads(1)
    print("| |", " | ".join(TASKS), "| Mean |\n" + "|---" * (len(TASKS) + 2) + "|")
    with tempfile.TemporaryDirectory() as scratch:
        for row in rows or ROWS:
            settings, change = ROWS[row]
            with change or nullcontext():
                scores = [validation_score(Path(cache), t, settings, float(seconds), Path(scratch)) for t in TASKS]
            print(f"| {row} |", " | ".join(f"{x:.3f}" for x in (*scores, np.mean(scores))), "|", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
