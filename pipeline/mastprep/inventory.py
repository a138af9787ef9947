"""What a cache holds: `mastprep inspect`."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from tabulate import tabulate

from mastprep.clean import disk_bytes, unused
from mastprep.failures import failed_shots
from tokacore.cache import SPLITS, Manifest
from tokacore.catalogue import Signal
from tokacore.errors import UserError, some
from tokacore.integrity import with_sources
from tokacore.layout import Layout
from tokacore.store import Store
from tokacore.terminal import readable


def inventory(cache: Path) -> dict[str, Any]:
    """Plain data, from the stores' metadata and smallest tables."""
    manifest = Manifest.load(cache)
    if not manifest.remembered:
        raise UserError(f"{cache} holds nothing yet: run `mastprep build`, or pass another --cache")
    windows = [path for stores in manifest.tasks.values() for path in stores.values()]
    stores = {path: Store(cache / path) for path in with_sources(cache, windows)}
    sizes = {path: disk_bytes(cache / path) for path in stores}
    splits = {stores[path].attributes["split"]: stores[path] for path in windows}
    tasks, codecs = {}, dict[str, object]()
    for name, paths in manifest.tasks.items():
        layout = Layout.parse(stores[next(iter(paths.values()))].attributes["layout"], name)
        counts = {split: np.diff(stores[path].offsets("cut")) for split, path in paths.items()}
        codecs |= {signal: {"kept": codec.summary, "size": codec.size} for signal, codec in layout.tokens.items()}
        tasks[name] = {
            "windows": {split: int(count.sum()) for split, count in counts.items()},
            "shots_with_windows": {split: int(np.count_nonzero(count)) for split, count in counts.items()},
            "tokens_a_window": layout.slot_count,
            "targets": {
                signal: {"kept": codec.summary, "size": codec.size} for signal, codec in layout.targets.items()
            },
            "own_bytes": sum(sizes[path] for path in paths.values()),
            "bytes": sum(sizes[path] for path in with_sources(cache, paths.values())),
        }
    timelines: dict[str, list[Store]] = {}
    for store in stores.values():
        if store.attributes["kind"] == "timeline":
            timelines.setdefault(store.attributes["signal"]["name"], []).append(store)
    return {
        "settings": manifest.settings or manifest.pending,
        "unbuilt_settings": {
            key: value for key, value in manifest.pending.items() if manifest.settings.get(key) != value
        }
        if manifest.settings
        else {},
        "caveats": list(manifest.caveats),
        "shots": {split: len(splits[split]["shot"]) for split in SPLITS if split in splits},
        **{kind: sum(s.attributes["tally"].get(kind, 0) for s in splits.values()) for kind in ("synthetic", "level2")},
        "left_out": sorted(shot for store in splits.values() for shot in store.attributes["left_out"]),
        "failed": failed_shots(cache),
        "tasks": tasks,
        "signals": {name: _signal(own) | {"token": codecs.get(name)} for name, own in sorted(timelines.items())},
        "saturated_coefficients": sum(store.attributes["tally"].get("saturated", 0) for store in stores.values()),
        "bytes": {
            "stores": sum(sizes.values()),
            "unused": sum(map(disk_bytes, unused(cache))) if manifest.tasks else disk_bytes(cache / "parts"),
            "mirror": disk_bytes(cache / "mirror"),
        },
        "files": sum(len(files) for _, _, files in os.walk(cache)),
    }


def _signal(stores: list[Store]) -> dict[str, Any]:
    signal = Signal.parse(stores[0].attributes["signal"], stores[0].path)
    shots, measured, extremes = (
        np.concatenate([s[table] for s in stores]) for table in ("shot", "measured", "extremes")
    )
    samples = np.concatenate([np.diff(store.offsets("values")) for store in stores])
    present = measured > 0
    found: dict[str, Any] = {
        "units": signal.units,
        "shots": int(present.sum()),
        "shot_share": float(present.mean()),
        "measured_share": float(measured.sum() / max(1, samples[present].sum() * signal.shape[0] * signal.shape[1])),
    }
    for column, (name, pick) in enumerate((("min", np.nanargmin), ("max", np.nanargmax))):
        row = pick(extremes[:, column]) if present.any() else None
        found[name] = None if row is None else float(extremes[row, column]) * signal.std + signal.mean
        found[f"{name}_shot"] = None if row is None else int(shots[row])
    return found | {key: sum(s.attributes["tally"].get(key, 0) for s in stores) for key in ("absurd", "absent_chunks")}


def describe(held: dict[str, Any]) -> str:
    settings, sizes = held["settings"], held["bytes"]
    kinds = "".join(f"; {held[kind]:,} {kind}" for kind in ("synthetic", "level2") if held[kind])
    facts = {
        "Source": settings["source"],
        "Settings": "; ".join(f"{key} {settings[key]:.60}" for key in ("protocol", "split", "shots", "codecs")),
        "Not built yet": "; ".join(f"{key} {value!s:.200}" for key, value in held["unbuilt_settings"].items()),
        "Shots": ", ".join(f"{count:,} {split}" for split, count in held["shots"].items()) + kinds,
        "Left out": some(held["left_out"], 20),
        "Failed": some(held["failed"], 20),
        "Caveats": "; ".join(held["caveats"]),
        "Saturated": f"{held['saturated_coefficients']:,} coefficients" * bool(held["saturated_coefficients"]),
        "Disk": f"{', '.join(f'{kind} {readable(size)}' for kind, size in sizes.items())}; {held['files']:,} files",
    }
    text = tabulate([(f"{key}:", value) for key, value in facts.items() if value], tablefmt="plain")
    if not held["tasks"]:
        return f"{text}\n\nNo task is built."
    tasks = [
        [
            name,
            *(task[key].get(split) for key in ("windows", "shots_with_windows") for split in SPLITS),
            task["tokens_a_window"],
            sum(codec["size"] for codec in task["targets"].values()),
            readable(task["own_bytes"]),
            readable(task["bytes"]),
        ]
        for name, task in held["tasks"].items()
    ]
    by_task = [
        "\ntask",
        "windows:\ntrain",
        "\nval",
        "\ntest",
        "in shots:\ntrain",
        "\nval",
        "\ntest",
        "tokens a\nwindow",
    ]
    by_task += ["target\ncoefficients", "own\nsize", "with what\nit shares"]
    columns = ("shot_share", "measured_share", "min", "min_shot", "max", "max_shot", "units", "absurd", "absent_chunks")
    signals = [
        [name, *(signal[key] for key in columns), signal["token"] and signal["token"]["kept"]]
        for name, signal in held["signals"].items()
    ]
    by_signal = ["\nsignal", "in\nshots", "measured\nthere", "\nmin", "in\nshot", "\nmax", "in\nshot", "\nunits"]
    by_signal += ["absurd\nsamples", "absent\nchunks", "token\nkeeps"]
    return "\n\n".join(
        [
            text,
            tabulate(tasks, by_task, intfmt=",", missingval="-"),
            tabulate(signals, by_signal, floatfmt=["", ".0%", ".0%", ".3g", "", ".3g"], missingval="-"),
        ]
    )
