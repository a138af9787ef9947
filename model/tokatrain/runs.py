"""A run's folder for one task: all that made the model, and all that is needed to use it."""

from pathlib import Path
from typing import Self

from safetensors import SafetensorError
from safetensors.torch import load_file

from tokacore.cache import Split
from tokacore.errors import UserError
from tokacore.files import read_versioned, write_text
from tokacore.layout import Layout
from tokacore.records import Record
from tokatrain.mmt import MMT
from tokatrain.recipe import Recipe

FORMAT = 1
WEIGHTS = "weights.safetensors"  # written last: a folder that has it is finished


def task_folder(run: Path, task: str) -> Path:
    return run / f"task_{task}"


class Run(Record):
    format: int = FORMAT
    recipe: Recipe
    dataset: str
    caveats: tuple[str, ...]
    stores: dict[Split, str]  # their names end in their fingerprints
    layout: Layout

    @classmethod
    def load(cls, folder: Path) -> Self | None:
        path = folder / "run.json"
        remedy = f"delete {folder} to train it again"
        return cls.parse(read_versioned(path, FORMAT, remedy), path) if path.exists() else None

    def check(self, folder: Path) -> None:
        """Refuse a folder that holds anything but this run."""
        earlier = self.load(folder)
        if earlier and (earlier.recipe != self.recipe or earlier.stores != self.stores):
            what = "another recipe" if earlier.recipe != self.recipe else "other stores than the cache now has"
            raise UserError(f"{folder} was trained with {what}: pass another --out, or delete it")

    def save(self, folder: Path) -> None:
        write_text(folder / "run.json", self.model_dump_json() + "\n")

    def model(self, folder: Path) -> MMT:
        model = MMT(self.layout, self.recipe.model)
        try:
            model.load_state_dict(load_file(folder / WEIGHTS))
        except (SafetensorError, RuntimeError):
            raise UserError(f"{folder / WEIGHTS} is damaged: delete {folder} to train it again") from None
        return model.eval()
