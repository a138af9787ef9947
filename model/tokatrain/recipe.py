"""Recipes: layers of TOML that give a `Job` for each model and task."""

import re
import tomllib
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import entry_points
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat

from tokacore.cache import Manifest
from tokacore.errors import UserError, unknown
from tokacore.files import CONFIGS, read_toml
from tokacore.records import Record, merged
from tokacore.tasks import PRETRAIN, select, tasks
from tokatrain.job import Architecture, Block, Codecs, Job, Many, Network, Subset, Training, overlaid
from tokatrain.results import REFERENCES

NETWORKS = "tokakit.models"  # the entry point group
REGIMES = (PRETRAIN, "finetune", "scratch", "cnn")
Table = dict[str, Any]


class Options(Record):
    """What to run, and how. None of it changes a model."""

    models: Annotated[Many[str], Field(min_length=1)]
    tasks: str
    checkpoint_seconds: PositiveFloat
    tensorboard: bool
    cuda_graphs: bool


class Start(Record):
    run: str
    load: Annotated[Many[Block], Field(min_length=1)]


class Settings(Record):
    """The recipe as one model and task see it."""

    seed: NonNegativeInt
    regime: Literal["finetune", "scratch", "cnn"]
    model: Architecture
    network: Network
    start: Start
    signals: Subset
    codecs: Codecs
    train: Training
    pretrain: Training
    finetune: Training
    scratch: Training
    cnn: Training


@dataclass(frozen=True)
class Recipe:
    name: str
    origin: str  # for messages
    options: Options
    layers: list[Table]
    manifest: Manifest  # of the cache whose tasks and signals it may name

    def settings(self, model: str, task: str) -> Settings:
        """A later layer wins. Within one, `[tasks]` wins over `[models]` over the rest, and a regime over `[train]`."""
        values: Table = {}
        known = [*tasks(), *self.manifest.tasks]
        for layer in self.layers:
            general = [{key: value for key, value in layer.items() if key not in ("models", "tasks")}]
            general += [table for names, table in layer["models"].items() if model in _words(names)]
            if task == PRETRAIN:  # one pretrained model serves every choice of signals and codecs
                general = [table | {"signals": {}, "codecs": {}} for table in general]
            for table in general + [table for names, table in layer["tasks"].items() if task in select(names, known)]:
                values = _layered(merged(values, dict.fromkeys(REGIMES, table.get("train", {}))), table)
        of = Settings.parse(values, f"{self.origin}, for {model}", self.manifest.signals)
        if of.network.options and not of.network.kind:
            raise UserError(
                f"{self.origin}: {model} has network.options and no network.kind: is its package installed?"
            )
        return of.model_copy(update={"regime": "scratch"}) if of.network.kind else of

    def job(self, model: str, task: str) -> Job:
        job, origin = self._job(model, task), f"{self.origin}, for {model}"
        if job.train.shift and not (job.has_spans and job.train.loss == "score"):
            raise UserError(
                f"{origin}: stored tokens cannot follow train.shift; it needs model.spans and train.loss=score"
            )
        if job.has_spans and job.codecs.tokens:
            raise UserError(f"{origin}: model.spans reads no tokens for codecs.tokens to change; leave one of them out")
        return job

    def _job(self, model: str, task: str) -> Job:
        of = self.settings(model, task)
        if of.regime == "cnn":
            return Job(seed=of.seed, model=None, signals=of.signals, train=of.cnn)
        codecs = of.codecs if of.codecs.tokens or of.codecs.targets else Codecs()  # the sample alone changes nothing
        job = Job(seed=of.seed, model=of.model, signals=of.signals, codecs=codecs, train=of.scratch)
        if of.network.kind:
            return job.model_copy(update={"model": None, "network": of.network})
        if task == PRETRAIN:
            linear = of.model.model_copy(update={"adapter_buckets": ()})
            return job.model_copy(update={"model": linear, "train": of.pretrain})
        return job if of.regime == "scratch" else job.model_copy(update={"load": of.start.load, "train": of.finetune})


def load_recipe(
    choice: str, overrides: tuple[str, ...] = (), options: Table | None = None, manifest: Manifest | None = None
) -> Recipe:
    """The default recipe, under the chosen one, under `key=value` overrides, under `options` for `[run]`."""
    shipped = {path.stem: path for path in sorted((CONFIGS / "recipes").glob("*.toml"))}
    path = shipped.get(choice, Path(choice))
    if not path.is_file():
        raise UserError(f"--recipe {choice} is no file, and not one of {', '.join(shipped)}")
    origin = f"recipe {choice}" + (" with --set" if overrides else "")
    layers = [read_toml(shipped["default"]), {} if choice == "default" else read_toml(path), {}]
    offered = filter(_can_name_a_model, entry_points(group=NETWORKS).names - layers[0]["models"].keys())
    layers[0]["models"] |= {kind: {"network": {"kind": kind}} for kind in sorted(offered)}
    run: Table = {}
    for text in overrides:
        layers[-1] = merged(layers[-1], _override(text))
    layers[-1] = merged(layers[-1], {"run": options or {}})
    for layer in layers:
        run = merged(run, {"run": layer.pop("run", {})})
        for key, example in (("models", "CNN"), ("tasks", "group4")):
            tables = layer.setdefault(key, {})
            if not isinstance(tables, dict) or not all(isinstance(table, dict) for table in tables.values()):
                raise UserError(f"{origin}: `{key}` holds tables such as [{key}.{example}]; to choose, set run.{key}")
    recipe = Recipe(path.stem, origin, Options.parse(run["run"], f"{origin}: run"), layers, manifest or Manifest())
    _check_models(recipe)
    return recipe


def _layered(base: Any, over: Any, path: tuple[str, ...] = ()) -> Any:
    """`base` with the values of `over`, table by table. A codec may be given by its kind alone."""
    is_codec = len(path) == 3 and path[0] == "codecs"
    over = {"kind": over} if is_codec and isinstance(over, str) else over
    if not isinstance(over, dict):
        return over
    base = base if isinstance(base, dict) else {}
    if is_codec:
        return overlaid(base, over)
    return base | {key: _layered(base.get(key), value, (*path, key)) for key, value in over.items()}


def _words(names: str) -> list[str]:
    return names.replace(",", " ").split()


def _can_name_a_model(name: str) -> bool:
    """It names a folder."""
    is_word = re.fullmatch(r"[A-Za-z][\w+-]*", name, re.ASCII)
    return bool(is_word) and name.lower() not in (*REFERENCES, "report", "codecs")


def _check_models(recipe: Recipe) -> None:
    *in_files, overridden = ([name for names in layer["models"] for name in _words(names)] for layer in recipe.layers)
    defined = list(dict.fromkeys(name for names in in_files for name in names))
    defined += [name for name in overridden if name in recipe.options.models]
    for name in (*recipe.options.models, *overridden):
        if name not in defined:
            raise unknown("model", name, defined)
    for name in defined:
        if not _can_name_a_model(name):
            raise UserError(f"{recipe.origin}: {name!r} cannot name a model: use a word of your own, such as Wide-2")
    for name in recipe.options.models:
        recipe.settings(name, "1-1")


def _override(text: str) -> Table:
    key, equals, value = text.partition("=")
    key = ".".join(f'"{word}"' for word in re.findall(r"[^.\"']+", key.strip()))  # a shell eats quotes
    for attempt in (f"{key}={value}", f"{key}='''{value}'''") if equals else ():
        with suppress(tomllib.TOMLDecodeError):
            return tomllib.loads(attempt)
    raise UserError(f"--set {text}: write key=value, as in --set train.epochs=5")
