"""Predicting on a new shot from a model's folder alone."""

import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
import xarray as xr
from numpy.typing import ArrayLike
from torch import Tensor

from tokacore.errors import UserError, some
from tokacore.held import WINDOWS, held_stores
from tokacore.prepare import Floats, Timeline
from tokacore.windows import TEST_STRIDE, every_cut
from tokatrain.data import Index, WindowSet
from tokatrain.hardware import Splitter, autocast, pick_device
from tokatrain.labelled import AnyShot, labelled, timelines
from tokatrain.results import task_folder
from tokatrain.runs import Run, finished_tasks

MOST_VALUES = 1 << 29  # in one prediction, and in its windows' slots: 2 GiB


class Trained:
    """One task's model. `load` makes one."""

    def __init__(self, folder: Path, run: Run, device: torch.device) -> None:
        self._run, self._device = run.restored(folder), device
        self._model = self._run.model(folder).to(device)
        self.task: str = run.layout.task.name
        self.inputs: tuple[str, ...] = tuple(run.layout.tokens)  # and actuators
        self.outputs: tuple[str, ...] = run.layout.task.outputs

    @torch.no_grad()
    def predict(
        self, shot: AnyShot, *, cuts: ArrayLike | None = None, stride: float = TEST_STRIDE, embedding: bool = False
    ) -> xr.Dataset:
        """Each output in physical units, at `cuts` or else every `stride` seconds. Cuts with no input are left out."""
        layout, model = self._run.layout, self._model
        if embedding and self._run.job.network:
            raise UserError(f"the network {self._run.job.network.kind} has no embedding")
        prepared = timelines(shot, layout)
        absent = [name for name in self.inputs if not len(prepared[name].valid_times)]
        if len(absent) == len(self.inputs):
            raise UserError(f"the shot has none of the inputs of task {self.task}: {some(absent)}")
        data = WindowSet(held_stores(layout, prepared, self._cuts(prepared, cuts, stride)), WINDOWS, self._device)
        if not len(data):
            raise UserError(f"no cut has an input in the {layout.task.input_length:g} s before it: are they seconds?")

        def work(pieces: list[Index]) -> list[Tensor]:
            columns = []
            for windows in pieces:
                batch = model.read(data, windows)
                with autocast(self._device, self._run.job.train.precision):
                    predictions = model.outputs(pooled := model.embed(batch), batch)
                columns.append([x.float().cpu() for x in (*model.signals(predictions, data), *[pooled] * embedding)])
            return [torch.cat(column) for column in zip(*columns, strict=True)]

        arrays = [tensor.numpy() for tensor in Splitter.fitting(data, model, training=False).run(len(data), work)]
        extra = {"embedding": (("cut", "feature"), arrays.pop())} if embedding else {}
        about = {"task": self.task, "protocol": layout.protocol.name, "absent_inputs": " ".join(absent)}
        return labelled(layout, data.store["cut"], arrays).assign(extra).assign_attrs(about)

    def _cuts(self, shot: Mapping[str, Timeline], cuts: ArrayLike | None, stride: float) -> Floats:
        layout = self._run.layout
        if cuts is None and not stride >= 1e-5:
            raise UserError(f"the stride must be at least 1e-5 s, not {stride}")
        times = every_cut(layout.task, shot, stride) if cuts is None else np.ravel(np.asarray(cuts, float))
        if not (np.abs(times) < 1e4).all():
            raise UserError("the cuts must be finite times in seconds")
        each = layout.slot_count + sum(np.prod(codec.shape) for codec in layout.targets.values())
        if len(times) * each > MOST_VALUES:
            raise UserError(f"{len(times):,} cuts are past the limit of {MOST_VALUES // each:,}: take a longer stride")
        return times


def load(folder: str | os.PathLike[str], task: str | None = None, *, device: str = "auto") -> Trained:
    """From the folder of a run (its first model), a model or a task. `task` is needed if it has several."""
    root, runs = finished_tasks(path := Path(folder))
    if not runs:
        raise UserError(f"{folder} holds no finished model: name a folder such as runs/default/FT-Base")
    if task is None and len(runs) == 1:
        (task,) = runs
    if task not in runs:
        raise UserError(f"{folder} has models for {', '.join(runs)}: give one of those as the task")
    at = path if (path / "run.json").exists() else task_folder(root, task)
    return Trained(at, runs[task], pick_device(device))
