"""A training's whole state, between any two steps."""

import os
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
    stage: int
    loss: float
    val_loss: float | None
    seconds: float


class Position(Record):
    epochs: tuple[Epoch, ...] = ()
    stage: int = 1  # that the optimiser's state belongs to
    # Of the epoch under way:
    steps: int = 0
    loss: float = 0.0  # summed over the steps
    seconds: float = 0.0

    @property
    def in_stage(self) -> int:
        return sum(epoch.stage == self.stage for epoch in self.epochs)

    @property
    def since_best(self) -> int:
        losses = [epoch.val_loss for epoch in self.epochs if epoch.val_loss is not None]
        return len(losses) - 1 - losses.index(min(losses)) if losses else 0


def save_bytes(path: Path, data: bytes) -> None:
    """Atomically, and flushed: a node that loses power must not keep the new name without the new content."""
    with atomic(path) as scratch, scratch.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def epochs_done(folder: Path) -> int:
    log = folder / "log.jsonl"
    return len(log.read_bytes().splitlines()) if log.exists() else 0


class Checkpoint:
    """The position, the best weights and the optimiser's state. Restores the model if the folder has a checkpoint."""

    def __init__(self, folder: Path, model: nn.Module) -> None:
        self._folder, self._model = folder, model
        self.at = Position()
        self.best: dict[str, Tensor] = {}
        self._moments: dict[int, dict[str, Tensor]] = {}
        self._tallies: dict[str, Tensor] = {}
        if (folder / CHECKPOINT).exists():
            try:
                self._restore()
            except (SafetensorError, RuntimeError, KeyError, ValueError):
                raise UserError(f"{folder / CHECKPOINT} is damaged: delete it to start this task again") from None

    def begin(self, stage: int, optimizer: torch.optim.Optimizer, tallies: dict[str, Tensor]) -> None:
        """Each stage has its own optimiser, and tensors in which its loss keeps count."""
        if stage == self.at.stage and self._moments:
            optimizer.load_state_dict({**optimizer.state_dict(), "state": self._moments})
            for name, saved in self._tallies.items():
                tallies[name].copy_(saved)
        self._optimizer, self._moments, self._tallies = optimizer, {}, tallies
        self.at = self.at.model_copy(update={"stage": stage})

    def advance(self, losses: list[float], seconds: float) -> None:
        at = self.at
        moved = {"steps": at.steps + len(losses), "loss": sum(losses, at.loss), "seconds": at.seconds + seconds}
        self.at = at.model_copy(update=moved)

    def end_epoch(self, val_loss: float | None) -> Epoch:
        at = self.at
        epoch = Epoch(
            epoch=len(at.epochs) + 1, stage=at.stage, loss=at.loss / at.steps, val_loss=val_loss, seconds=at.seconds
        )
        self.at = Position(epochs=(*at.epochs, epoch), stage=at.stage)
        if not self.at.since_best:
            self.best = self._weights()
        return epoch

    def log(self) -> None:
        write_text(self._folder / "log.jsonl", "".join(f"{epoch.model_dump_json()}\n" for epoch in self.at.epochs))

    def save(self) -> None:
        parts = {"model": self._weights(), "best": self.best, "tallies": self._tallies}
        parts |= self._optimizer.state_dict()["state"]
        tensors = {f"{part}/{name}": value for part, values in parts.items() for name, value in values.items()}
        self.log()
        save_bytes(self._folder / CHECKPOINT, save(tensors, {"position": self.at.model_dump_json()}))

    def _weights(self) -> dict[str, Tensor]:
        return {
            name: value.clone(memory_format=torch.contiguous_format) for name, value in self._model.state_dict().items()
        }

    def _restore(self) -> None:
        parts: dict[str, dict[str, Tensor]] = {"best": {}, "tallies": {}}
        with safe_open(self._folder / CHECKPOINT, "pt") as file:
            self.at = Position.model_validate_json(file.metadata()["position"])
            for key in file.offset_keys():
                part, name = key.split("/", 1)
                parts.setdefault(part, {})[name] = file.get_tensor(key).clone()
        self._model.load_state_dict(parts.pop("model"))
        self.best, self._tallies = parts.pop("best"), parts.pop("tallies")
        self._moments = {int(number): values for number, values in parts.items()}
