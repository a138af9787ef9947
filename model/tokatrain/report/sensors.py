"""A sweep's result: each shot's score without each input."""

from contextlib import suppress
from pathlib import Path
from typing import Self

import numpy as np

from tokacore.files import write_text
from tokacore.records import Record
from tokatrain.report.formats import Table, write_csv_table
from tokatrain.report.sheet import Estimate, resampled
from tokatrain.results import SENSORS


class Loss(Record):
    signal: str
    channel: str  # empty for the whole signal
    by_shot: list[float]  # NRMSE


class Sensors(Record):
    identity: str  # of the training
    caveats: tuple[str, ...]
    windows: int
    by_shot: list[float]  # NRMSE with every input
    losses: list[Loss]  # the costliest first

    @classmethod
    def load(cls, folder: Path) -> Self | None:
        with suppress(FileNotFoundError, ValueError):  # a sweep can always be made again
            return cls.model_validate_json((folder / SENSORS).read_bytes())
        return None

    def save(self, folder: Path) -> None:
        write_text(folder / SENSORS, self.model_dump_json() + "\n")
        write_csv_table((folder / SENSORS).with_suffix(".csv"), [self.table()])

    def rises(self) -> list[Estimate]:
        """Of the NRMSE, for each loss, with paired intervals."""
        count = len(self.by_shot)
        draws = (np.array([loss.by_shot for loss in self.losses]) - self.by_shot) @ resampled(count).T / count
        return [Estimate.of(row if count > 1 else row[:1]) for row in draws]

    def table(self) -> Table:
        caveats = f" ({'; '.join(self.caveats)})" * bool(self.caveats)
        caption = (
            f"NRMSE without each input. With all, it is {np.mean(self.by_shot):.4f}, on {self.windows:,} windows of "
            f"{len(self.by_shot):,} shots{caveats}. In brackets, 95% intervals."
        )
        table = Table(caption, "NRMSE")
        for loss, rise in zip(self.losses, self.rises(), strict=True):
            score = float(np.mean(loss.by_shot))
            table.rows.append({"Input": loss.signal, "Channel": loss.channel or None, "NRMSE": score, "Rise": rise})
        return table
