"""The cache's manifest: which stores hold each built task. `mastprep` writes it and `tokatrain` reads it."""

from pathlib import Path
from typing import Any, Literal, Self, get_args

from tokacore.catalogue import MAST, stored_signals
from tokacore.files import read_versioned, write_text
from tokacore.records import Record
from tokacore.store import FORMAT

Split = Literal["train", "val", "test"]
SPLITS: tuple[Split, ...] = get_args(Split)
MANIFEST = "cache.json"


class Manifest(Record):
    format: int = FORMAT
    settings: dict[str, Any] = {}  # mastprep's options when these tasks were built
    pending: dict[str, Any] = {}  # those of a later command that has built nothing yet
    dataset: str = ""  # a fingerprint of the shots, their split and the protocol
    machine: str = MAST
    own_signals: tuple[str, ...] = ()
    caveats: tuple[str, ...] = ()  # why scores do not compare with the published ones
    tasks: dict[str, dict[Split, str]] = {}  # window stores, relative to the cache

    @classmethod
    def load(cls, cache: Path) -> Self:
        """An empty manifest if nothing was built."""
        path = cache / MANIFEST
        remedy = "delete it and repeat `mastprep build`; stores are reused"
        return cls.parse(read_versioned(path, FORMAT, remedy) if path.exists() else {}, path)

    @property
    def signals(self) -> list[str]:
        """The names that options and recipes may use."""
        return [*(stored_signals() if self.machine == MAST else ()), *self.own_signals]

    @property
    def remembered(self) -> dict[str, Any]:
        return self.pending or self.settings

    def intending(self, settings: dict[str, Any]) -> Self:
        return self.model_copy(update={"pending": {} if settings == self.settings else settings})

    def save(self, cache: Path) -> None:
        write_text(cache / MANIFEST, self.model_dump_json(indent=2) + "\n")
