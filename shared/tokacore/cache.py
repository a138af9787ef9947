"""The cache's manifest: which stores hold each built task. `mastprep` writes it and `tokatrain` reads it."""

import json
from pathlib import Path
from typing import Any, Literal, Self, get_args

from tokacore.errors import UserError
from tokacore.files import read_text, write_text
from tokacore.records import Record
from tokacore.store import FORMAT

Split = Literal["train", "val", "test"]
SPLITS: tuple[Split, ...] = get_args(Split)


class Manifest(Record):
    format: int = FORMAT
    settings: dict[str, Any] = {}  # mastprep's remembered options
    dataset: str = ""  # a fingerprint of the shots, their split and the protocol
    caveats: tuple[str, ...] = ()  # why scores do not compare with the published ones
    tasks: dict[str, dict[Split, str]] = {}  # window stores, relative to the cache

    @classmethod
    def load(cls, cache: Path) -> Self:
        """An empty manifest if nothing was built."""
        path = cache / "cache.json"
        try:
            data = json.loads(read_text(path)) if path.exists() else {}
        except ValueError:
            raise UserError(f"{path} is damaged: delete it and repeat `mastprep build`; stores are reused") from None
        if data.get("format", FORMAT) > FORMAT:
            raise UserError(f"{cache} has format {data['format']}: upgrade tokakit to read it")
        return cls.parse(data, path)

    def save(self, cache: Path) -> None:
        write_text(cache / "cache.json", self.model_dump_json(indent=2) + "\n")
