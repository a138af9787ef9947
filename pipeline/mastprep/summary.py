"""What the commands print when they finish."""

import math
from collections import Counter

from tabulate import tabulate

from mastprep.build import Build
from mastprep.clean import disk_bytes
from mastprep.dataset import Dataset
from mastprep.tune import Goals, Tuned
from tokacore.cache import SPLITS
from tokacore.errors import some
from tokacore.store import Store
from tokacore.terminal import readable


def fetch_summary(dataset: Dataset) -> str:
    requests, size, absent = dataset.source.tally()
    lacks = f" The server lacks {absent:,} chunks, as it does those with no data; `fetch --recheck` asks again."
    return f"Fetched {readable(size)} in {requests:,} requests.{lacks * bool(absent)}" if requests else ""


def build_summary(built: Build) -> str:
    cache, dataset, rows, tallies = built.cache, built.dataset, [], {}
    for name, plan in built.requested.items():
        for store in (store for stores in plan.values() for store in stores if store.path not in tallies):
            tallies[store.path] = Counter(Store(cache / store.path).attributes["tally"])
        windows = {split: tallies[stores[-1].path] for split, stores in plan.items()}
        total = sum(windows.values(), Counter[str]())
        kept = [windows[split]["kept"] if split in windows else None for split in SPLITS]
        rows.append([name, *kept, total["no_input"], total["no_target"], total["shots_without_windows"]])
    headers = ["\ntask", "windows:\ntrain", "\nval", "\ntest", "dropped:\nno input", "\nno target", "shots with\nnone"]
    total = sum(tallies.values(), Counter[str]())
    sizes = {path: disk_bytes(cache / path) for path in tallies}
    shots = ", ".join(f"{len(dataset.shots.get(split, ())):,} {split}" for split in SPLITS)
    shots += "".join(f" ({kind})" for kind in ("synthetic", "level2") if total[kind])
    left_out = some(sorted(shot for shots in dataset.left_out.values() for shot in shots))
    lines = [
        tabulate(rows, headers, intfmt=",", missingval="-") + "\n",
        f"Shots: {shots}; {dataset.protocol.name} protocol." + f" Left out: {left_out}." * bool(left_out),
        f"Values: {total['absent_chunks']:,} absent chunks read as fill, {total['absurd']:,} absurd samples left out, "
        f"{total['saturated']:,} coefficients saturated.",
        fetch_summary(dataset),
        f"Stores: {len(built.new)} built ({readable(built.bytes_read)} read, "
        f"{readable(sum(sizes[store.path] for store in built.new))} written), {len(sizes) - len(built.new)} reused; "
        f"{readable(sum(sizes.values()))} for these tasks in {cache}.",
    ]
    return "\n".join(filter(None, lines))


def tuning_summary(results: list[Tuned], goals: Goals) -> str:
    rows = []
    for result in results:
        (task, name), codec = result.key, result.codec
        shape, kept = "x".join(map(str, codec.shape)), codec.summary
        short = result.energy is not None and result.energy < goals.of(task)[0] - 1e-9
        remark = "no data; unchanged" if result.energy is None else "at budget" if short else ""
        compression = math.prod(codec.shape) / codec.size
        rows.append([task or "tokens", name, shape, kept, codec.size, compression, result.energy, result.floor, remark])
    headers = ["use", "signal", "shape", "kept", "K", "compression", "energy", "NRMSE floor", ""]
    return tabulate(rows, headers, floatfmt=["", "", "", "", "", ".1f", ".5f", ".4f", ""], missingval="-")
