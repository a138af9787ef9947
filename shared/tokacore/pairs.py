"""A signal over one shot beside a prediction or a reconstruction of it, thinned to what a figure can show."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open
from safetensors.numpy import save

from tokacore.catalogue import Signal
from tokacore.files import atomic
from tokacore.prepare import Floats

MOST_VALUES = 40_000
FEWEST_SAMPLES = 12
_ARRAYS = ("time", "piece", "true", "other")


@dataclass(frozen=True)
class Pair:
    signal: Signal
    time: Floats  # (sample,) seconds
    piece: NDArray[np.int64]  # (sample,) the window or chunk of each; a line is broken between them
    true: NDArray[np.float32]  # (sample, H, W) in physical units, NaN where unmeasured
    other: NDArray[np.float32]  # the same

    @classmethod
    def of(cls, signal: Signal, time: Floats, true: NDArray[Any], other: NDArray[Any]) -> Self:
        """From (piece, T) times and standardised (piece, T, H, W) values. A map keeps each piece's last."""
        if signal.stored.grid or signal.steps.points or (signal.modality == "video" and not signal.steps.frame):
            time, true, other = (values[:, -1:] for values in (time, true, other))  # drawn at a few moments only
        step = math.ceil(time.size / max(FEWEST_SAMPLES, MOST_VALUES // math.prod(signal.shape)))
        piece, sample = np.divmod(np.arange(0, time.size, max(1, step)), time.shape[1])
        true, other = (
            (values[piece, sample] * signal.std + signal.mean).astype(np.float32) for values in (true, other)
        )
        return cls(signal, time[piece, sample], piece, true, np.where(np.isnan(true), np.nan, other))


def save_pairs(path: Path, shots: dict[str, dict[str, Pair]]) -> None:
    """By title, and by signal."""
    pairs = [(title, pair) for title, own in shots.items() for pair in own.values()]
    arrays = {f"{i}/{key}": np.ascontiguousarray(getattr(p, key)) for i, (_, p) in enumerate(pairs) for key in _ARRAYS}
    about = json.dumps([(title, pair.signal.model_dump(mode="json")) for title, pair in pairs])
    with atomic(path) as scratch:
        scratch.write_bytes(save(arrays, {"about": about}))


def load_pairs(path: Path) -> dict[str, dict[str, Pair]]:
    shots: dict[str, dict[str, Pair]] = {}
    with safe_open(path, "np") as file:
        for i, (title, signal) in enumerate(json.loads(file.metadata()["about"])):
            pair = Pair(Signal.parse(signal, path), *(file.get_tensor(f"{i}/{key}") for key in _ARRAYS))
            shots.setdefault(title, {})[pair.signal.name] = pair
    return shots
