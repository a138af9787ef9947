"""Time each command as a user runs it, then each stage through Python, on synthetic archives: `make bench`."""

import argparse
import json
import shutil
import tempfile
import time
from collections import deque
from contextlib import suppress
from itertools import product
from pathlib import Path

import stages
import zarr
from cases import timed
from tabulate import tabulate
from watch import watch

import tokatrain
from tokacore.cache import Manifest
from tokacore.catalogue import protocols, signals
from tokacore.shots import open_shot
from tokacore.store import Store
from tokacore.tasks import tasks

ONE_EPOCH = "--set train.epochs=1 --set train.min_steps=1"
ONE_STEP = f"--tasks 2-1 --models Scratch {ONE_EPOCH} --set train.shots=1 --name one"


def seconds(command: str, folder: Path) -> float:
    return watch(command, folder).seconds


def reading(folder: Path) -> dict[str, float]:
    """Only reading and decompressing the arrays that a build needs, in one process."""
    catalogue, paths, began = signals(protocols()["revised"]), sorted(folder.glob("*.zarr")), time.perf_counter()
    for path in paths:
        with open_shot(path, path.name, catalogue.values()) as shot:
            for signal in catalogue.values():
                shot.read(signal)
    ours, began = time.perf_counter() - began, time.perf_counter()
    arrays = {name.replace("-", "/", 1) for name in catalogue}
    arrays |= {f"{name.split('-')[0]}/{signal.stored.dims[-1]}" for name, signal in catalogue.items()}
    for path in paths:
        group = zarr.open_consolidated(path, mode="r", zarr_format=2)
        for array in arrays:
            with suppress(KeyError):
                group[array][...]
    return {"Only reading, with our reader, s": ours, "Only reading, with zarr, s": time.perf_counter() - began}


def measure(shots: int, folder: Path) -> dict[str, float]:
    figures = {f"`{name} --help`, s": seconds(f"{name} --help", folder) for name in ("mastprep", "tokatrain")}
    figures["`synth`, s"] = seconds(f"mastprep synth shots --shots {shots} --seed 2", folder)
    figures |= reading(folder / "shots")
    for workers in (1, 2):
        shutil.rmtree(folder / "cache", ignore_errors=True)
        command = f"build --tasks all --workers {workers}"
        figures[f"`{command}`, s"] = seconds(f"mastprep {command} --source shots", folder)
    shutil.copytree(folder / "cache", folder / "tuned")
    return figures | {
        "The same `build` again, s": seconds("mastprep build --tasks all", folder),
        "`tune-dct`, with re-encoding, s": seconds("mastprep tune-dct --energy 0.999 --cache tuned", folder),
        "`train` for one step, validated and saved, s": seconds(f"tokatrain train {ONE_STEP}", folder),
        "`evaluate --model mean`, s": seconds("tokatrain evaluate --model mean --out mean", folder),
        **using(folder),
    }


def using(folder: Path) -> dict[str, float]:
    """What is done with a trained model: Base on 2-1, whose test shots `evaluate` goes through."""
    model, shot = "runs/one/Scratch", min(folder.glob("shots/*.zarr"))
    figures = {
        "`evaluate` on 2-1, s": seconds(f"tokatrain evaluate --model {model} --out {model}", folder),
        "`sweep --every 10` on 2-1, s": seconds(f"tokatrain sweep --model {model} --every 10", folder),
        "`report` on 2-1, s": seconds("tokatrain report runs/one", folder),
        "`predict` on 2-1, one shot, s": seconds(f"tokatrain predict {model} {shot}", folder),
        "`inspect --plot`, every signal, s": seconds(f"mastprep inspect --plot {shot.stem}", folder),
    }
    trained = tokatrain.load(folder / model)
    trained.predict(shot)
    figures["`predict` in Python, one shot, ms"] = 1e3 * timed(lambda: trained.predict(shot), 1)
    for task, form in product(("2-1", "4-4"), ("tokens", "native")):
        data = tokatrain.WindowDataset(folder / "cache", task, inputs=form, targets=form)
        epoch = timed(lambda data=data: deque(data.loader(256, shuffle=True), 0), 1)
        figures[f"`WindowDataset`, {task}, {form}, windows/s"] = len(data) / epoch
    return figures


def training(folder: Path) -> list[list[object]]:
    """A first epoch at the papers' batch sizes, with its validation."""
    seconds(f"tokatrain train --models Scratch,CNN {ONE_EPOCH}", folder)
    seconds(f"tokatrain pretrain --models FT-Base {ONE_EPOCH}", folder)
    stores, rows = Manifest.load(folder / "cache").tasks, []
    for task in tasks():
        store, row = Store(folder / "cache" / stores[task]["train"]), [task]
        for model, table in (("FT-Base", "start"), ("Scratch", "start"), ("CNN", "baseline_start")):
            if (log := folder / f"runs/default/{model}/task_{task}/log.jsonl").exists():
                row.append(stages.figure(len(store[table]) / json.loads(log.read_text())["seconds"]))
        rows.append(row)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shots", type=int, nargs="*", default=[10, 100], help="`train` gets the first, Python the last")
    sizes = parser.parse_args().shots
    with tempfile.TemporaryDirectory() as scratch:
        folders = [Path(tempfile.mkdtemp(dir=scratch)) for _ in sizes]
        columns = list(map(measure, sizes, folders))
        rows = [[name, *(column[name] for column in columns)] for name in columns[0]]
        print(tabulate(rows, ["", *(f"{shots} shots" for shots in sizes)], "github", floatfmt=",.1f"), end="\n\n")
        print(tabulate(training(folders[0]), ["`train`, windows/s", "Base", "CNN"], "github"), end="\n\n", flush=True)
        stages.main([str(folders[-1] / "cache")])


if __name__ == "__main__":
    main()
