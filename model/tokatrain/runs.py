"""A model's folder for one task: all that made it, and all that is needed to use it."""

from pathlib import Path
from typing import Self

from safetensors import SafetensorError
from safetensors.torch import load_file

from tokacore.cache import Split
from tokacore.codecs import Codec, LearnedCodec, digest
from tokacore.errors import UserError
from tokacore.files import read_versioned, write_text
from tokacore.layout import Layout
from tokacore.records import Record, fingerprint
from tokacore.tasks import PRETRAIN
from tokacore.terminal import note
from tokatrain.checkpoint import CHECKPOINT, save_bytes
from tokatrain.cnn import CNN
from tokatrain.job import Job
from tokatrain.mmt import MMT
from tokatrain.model import Model
from tokatrain.plugin import Plugin, form_of
from tokatrain.results import Listing, task_folder, tasks_in

FORMAT = 1
WEIGHTS = "weights.safetensors"  # written last: a folder that has it is finished


class Run(Record):
    format: int = FORMAT
    job: Job
    parent: str = ""  # the identity of the run that it starts from
    dataset: str
    caveats: tuple[str, ...]
    stores: dict[Split, str]  # their names end in their fingerprints
    layout: Layout
    seen: dict[str, tuple[int, ...]]  # by archive, the shots that it or its ancestors trained or validated on

    @property
    def identity(self) -> str:
        return fingerprint(self.job, self.parent, self.stores)

    @classmethod
    def load(cls, folder: Path) -> Self | None:
        """Without what its codecs learned; see `restored`."""
        path = folder / "run.json"
        remedy = f"delete {folder} to train it again"
        return cls.parse(read_versioned(path, FORMAT, remedy), path) if path.exists() else None

    def restored(self, folder: Path) -> Self:
        def restore(codec: Codec) -> Codec:
            if not isinstance(codec, LearnedCodec):
                return codec
            path = _codec_file(folder, codec)
            if not path.exists() or digest(saved := path.read_bytes()) != codec.digest:
                raise UserError(f"{path} is missing or damaged: delete {folder} to train it again")
            return codec.restored(saved)

        return self.model_copy(update={"layout": self.layout.with_codecs(lambda _, __, codec: restore(codec))})

    def check(self, folder: Path) -> None:
        """Refuse a folder that holds another run's work."""
        earlier = self.load(folder) if any((folder / name).exists() for name in (WEIGHTS, CHECKPOINT)) else None
        if earlier and earlier.identity != self.identity:
            what = (
                "another pretrained model" if earlier.stores == self.stores else "other stores than the cache now has"
            )
            if changes := _changes(earlier.job.model_dump(), self.job.model_dump()):
                what = f"another recipe ({changes[0]})"
            raise UserError(f"{folder} was trained with {what}: pass another --name or --out, or delete it")

    def save(self, folder: Path) -> None:
        for codec in (*self.layout.tokens.values(), *self.layout.targets.values()):
            if isinstance(codec, LearnedCodec):
                save_bytes(_codec_file(folder, codec), codec.saved)
        write_text(folder / "run.json", self.model_dump_json() + "\n")

    def new_model(self) -> Model:
        if self.job.network:
            return Plugin(self.layout, self.job.network)
        return MMT(self.layout, self.job.model) if self.job.model else CNN(self.layout)

    @property
    def raw(self) -> bool:
        """Whether the model reads timelines in place of tokens."""
        return form_of(self.job.network) == "native" if self.job.network else self.job.is_cnn or self.job.has_spans

    def model(self, folder: Path) -> Model:
        model = self.new_model()
        try:
            model.load_state_dict(load_file(folder / WEIGHTS))
        except (SafetensorError, RuntimeError):
            raise UserError(f"{folder / WEIGHTS} is damaged: delete {folder} to train it again") from None
        return model.eval()


def finished(folder: Path) -> Run | None:
    return Run.load(folder) if (folder / WEIGHTS).exists() else None


def finished_tasks(path: Path) -> tuple[Path, dict[str, Run]]:
    """A model's folder and its scored tasks. A whole run stands for its first model, and a task's folder for itself."""
    if run := finished(path):
        return path.resolve().parent, {run.layout.task.name: run}
    first, *others = Listing.load(path).models or [""]
    if others:
        note(f"Using {path / first}. For another of its models, pass a folder such as {path / others[0]}.")
    names = [name for name in tasks_in(path / first) if name != PRETRAIN]
    return path / first, {name: run for name in names if (run := finished(task_folder(path / first, name)))}


def _codec_file(folder: Path, codec: LearnedCodec) -> Path:
    return folder / f"codec-{fingerprint(codec)}.safetensors"


def _changes(old: object, new: object, key: str = "") -> list[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        return [change for name in old | new for change in _changes(old.get(name), new.get(name), f"{key}.{name}")]
    return [] if old == new else [f"{key[1:]} was {old!r:.40}"]
