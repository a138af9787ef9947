"""Which codec each signal gets: the shipped sizes, under a user's file or a cache's tuning."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import tomli_w
from pydantic import NonNegativeInt, model_validator

from mastprep.dataset import Dataset
from tokacore.catalogue import Signal
from tokacore.codecs import DCT3D, Codec, Identity, Shape
from tokacore.errors import UserError, some, unknown
from tokacore.files import CONFIGS, read_toml, write_text
from tokacore.layout import Layout
from tokacore.records import Record, fingerprint
from tokacore.tasks import Task, in_order
from tokacore.terminal import note
from tokacore.windows import length

MAX_WINDOW = 1_000_000  # values of one signal; the benchmark's largest has a quarter of this


class Size(Record):
    """In a file: "identity", a box [H, W, T], or a table with `box` and `ranked`."""

    box: Shape | None = None  # None for the identity codec
    shape: Shape | None = None  # what it was tuned for, where a user may redefine that; it holds for no other
    ranked: tuple[NonNegativeInt, ...] | None = None

    @model_validator(mode="before")
    @classmethod
    def _expand(cls, data: Any) -> Any:
        if data != "identity" and not isinstance(data, dict) and not (isinstance(data, list) and len(data) == 3):
            raise ValueError(f'write a box such as [16, 1, 2], or "identity", not {data!r}')
        return {} if data == "identity" else data if isinstance(data, dict) else {"box": data}

    @model_validator(mode="after")
    def _check_ranked(self) -> Self:
        if self.ranked is not None and (
            not self.box or not 0 < len(set(self.ranked)) == len(self.ranked) or max(self.ranked) >= math.prod(self.box)
        ):
            raise ValueError("`ranked` must list distinct flat indices into `box`")
        return self

    def written(self) -> object:
        return self.model_dump(exclude_none=True) if self.ranked or self.shape else self.box or "identity"


class Sizes(Record):
    """A codec file."""

    tuned_on: tuple[int, ...] = ()  # shots, which must stay out of validation and testing
    tokens: dict[str, Size] = {}
    targets: dict[str, dict[str, Size]] = {}  # by task

    def check_names(self, dataset: Dataset, path: Path) -> None:
        known = dataset.tasks
        lists = [("signal", list(self.tokens), list(dataset.reader.signals)), ("task", list(self.targets), list(known))]
        lists += [
            (f"output of task {name}", list(sizes), list(known[name].outputs))
            for name, sizes in self.targets.items()
            if name in known
        ]
        for kind, names, valid in lists:
            for name in names:
                if name not in valid:
                    raise UserError(f"{path}: {unknown(kind, name, valid)}")

    @classmethod
    def load(cls, path: Path) -> Self:
        return cls.parse(read_toml(path), path)

    def save(self, path: Path) -> None:
        def table(sizes: dict[str, Size]) -> dict[str, object]:
            return {name: size.written() for name, size in sizes.items()}

        targets = {task: table(sizes) for task, sizes in self.targets.items()}
        write_text(path, tomli_w.dumps({"tuned_on": self.tuned_on, "tokens": table(self.tokens), "targets": targets}))

    def under(self, other: "Sizes") -> "Sizes":
        names = in_order(self.targets | other.targets)
        targets = {task: self.targets.get(task, {}) | other.targets.get(task, {}) for task in names}
        return Sizes(
            tuned_on=tuple(sorted({*self.tuned_on, *other.tuned_on})),
            tokens=self.tokens | other.tokens,
            targets={task: sizes for task, sizes in targets.items() if sizes},
        )


def tuned_file(dataset: Dataset, cache: Path) -> Path:
    """A tuning holds for one source, protocol and chunk length."""
    settings = dataset.settings
    server = settings.endpoint if "://" in settings.source else None
    key = fingerprint(settings.source, server, settings.chunking.length)
    return cache / "codecs" / f"{settings.protocol}-{key}.toml"


@dataclass(frozen=True)
class Codecs:
    dataset: Dataset
    shipped: Sizes
    chosen: Sizes

    @classmethod
    def of(cls, dataset: Dataset, cache: Path, choice: str) -> Self:
        common, own = (Sizes.load(CONFIGS / "codecs" / f"{name}.toml") for name in ("common", dataset.protocol.name))
        path = tuned_file(dataset, cache) if choice == "tuned" else Path(choice)
        if choice == "identity":
            targets = {name: dict.fromkeys(task.outputs, Size()) for name, task in dataset.tasks.items()}
            chosen = Sizes(tokens=dict.fromkeys(dataset.reader.signals, Size()), targets=targets)
        elif choice == "shipped" or (choice == "tuned" and not path.exists()):
            chosen = Sizes()
            if choice == "tuned" and any(path.parent.glob("*.toml")):
                note(f"The tunings in {path.parent} are for another source, protocol or chunk length, and not in use.")
        else:
            chosen = Sizes.load(path)
            if choice != "tuned":
                chosen.check_names(dataset, path)
        held_out = {entry.id for split, entries in dataset.shots.items() if split != "train" for entry in entries}
        if leaked := sorted(held_out.intersection(chosen.tuned_on)):
            problem = f"{path} was tuned on shot {some(leaked)}, which this split holds out"
            if choice != "tuned":
                raise UserError(f"{problem}: pass --codecs shipped, or run `mastprep tune-dct`")
            note(f"{problem}. Using the shipped codec sizes until `mastprep tune-dct` is run again.")
            chosen = Sizes()
        return cls(dataset, common.under(own) if dataset.definitions.on_mast else Sizes(), chosen)

    @classmethod
    def to_tune(cls, dataset: Dataset, cache: Path) -> Self:
        """Where a tuning starts: the last one, under the user's file if one is in use."""
        codecs, choice = cls.of(dataset, cache, "tuned"), dataset.settings.codecs
        if Path(choice).is_absolute():
            return replace(codecs, chosen=codecs.chosen.under(cls.of(dataset, cache, choice).chosen))
        return codecs

    def layout(self, task: Task) -> Layout:
        signals, chunking = self.dataset.reader.signals, self.dataset.settings.chunking
        if chunking.length > task.input_length:
            raise UserError(
                f"chunks of {chunking.length:g} s do not fit in the {task.input_length:g} s input of task {task.name}: "
                "pass a shorter --chunk-length (in seconds), or other --tasks"
            )
        for name in task.outputs:
            if not signals[name].samples(task.output_length):
                raise UserError(
                    f"task {task.name}: its output_length holds no sample of {name}, {signals[name].dt:g} s"
                )
        for role, name in task.columns:
            if length(task, role, signals[name]) * math.prod(signals[name].shape) > MAX_WINDOW:
                raise UserError(f"task {task.name}: a window of {name} is past the limit of {MAX_WINDOW:,} values")
        shipped, chosen = self.shipped.targets.get(task.name, {}), self.chosen.targets.get(task.name, {})
        return Layout(
            task=task,
            protocol=self.dataset.protocol,
            chunking=chunking,
            signals={name: signals[name] for _, name in task.columns},
            tokens={
                name: _codec(signals[name], chunking.length, self.shipped.tokens, self.chosen.tokens)
                for _, name in task.given
            },
            targets={name: _codec(signals[name], task.output_length, shipped, chosen) for name in task.outputs},
        )


def _codec(signal: Signal, seconds: float, shipped: dict[str, Size], chosen: dict[str, Size]) -> Codec:
    shape = (*signal.shape, signal.samples(seconds))
    if not shape[2]:
        raise UserError(
            f"a chunk of {seconds:g} s holds no sample of {signal.name}, which has one every {signal.dt:g} s: "
            "pass a longer --chunk-length, or other --tasks"
        )
    size = chosen.get(signal.name) or shipped.get(signal.name)
    if not size or size.shape not in (None, shape):
        return DCT3D.whole(shape)
    if size.box is None:
        return Identity(shape=shape)
    h, w, t = map(min, size.box, shape)  # the shipped sizes are for 5 ms chunks
    if (h, w, t) != size.box and signal.name in chosen:
        raise UserError(f"--codecs: the box {list(size.box)} of {signal.name} must fit in its shape, {list(shape)}")
    return DCT3D(shape=shape, box=(h, w, t), ranked=size.ranked)
