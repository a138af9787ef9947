"""All that determines one training but its data. `configs/recipes/default.toml` explains the fields."""

import math
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from itertools import accumulate
from typing import Annotated, Any, Literal, NamedTuple, Self, TypeVar, get_args

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    ValidationInfo,
    model_validator,
)

from tokacore.errors import unknown
from tokacore.layout import Layout
from tokacore.records import Record

Block = Literal["encoder", "backbone", "heads", "adapters"]
BLOCKS: tuple[Block, ...] = get_args(Block)
T = TypeVar("T")


def _listed(value: Any) -> Any:
    """On a command line a list is `a,b`, or `[a,b]` once the shell has eaten its quotes."""
    return value.strip("[]").replace(",", " ").split() if isinstance(value, str) else value


def _check_pattern(pattern: str, info: ValidationInfo) -> str:
    """The context, if there is one, lists the signals."""
    if info.context and not any(matches(name, pattern) for name in info.context):
        raise ValueError(unknown("signal", pattern, info.context))
    return pattern


def _check_choice(word: str, info: ValidationInfo) -> str:
    _check_pattern(word.removeprefix("-"), info)
    return word


Share = Annotated[float, Field(ge=0, lt=1)]
Many = Annotated[tuple[T, ...], BeforeValidator(_listed)]
Pattern = Annotated[str, AfterValidator(_check_pattern)]
Choice = Annotated[Many[Annotated[str, AfterValidator(_check_choice)]], Field(min_length=1)]


def matches(name: str, pattern: str) -> bool:
    return pattern == "all" or fnmatchcase(name, pattern)


def matching(name: str, table: Mapping[str, T]) -> list[T]:
    """The entries that apply to a signal, the most particular last: `all`, patterns by length, then its name."""
    keys = sorted(table, key=lambda key: (key != "all", key == name, len(key), key))
    return [table[key] for key in keys if matches(name, key)]


def overlaid(options: dict[str, Any], more: dict[str, Any]) -> dict[str, Any]:
    """A codec's options under later ones. Those of another kind of codec go."""
    return options | more if more.get("kind", options.get("kind")) == options.get("kind") else more


def chosen(names: Iterable[str], words: tuple[str, ...]) -> list[str]:
    minus = [word[1:] for word in words if word.startswith("-")]
    plus = [word for word in words if not word.startswith("-")] or ["all"]
    return [name for name in names if any(matches(name, p) for p in plus) and not any(matches(name, m) for m in minus)]


class Subset(Record):
    """Signal names or shell patterns. A minus leaves out."""

    inputs: Choice = ("all",)  # and actuators
    outputs: Choice = ("all",)

    def of(self, layout: Layout) -> Layout:
        return layout.only(chosen(layout.tokens, self.inputs), chosen(layout.targets, self.outputs))


class Codecs(Record):
    """The options of codecs that replace the cache's, by signal or pattern."""

    tokens: dict[Pattern, dict[str, Any]] = {}
    targets: dict[Pattern, dict[str, Any]] = {}
    sample: PositiveInt = 100_000


class Architecture(Record):
    width: PositiveInt
    layers: PositiveInt
    heads: PositiveInt
    feedforward: PositiveInt
    dropout: Share
    attention_dropout: Share
    adapter_buckets: tuple[tuple[PositiveInt, NonNegativeInt], ...]
    spans: Annotated[Many[Annotated[float, Field(gt=0, le=1e4)]], Field(max_length=64)] = ()
    bottleneck: bool = False

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"width ({self.width}) must be a multiple of heads ({self.heads})")
        return self

    def adapter_width(self, size: int) -> int:
        """The hidden size; 0 is linear, as every adapter is without buckets."""
        largest = self.width if self.adapter_buckets else 0
        return next((hidden for most, hidden in sorted(self.adapter_buckets) if size <= most), largest)


class Stage(Record):
    share: NonNegativeFloat  # of the epochs
    freeze: Many[Block] = ()
    rates: dict[Block, NonNegativeFloat] = {}


class Phase(NamedTuple):
    """A stage, worked out."""

    epochs: int
    rates: dict[Block, float]  # of the blocks that learn


class Training(Record):
    epochs: PositiveInt
    batch_size: PositiveInt
    batch_unit: Literal["windows", "shots"]
    accumulate: PositiveInt
    min_steps: PositiveInt
    shots: NonNegativeInt
    patience: PositiveInt
    schedule: Literal["cosine", "constant"]
    warmup: Share
    weight_decay: NonNegativeFloat
    clip: NonNegativeFloat
    token_dropout: Share
    chunk_dropout: Share
    target_dropout: Share
    precision: Literal["auto", "bfloat16", "float32"]
    rates: dict[Block, NonNegativeFloat]
    freeze: Many[Block]
    stages: dict[int, Stage] = {}
    loss: Literal["squared", "score"] = "squared"
    shift: bool = False
    weights: dict[Pattern, NonNegativeFloat] = {}

    @model_validator(mode="after")
    def _check_stages(self) -> Self:
        if not self.phases or not all(phase.rates for phase in self.phases):
            raise ValueError("nothing would learn: give some stage a share, and leave a block unfrozen in each")
        return self

    @property
    def phases(self) -> list[Phase]:
        """The stages that get an epoch. With too few epochs for all, the earliest go without."""
        stages = [stage for _, stage in sorted(self.stages.items()) if stage.share] if self.stages else [Stage(share=1)]
        totals, phases, begun = list(accumulate(stage.share for stage in stages)), [], 0
        for number, (stage, total) in enumerate(zip(stages, totals, strict=True), 1):
            end = min(math.ceil(self.epochs * total / totals[-1] - 1e-9), self.epochs - len(stages) + number)
            if end > begun:
                rates = self.rates | stage.rates
                phases.append(Phase(end - begun, {b: rates[b] for b in BLOCKS if b not in self.freeze + stage.freeze}))
                begun = end
        return phases

    def weight(self, output: str) -> float:
        return [1.0, *matching(output, self.weights)][-1]


class Network(Record):
    """Another package's model."""

    kind: str = ""  # its entry point
    options: dict[str, Any] = {}
    code: str = ""  # a fingerprint of its module, which the planner fills in


class Job(Record):
    seed: NonNegativeInt
    model: Architecture | None  # of the transformer
    network: Network | None = None  # with neither, it is the CNN
    load: tuple[Block, ...] = ()  # from a pretrained model
    signals: Subset = Subset()
    codecs: Codecs = Codecs()
    train: Training

    @property
    def is_cnn(self) -> bool:
        return not self.model and not self.network

    @property
    def has_spans(self) -> bool:
        return bool(self.model and self.model.spans)
