"""For users' own models: a PyTorch dataset of any task's windows, and the benchmark's scores of any predictor."""

import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.utils import data as torch_data

from tokacore.cache import Manifest, Split
from tokacore.errors import UserError, unknown
from tokatrain.batches import Batch, Form, Shapes, check_form, checked, given, shapes_of, truth
from tokatrain.coders import coder
from tokatrain.data import Index, WindowSet
from tokatrain.evaluation import Evaluator, built_tasks, check_stores
from tokatrain.hardware import pick_device
from tokatrain.results import REFERENCES

Folder = str | os.PathLike[str]


class WindowDataset(torch_data.Dataset[Batch]):
    """One split of one built task. An index gives a window, and a list of them a batch, which is far quicker."""

    def __init__(
        self, cache: Folder, task: str, split: Split = "train", *, inputs: Form = "native", targets: Form = "native"
    ) -> None:
        self._cache, manifest = Path(cache).resolve(), Manifest.load(Path(cache))
        if task not in manifest.tasks:
            raise UserError(f"{cache} lacks task {task}: it has {', '.join(manifest.tasks) or 'none'}")
        if split not in manifest.tasks[task]:
            raise unknown("split", split, manifest.tasks[task])
        self._path, self._forms = manifest.tasks[task][split], (check_form(inputs), check_form(targets))
        check_stores(self._cache, [self._path], None)
        layout = self._data.layout
        self.shapes: Shapes = shapes_of(layout, *self._forms)
        self.statistics: dict[str, tuple[float, float]] = {n: (s.mean, s.std) for n, s in layout.signals.items()}

    @cached_property
    def _data(self) -> WindowSet:
        return WindowSet(self._cache, self._path, torch.device("cpu"))

    def __getstate__(self) -> dict[str, Any]:
        """A worker maps the stores itself."""
        return {key: value for key, value in vars(self).items() if key != "_data"}

    def __len__(self) -> int:
        return len(self._data)

    def __getitem__(self, index: int | slice | ArrayLike) -> Batch:
        data = self._data
        windows = np.arange(*index.indices(len(self))) if isinstance(index, slice) else np.asarray(index)
        if not windows.ndim:
            return self.__getitems__([windows.item()])[0]
        if windows.dtype == bool or not ((-len(self) <= windows) & (windows < len(self))).all():
            raise IndexError(f"give numbers of windows, below {len(self)}")
        windows = windows.astype(np.int64) % len(self)
        batch = given(data, windows, self._forms[0])
        batch["targets"] = truth(data, windows, self._forms[1])
        return batch

    def __getitems__(self, indices: Sequence[int]) -> list[Batch]:
        """What a plain `DataLoader` calls."""

        def rows(node: Any) -> Any:
            if isinstance(node, Tensor):
                return node.unbind()
            columns = {key: rows(value) for key, value in node.items()}
            return [{key: column[i] for key, column in columns.items()} for i in range(len(indices))]

        return list(rows(self[indices]))

    def loader(self, batch_size: int, *, shuffle: bool = False, **options: Any) -> torch_data.DataLoader[Batch]:
        """A `DataLoader` that gathers whole batches. It takes that class's other options."""
        order = torch_data.RandomSampler(self, generator=options.get("generator")) if shuffle else range(len(self))
        batches = torch_data.BatchSampler(order, batch_size, options.pop("drop_last", False))
        return torch_data.DataLoader(self, batch_size=None, sampler=batches, **options)

    def decode(self, coefficients: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Targets' (window, K) coefficients to (window, T, H, W) values, on their device and with their gradient."""
        codecs = self._data.layout.targets
        return {name: coder(codecs[name], x.device).decode(x.float()) for name, x in coefficients.items()}


@dataclass(frozen=True)
class Score:
    """Means over shots."""

    nrmse: float
    nmae: float
    signals: dict[str, float]  # each output's NRMSE
    shots: int
    windows: int
    caveats: tuple[str, ...]  # why it does not compare with the published scores


def score(
    predict: Callable[[Batch], Mapping[str, Tensor | ArrayLike]],
    cache: Folder,
    task: str,
    *,
    inputs: Form | None = None,
    split: Split = "test",
    device: str = "cpu",
    name: str = "mine",
    out: Folder | None = None,
) -> Score:
    """Score a function from batches, which lack their targets, to each output's standardised (window, T, H, W) values.

    With `out`, it writes the files of `tokatrain evaluate`, in which a report finds it under that `name`.
    """
    form, names = (
        check_form(inputs or str(getattr(predict, "form", "native"))),
        built_tasks(Path(cache), Manifest.load(Path(cache)), task),
    )
    if len(names) > 1 or name in REFERENCES:
        raise UserError(f"score one task at a time, under a name other than {', '.join(REFERENCES)}")

    def predictor(data: WindowSet, windows: Index) -> list[Tensor]:
        predictions = checked(predict(given(data, windows, form)), data.layout, len(windows))
        return [prediction.to(data.device) for prediction in predictions]

    modes = {part: part.training for part in predict.modules()} if isinstance(predict, torch.nn.Module) else {}
    try:
        for part in modes:
            part.training = False
        with tempfile.TemporaryDirectory() as scratch:
            evaluator = Evaluator(Path(cache), pick_device(device), split, examples=out is not None)
            _, (row,) = evaluator.evaluate(task, name, Path(out or scratch), predictor)
    finally:
        for part, training in modes.items():
            part.training = training
    if not (result := row.results.get(name)):
        raise UserError(f"task {task} has {row.remark}")
    signals = {signal: output.summary.means[0] for signal, output in result.signals.items()}
    nrmse, nmae, *_ = result.task.means
    return Score(nrmse, nmae, signals, len(result.shots), sum(result.shots.values()), result.origin.caveats)
