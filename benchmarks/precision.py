"""Whether bfloat16 costs accuracy: test NRMSE beside float32's, over three seeds, on synthetic shots."""

import statistics
import tempfile
from pathlib import Path

from tabulate import tabulate
from watch import watch

from tokatrain.results import Result, task_folder

TASKS = ("1-3", "2-1", "3-1")
SEEDS = (1, 2, 3)
PRECISIONS = ("float32", "bfloat16")


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder, scores = Path(scratch), {}
        watch("mastprep synth shots --shots 40 --seed 5", folder)
        watch(f"mastprep build --tasks {','.join(TASKS)} --source shots", folder)
        for precision in PRECISIONS:
            for seed in SEEDS:
                options = f"--set train.epochs=6 --set train.precision={precision} --set seed={seed}"
                watch(f"tokatrain run --models Scratch-Tiny {options} --name {precision}-{seed}", folder)
                for task in TASKS:
                    result = Result.load(task_folder(folder / f"runs/{precision}-{seed}/Scratch-Tiny", task))
                    scores.setdefault((task, precision), []).append(result.task.means[0])
    cells = {key: f"{statistics.mean(own):.3f} ({min(own):.3f} to {max(own):.3f})" for key, own in scores.items()}
    print(tabulate([[task, *(cells[task, p] for p in PRECISIONS)] for task in TASKS], ["Task", *PRECISIONS], "github"))


if __name__ == "__main__":
    main()
