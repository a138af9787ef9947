"""What a model is not shown: whole signals, some of their channels, or a random share of its tokens."""

import re
from collections.abc import Iterable
from typing import Self

import numpy as np
from numpy.typing import NDArray

from tokacore.catalogue import Signal
from tokacore.errors import UserError, unknown
from tokacore.layout import Layout
from tokacore.records import Record
from tokatrain.job import Share

BLOCK = 64  # windows whose tokens are drawn together


class Blind(Record):
    signals: tuple[str, ...] = ()
    channels: dict[str, tuple[int, ...]] = {}  # along a signal's first axis
    tokens: Share = 0.0
    seed: int = 0

    def within(self, layout: Layout) -> Self:
        """What applies to a task. A signal without any of its channels is absent."""
        given = [name for name in layout.tokens if name not in self.signals]
        some = {name: self.channels[name] for name in given if name in self.channels}
        partly = {name: dead for name, dead in some.items() if len(dead) < layout.signals[name].shape[0]}
        absent = [name for name in layout.tokens if name not in given or name in some.keys() - partly]
        return self.model_copy(update={"signals": tuple(absent), "channels": partly})

    def kept(self, windows: NDArray[np.int64], slots: int) -> NDArray[np.bool_]:
        """(window, slot). A window loses the same tokens however the windows are batched."""
        blocks, which = np.unique(windows // BLOCK, return_inverse=True)
        draws = [np.random.default_rng([self.seed, block]).random((BLOCK, slots)) >= self.tokens for block in blocks]
        return np.asarray(np.stack(draws)[which, windows % BLOCK])


def named_channels(texts: Iterable[str], signals: dict[str, Signal]) -> dict[str, tuple[int, ...]]:
    """From texts such as `pf_active-coil_current:0,4-6`. A channel is a label, or a number from 0."""
    found: dict[str, set[int]] = {}
    for text in texts:
        name, _, words = (part.strip() for part in text.partition(":"))
        if not words:
            raise UserError(f"--drop-channels {text}: write SIGNAL:CHANNEL,CHANNEL, or drop a signal with --inputs")
        if name not in signals:
            raise UserError(f"--drop-channels: {unknown('input', name, signals)}")
        for word in words.split(","):
            found.setdefault(name, set()).update(_channels(word.strip(), signals[name]))
    return {name: tuple(sorted(channels)) for name, channels in sorted(found.items())}


def _channels(word: str, signal: Signal) -> range:
    labels, count = [label.lower() for label in signal.stored.channels], signal.shape[0]
    if word.lower() in labels:
        return range(at := labels.index(word.lower()), at + 1)
    numbers = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", word)
    if numbers and (first := int(numbers[1])) <= (last := int(numbers[2] or first)) < count:
        return range(first, last + 1)
    raise UserError(f"{signal.name}: {unknown('channel', word, [*signal.stored.channels, f'0-{count - 1}'])}")
