"""How time and memory grow with the shots: 50 and 500 synthetic ones of full size, and 11,573 small ones in tars."""

import argparse
import io
import json
import shutil
import tarfile
import tempfile
from pathlib import Path

import xarray as xr
from tabulate import tabulate
from watch import watch

from mastprep.splits import ARCHIVE_SHOTS
from mastprep.synth.archive import make_shot

LARGE = ("cc_field", "omv_voltage", "saddle_voltage", "horizontal_cam", "dalpha", "psi")
TRAINING = "--recipe demo --models FT-Tiny --tasks 2-1 --set train.epochs=1 --set pretrain.epochs=1"
TRAINING += " --set train.min_steps=1 --set pretrain.min_steps=1 --set pretrain.shots=30"


def small_archive(folder: Path, numbers: list[int]) -> None:
    """As the bulk download is packed. Eight shots of 0.27 s without their largest signals stand for all."""
    zips = []
    for number in range(8):
        groups = {"/": xr.Dataset(attrs={"synthetic": True})}
        for name, node in make_shot(number, 0).children.items():
            kept = node.to_dataset()[[array for array in node.data_vars if not any(part in array for part in LARGE)]]
            if kept:
                groups[name] = kept.sel(time=slice(0, 0.27))
        xr.DataTree.from_dict(groups).to_zarr(folder / "one.zarr", mode="w", zarr_format=2)
        zips.append(Path(shutil.make_archive(folder / "one", "zip", folder, "one.zarr")).read_bytes())
    (folder / "shots").mkdir()
    for batch, first in enumerate(range(0, len(numbers), 200)):
        with tarfile.open(folder / f"shots/batch_{batch:05}.tar", "w") as tar:
            for number in numbers[first : first + 200]:
                member = tarfile.TarInfo(f"{number}.zarr.zip")
                member.size = len(zips[number % 8])
                tar.addfile(member, io.BytesIO(zips[number % 8]))


def measure(folder: Path, options: str) -> dict[str, float]:
    build = watch(f"mastprep build --tasks all {options}", folder)
    held = json.loads(watch("mastprep inspect --json", folder).output)
    training = watch(f"tokatrain train {TRAINING}", folder, before="ulimit -n 256")
    scoring = watch("tokatrain evaluate --model runs/demo --out scores", folder, before="ulimit -n 256")
    return {
        "Shots": sum(held["shots"].values()),
        "`build --tasks all`, s": build.seconds,
        "Its command, MB": build.memory,
        "Its largest worker, MB": build.worker,
        "Stores, MB": held["bytes"]["stores"] / 1e6,
        "Files": held["files"],
        "The same `build` again, s": watch("mastprep build --tasks all", folder).seconds,
        "`verify`, s": watch("mastprep verify", folder, may_fail=True).seconds,
        "Pretraining and 2-1, an epoch each, s": training.seconds,
        "Training, MB": training.memory,
        "Training, open files": training.files,
        "Evaluating 2-1, MB": scoring.memory,
        "Evaluating the mean on all tasks, MB": watch("tokatrain evaluate --model mean --out mean", folder).memory,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", default=["50", "500", "small"], help="counts of shots, or `small`")
    parser.add_argument("--folder", type=Path, help="work here, and keep it; it takes 30 GB")
    arguments, columns = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as scratch:
        root = arguments.folder or Path(scratch)
        for size in arguments.sizes:
            for old in ("cache", "runs"):
                shutil.rmtree(root / size / old, ignore_errors=True)
            (folder := root / size).mkdir(parents=True, exist_ok=True)
            if size != "small":
                watch(f"mastprep synth shots --shots {size} --seed 4", folder)
            elif not (folder / "shots").exists():
                small_archive(folder, list(range(11766, 11766 + ARCHIVE_SHOTS)))
            columns[size] = measure(folder, "--source shots --split random")
    rows = [[name, *(column[name] for column in columns.values())] for name in columns[arguments.sizes[0]]]
    print(tabulate(rows, ["", *columns], "github", floatfmt=",.1f"))


if __name__ == "__main__":
    main()
