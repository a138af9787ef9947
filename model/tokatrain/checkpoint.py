"""A training's state, saved whole after each epoch."""

import json
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from tokacore.errors import UserError
from tokacore.files import atomic, write_text
from tokacore.records import Record

CHECKPOINT = "checkpoint.safetensors"


class Epoch(Record):
    epoch: int
    loss: float
    val_loss: float | None
    seconds: float


def save_tensors(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    with atomic(path) as scratch:
        scratch.write_bytes(save(tensors, metadata))


class Checkpoint:
    """The epochs so far and the best weights. Restores the model and optimizer if the folder has a checkpoint."""

    def __init__(self, folder: Path, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        self._folder, self._model, self._optimizer = folder, model, optimizer
        self.epochs: list[Epoch] = []
        self.best: dict[str, Tensor] = {}
        if (folder / CHECKPOINT).exists():
            try:
                self._restore()
            except SafetensorError:
                raise UserError(f"{folder / CHECKPOINT} is damaged: delete it to start this task again") from None

    @property
    def epochs_since_best(self) -> int:
        losses = [epoch.val_loss for epoch in self.epochs if epoch.val_loss is not None]
        return len(losses) - 1 - losses.index(min(losses)) if losses else 0

    def save(self, epoch: Epoch) -> None:
        self.epochs.append(epoch)
        if not self.epochs_since_best:
            self.best = {name: value.to("cpu", copy=True) for name, value in self._model.state_dict().items()}
        parts = {"model": self._model.state_dict(), "best": self.best, **self._optimizer.state_dict()["state"]}
        tensors = {f"{part}/{name}": value for part, values in parts.items() for name, value in values.items()}
        log = "".join(f"{epoch.model_dump_json()}\n" for epoch in self.epochs)
        write_text(self._folder / "log.jsonl", log)
        save_tensors(self._folder / CHECKPOINT, tensors, {"log": log})

    def _restore(self) -> None:
        parts: dict[str, dict[str, Tensor]] = {}
        with safe_open(self._folder / CHECKPOINT, "pt") as file:
            self.epochs = [Epoch(**json.loads(line)) for line in file.metadata()["log"].splitlines()]
            for key in file.offset_keys():
                part, name = key.split("/", 1)
                parts.setdefault(part, {})[name] = file.get_tensor(key).clone()
        self._model.load_state_dict(parts.pop("model"))
        self.best = parts.pop("best")
        state = {int(number): values for number, values in parts.items()}
        self._optimizer.load_state_dict({**self._optimizer.state_dict(), "state": state})
