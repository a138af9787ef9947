"""Putting a signal's channels in the benchmark's order and units."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokacore.catalogue import Signal, level2
from tokacore.errors import UserError, some
from tokacore.prepare import Floats


def labels_of(axis: NDArray[Any]) -> list[str]:
    """Some are whole numbers, which may have been read as floats."""
    return [label.strip().removesuffix(".0") for label in axis.astype(str).tolist()]


def by_own_label(values: Floats, labels: list[str], signal: Signal) -> Floats:
    """As `by_label` for a user's signal, whose labels are spelled alike in every shot."""
    if not labels:
        return values
    rows = {label.lower(): row for row, label in enumerate(labels)}
    places = np.array([rows.get(label.lower(), -1) for label in labels_of(np.array(signal.stored.channels))])
    if len(rows) != len(values) or places.max() < 0:
        raise UserError(f"its channels, {some(labels)}, are repeated or none of {some(signal.stored.channels)}")
    return np.where(places[:, None] < 0, np.nan, values[places])


def by_label(values: Floats, labels: list[str], signal: Signal, is_level2: bool) -> Floats:
    """(stored channel, T) to (channel, T), NaN for a missing one. `labels` is empty if the shot has none."""
    stored, other = signal.stored, level2(signal)
    count = len(stored.channels or other.channels)
    if labels and len(labels) != len(values):
        raise UserError(f"it has {len(values)} channels and {len(labels)} labels")
    places = {
        label.lower(): i
        for spelling in (stored.channels, stored.early_channels, other.channels)
        for i, label in enumerate(spelling)
    }
    known = {row: places[label.lower()] for row, label in enumerate(labels) if label.lower() in places}
    if other.divisor:  # here the layouts differ in scale, so every sign must agree on which one this is
        spelled = {label.lower() for label in other.channels}.intersection(map(str.lower, labels))
        if bool(spelled) != is_level2 and (known or stored.channels):
            labelled, arranged = ("level2", "tokamark/v1") if spelled else ("tokamark/v1", "level2")
            raise UserError(f"its labels are like {labelled}'s and the shot is like {arranged}'s, whose units differ")
    if len(set(known.values())) < len(known):  # axes that were merged and padded list a channel under each spelling
        known = {row: place for row, place in known.items() if not np.isnan(values[row]).all()}
    if len(set(known.values())) < len(known):
        raise UserError(f"two of its channels have the same label: {some(labels, 40)}")

    # Spelling varies between shots, so labels that we do not know keep their stored order, if nothing contradicts it.
    in_order = len(values) == count and all(row == place for row, place in known.items())
    if not in_order or {*other.extra}.intersection(labels):
        strange = [row for row in range(len(values)) if row not in known and not np.isnan(values[row]).all()]
        names = [labels[row] if labels else "one with no label" for row in strange]
        if stored.channels and len(known) < count and (names := [name for name in names if name not in other.extra]):
            raise UserError(f"it has {len(values)} channels for {count}, and {names[0]} is not among the catalogue's")
        placed = np.full((count, values.shape[-1]), np.nan)
        placed[list(known.values())] = values[list(known)]
        values = placed
    return values / np.array(other.divisor)[:, None] if is_level2 and other.divisor else values


def by_radius(values: Floats, radii: Floats, signal: Signal) -> Floats:
    """(stored radius, T) to (radius, T): each of v1's takes the nearest, or NaN if none is within half a spacing."""
    first, step = level2(signal).radii
    distance = np.abs(np.nan_to_num(radii, nan=np.inf) - (first + step * np.arange(signal.stored.shape[0]))[:, None])
    near = distance.min(axis=1, initial=np.inf) <= 0.501 * step
    if len(radii) != len(values) or not near.any():
        raise UserError(f"its radii do not match its channels, or are not metres from {first:g} up")
    return np.where(near[:, None], values[distance.argmin(axis=1)], np.nan)
