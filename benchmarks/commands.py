"""Time each command as a user runs it, on synthetic archives of several sizes: `make bench`."""

import argparse
import json
import tempfile
from pathlib import Path

from tabulate import tabulate
from watch import watch

from tokacore.cache import Manifest
from tokacore.store import Store

TRAINED = ("1-1", "2-3", "3-2", "4-4")


def seconds(command: str, folder: Path) -> float:
    return watch(command, folder).seconds


def measure(shots: int, folder: Path, train: bool) -> dict[str, float]:
    cache = folder / "cache"
    figures = {
        "`mastprep --help`, s": seconds("mastprep --help", folder),
        "`synth`, s": seconds(f"mastprep synth shots --shots {shots} --seed 2", folder),
        "`build --tasks all`, s": seconds("mastprep build --tasks all --source shots", folder),
        "Stores, MB a shot": sum(file.stat().st_size for file in cache.glob("stores/**/c.*")) / shots / 1e6,
        "The same `build` again, s": seconds("mastprep build --tasks all", folder),
        "`evaluate --model mean`, s": seconds("tokatrain evaluate --model mean --out mean", folder),
    }
    for task in TRAINED if train else ():
        options = "--models Scratch,CNN --set train.epochs=1 --set train.min_steps=1"
        seconds(f"tokatrain train --tasks {task} {options}", folder)
        store = Store(cache / Manifest.load(cache).tasks[task]["train"])
        for name, model, table in (("Base", "Scratch", "start"), ("the CNN", "CNN", "baseline_start")):
            epoch = json.loads((folder / f"runs/default/{model}/task_{task}/log.jsonl").read_text())
            figures[f"Training {name} on {task}, windows/s"] = len(store[table]) / epoch["seconds"]
    figures["`tune-dct`, with re-encoding, s"] = seconds("mastprep tune-dct --energy 0.999", folder)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shots", type=int, nargs="*", default=[20, 200], help="training is timed on the first")
    sizes, columns = parser.parse_args().shots, []
    for shots in sizes:
        with tempfile.TemporaryDirectory() as folder:
            columns.append(measure(shots, Path(folder), train=not columns))
    rows = [[name, *(column.get(name) for column in columns)] for name in columns[0]]
    print(tabulate(rows, ["", *(f"{shots} shots" for shots in sizes)], "github", floatfmt=",.1f"))


if __name__ == "__main__":
    main()
