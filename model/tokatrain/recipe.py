"""Recipes: the model's size and how it is trained. `configs/recipes/default.toml` explains the fields."""

import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from tokacore.errors import UserError
from tokacore.files import CONFIGS, read_toml
from tokacore.records import Record, merged
from tokacore.tasks import select, tasks

Share = Annotated[float, Field(ge=0, lt=1)]


class Architecture(Record):
    width: PositiveInt
    layers: PositiveInt
    heads: PositiveInt
    feedforward: PositiveInt
    dropout: Share
    attention_dropout: Share
    adapter_buckets: tuple[tuple[PositiveInt, NonNegativeInt], ...]

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"width ({self.width}) must be a multiple of heads ({self.heads})")
        return self

    def adapter_width(self, size: int) -> int:
        return next((hidden for most, hidden in sorted(self.adapter_buckets) if size <= most), self.width)


class Rates(Record):
    """Peak learning rates of the model's four blocks."""

    encoder: NonNegativeFloat
    backbone: NonNegativeFloat
    heads: NonNegativeFloat
    adapters: NonNegativeFloat


class Training(Record):
    epochs: PositiveInt
    batch_size: PositiveInt
    min_steps: PositiveInt
    patience: PositiveInt
    warmup: Share
    weight_decay: NonNegativeFloat
    clip: PositiveFloat
    token_dropout: Share
    chunk_dropout: Share
    precision: Literal["auto", "bfloat16", "float32"]
    rates: Rates


class Recipe(Record):
    seed: NonNegativeInt
    model: Architecture
    train: Training


def load_recipes(choice: str, overrides: tuple[str, ...] = ()) -> dict[str, Recipe]:
    """Each task's recipe: the default, then the chosen one, then `key=value` overrides.

    Within each of these, a `[tasks.<list>]` table wins for the tasks that it names.
    """
    shipped = {path.stem: path for path in sorted((CONFIGS / "recipes").glob("*.toml"))}
    path = shipped.get(choice, Path(choice))
    if not path.is_file():
        raise UserError(f"--recipe {choice} is no file, and not one of {', '.join(shipped)}")
    layers = [(str(file), read_toml(file)) for file in (shipped["default"], path)]
    layers += [(f"--set {text}", _override(text)) for text in overrides]
    values: dict[str, dict[str, Any]] = {name: {} for name in tasks()}
    for origin, layer in layers:
        special = layer.pop("tasks", {})
        if not isinstance(special, dict) or not all(isinstance(table, dict) for table in special.values()):
            raise UserError(f"{origin}: `tasks` holds a table for each task or group, as in [tasks.group4]")
        for names, table in [("all", layer), *special.items()]:
            for name in select(names):
                values[name] = merged(values[name], table)
    origin = f"recipe {choice}" + (" with --set" if overrides else "")
    return {name: Recipe.parse(data, origin) for name, data in values.items()}


def _override(text: str) -> dict[str, Any]:
    key, _, value = text.partition("=")
    try:
        return tomllib.loads(f'{key}="{value}"' if value.isidentifier() else text)  # the shell eats quotes
    except tomllib.TOMLDecodeError:
        raise UserError(f"--set {text}: write key=value, as in --set train.epochs=5") from None
