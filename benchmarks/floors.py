"""What the codecs alone cost on measured shots, each left out of the fit in turn: `floors.py FOLDER`.

FOLDER holds a few shots. A task is scored on those of its outputs that the shots have.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from tabulate import tabulate

from tokacore.cache import Manifest
from tokacore.files import CONFIGS, read_toml
from tokacore.tasks import select
from tokatrain.data import WindowSet
from tokatrain.hardware import Splitter
from tokatrain.predictors import floor
from tokatrain.recipe import load_recipe
from tokatrain.recode import fitted, recoded
from tokatrain.scores import score

CPU = torch.device("cpu")
TASKS = select("group1,group2")


def floors(cache: Path, task: str) -> list[float]:
    """With the cache's codecs, then with those of `plus`. Validation windows, unlike test ones, may lack outputs."""
    stores, job = Manifest.load(cache).tasks[task], load_recipe("plus").job("Plus", task)
    train, found = WindowSet(cache, stores["train"], CPU), []
    for layout in (train.stored, fitted(recoded(train.stored, job.codecs), job, train, cache / "fits")):
        data = WindowSet(cache, stores["val"], CPU, layout=layout)
        outputs = [name for name in layout.task.outputs if len(data.having([name]))]
        scores = score(data, {"": floor}, Splitter.fitting(data, None, training=False), outputs, data.having(outputs))
        found.append(float(scores[""].by_shot()[2][..., 0].mean()))
    return found


def main(source: Path) -> None:
    shots, results = sorted(path.name.partition(".")[0] for path in source.glob("*.zarr*")), []
    for left_out in shots:
        with tempfile.TemporaryDirectory() as folder:
            split, cache = Path(folder, "split.csv"), Path(folder, "cache")
            split.write_text("shot_id,split\n" + "".join(f"{s},{'val' if s == left_out else 'train'}\n" for s in shots))
            options = ["--tasks", ",".join(TASKS), "--source", source, "--split", split, "--cache", cache]
            subprocess.run([sys.executable, "-m", "mastprep", "build", *options], check=True, capture_output=True)
            results.append([floors(cache, task) for task in TASKS])
    published = read_toml(CONFIGS / "scores/revised.toml")["tables"][0]["rows"]
    rows = [
        [task, min(published[task]) / 4, own[:, 0].mean(), *own[:, 1]]
        for task, own in zip(TASKS, np.swapaxes(results, 0, 1), strict=True)
    ]
    header = ["Task", "A quarter of the best published", "Shipped DCT3D, mean", *(f"PCA, {shot}" for shot in shots)]
    print(tabulate(rows, header, "github", floatfmt=".4f"))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
