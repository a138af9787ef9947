"""Signals beside their predictions or reconstructions, each drawn as what it is."""

import math
import textwrap
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from numpy.typing import ArrayLike, NDArray

from tokacore.pairs import Pair

BOUNDARY = ("equilibrium-lcfs_r", "equilibrium-lcfs_z")
SHOWN = 3  # channels of a trace, or times of a profile
TRUE: dict[str, Any] = {"linewidth": 3, "alpha": 0.35}
OTHER: dict[str, Any] = {"linewidth": 0.9}
STYLE: dict[Any, Any] = {
    "font.size": 9,
    "axes.titlesize": 9,
    "legend.fontsize": 7.5,
    "legend.edgecolor": "none",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.limits": (-3, 4),
    "axes.titley": 1.04,  # a fixed place saves measuring every label
}
COLUMN, SHORT, TALL = 4.2, 2.35, 4.8  # inches

Panel = tuple[float, Callable[[Axes], None]]  # its height


def plain(text: str) -> str:
    """Between dollar signs, matplotlib would read a formula."""
    return text.replace("$", r"\$")


def comparison(columns: Mapping[str, Mapping[str, Pair]], other: str, footer: str) -> Figure:
    """A titled column for each shot, or several for a lone one. `other` says what the thin lines are."""
    panels = [list(_panels(pairs, other)) for pairs in columns.values()]
    if len(panels) > 1:
        rows = [list(row) for row in zip(*panels, strict=True)]
    else:
        kinds = ([panel for panel in panels[0] if panel[0] == height] for height in (SHORT, TALL))
        rows = [alike[first : first + 3] for alike in kinds for first in range(0, len(alike), 3)]
    heights = [max(height for height, _ in row) for row in rows]
    width, height = COLUMN * max(2, *map(len, rows)), sum(heights) + 1.0
    figure, top = Figure(figsize=(width, height)), height - 0.7
    for row, room in zip(rows, heights, strict=True):
        top -= room
        for column, (_, draw) in enumerate(row):
            box = (COLUMN * column + 0.75, top + 0.45, COLUMN - 0.95, room - 0.95)
            draw(figure.add_axes(tuple(np.divide(box, (width, height, width, height)))))
    for column, title in enumerate(columns):
        at = (COLUMN * column + 0.75) / width, 1 - 0.58 / height
        figure.text(*at, plain(title), fontsize=11, fontweight="bold")
    handles = [Line2D([], [], color="black", **style) for style in (TRUE, OTHER)]
    figure.legend(handles, ["true", plain(other)], loc="upper center", ncols=2, fontsize=10)
    figure.text(0.5, 0.1 / height, plain(footer), ha="center", fontsize=8)
    return figure


def _panels(pairs: Mapping[str, Pair], other: str) -> Iterator[Panel]:
    outline = [pairs[name] for name in BOUNDARY if name in pairs and pairs[name].signal.steps.points]
    if len(outline) == 2:
        yield TALL, partial(_boundary, outline[0], outline[1])
    for name, pair in pairs.items():
        signal = pair.signal
        if len(outline) == 2 and name in BOUNDARY:
            continue
        if len(signal.stored.grid) == 2:
            yield TALL, partial(_contours, pair)
        elif signal.modality == "video":
            yield SHORT, partial(_image, pair, pair.true, "true")
            yield SHORT, partial(_image, pair, pair.other, other)
        else:
            yield SHORT, partial(_profiles if signal.stored.grid else _traces, pair)


def _label(axes: Axes, title: str, x: str, y: str) -> None:
    axes.set_title(plain(textwrap.fill(title, 48)))
    axes.set_xlabel(plain(x))
    axes.set_ylabel(plain(y.replace(" ** ", "^")))
    axes.locator_params(nbins=5)


def _moments(pair: Pair, count: int) -> NDArray[np.intp]:
    """Samples spread over the time in which something was measured."""
    return _spread(np.isfinite(pair.true).any(axis=(1, 2)), count)


def _spread(flags: ArrayLike, count: int) -> NDArray[np.intp]:
    found = np.flatnonzero(flags)
    return np.unique(found[np.arange(1, count + 1) * len(found) // (count + 1)]) if len(found) else found


def _traces(pair: Pair, axes: Axes) -> None:
    """A few channels, spread over those that were measured."""
    signal, true, other = pair.signal, pair.true[..., 0], pair.other[..., 0]
    channels = _spread(np.isfinite(true).any(axis=0), SHOWN)
    long = len(pair.time) > 8 * len(np.unique(pair.piece))  # short windows read better as one line
    back = np.diff(pair.time) <= 0  # the last window may overlap the one before it
    breaks = np.flatnonzero(back | (np.diff(pair.piece) != 0) & long) + 1
    lines = []
    for number, channel in enumerate(channels):
        time, *both = (np.insert(x, breaks, np.nan) for x in (pair.time, true[:, channel], other[:, channel]))
        axes.plot(time, both[0], color=f"C{number}", **TRUE)
        lines += axes.plot(time, both[1], color=f"C{number}", **OTHER)
    _label(axes, signal.name, "time (s)", signal.units)
    if signal.axes and lines:
        axes.legend(lines, [plain(str(label)) for label in next(iter(signal.axes.values()))[channels]], loc="best")


def _profiles(pair: Pair, axes: Axes) -> None:
    ((dim, positions),) = pair.signal.axes.items()
    for number, at in enumerate(_moments(pair, SHOWN)):
        axes.plot(positions, pair.true[at, :, 0], color=f"C{number}", **TRUE)
        axes.plot(positions, pair.other[at, :, 0], color=f"C{number}", label=f"{pair.time[at]:.3f} s", **OTHER)
    _label(axes, pair.signal.name, _metres(dim), pair.signal.units)
    if axes.lines:
        axes.legend(loc="best")


def _metres(dim: str) -> str:
    return {"major_radius": "R", "z": "Z"}.get(dim, dim) + " (m)"


def _contours(pair: Pair, axes: Axes) -> None:
    (up, z), (across, r) = pair.signal.axes.items()
    title, turned = pair.signal.name, across.lower() in ("z", "height")
    if turned:
        (up, z), (across, r) = (across, r), (up, z)
    true, other = (values.swapaxes(1, 2) if turned else values for values in (pair.true, pair.other))
    for at in _moments(pair, 1):
        low, high = np.nanpercentile(true[at], [5, 99])
        levels = np.unique(np.linspace(low, high, 9))
        axes.contour(r, z, true[at], levels, colors="C0", linestyles="solid", linewidths=3, alpha=0.35)
        axes.contour(r, z, other[at], levels, colors="C3", linestyles="solid", linewidths=0.9)
        title += f" at {pair.time[at]:.3f} s; contours from {levels[0]:.2g} to {levels[-1]:.2g} {pair.signal.units}"
    _label(axes, title, _metres(across), _metres(up))
    axes.set_aspect("equal")


def _boundary(r: Pair, z: Pair, axes: Axes) -> None:
    for number, at in enumerate(_moments(r, SHOWN) if len(z.time) else ()):
        there, closed = np.abs(z.time - r.time[at]).argmin(), [*range(r.true.shape[1]), 0]
        axes.plot(r.true[at, closed, 0], z.true[there, closed, 0], color=f"C{number}", **TRUE)
        label = f"{r.time[at]:.3f} s"
        axes.plot(r.other[at, closed, 0], z.other[there, closed, 0], color=f"C{number}", label=label, **OTHER)
    _label(axes, "plasma boundary", "R (m)", "Z (m)")
    axes.set_aspect("equal")
    if axes.lines:
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1))


def _image(pair: Pair, values: NDArray[np.float32], kind: str, axes: Axes) -> None:
    """A spectrogram of the mean over channels, or one frame. The measured values set the colours of both."""
    signal, moments = pair.signal, _moments(pair, 1)
    if not len(moments):
        return _label(axes, f"{signal.name}, {kind}", "", "")
    if signal.steps.frame:
        true, shown = (np.ma.masked_invalid(x).mean(axis=1).filled(np.nan).T for x in (pair.true, values))
        high = max(np.nanmax(true), math.ulp(0.0) * 1e9)
        norm: Normalize = LogNorm(high / 1e5, high, clip=True)
        mesh = axes.pcolormesh(
            pair.time, signal.axes["frequency"] / 1e3, shown.clip(high / 1e5), norm=norm, rasterized=True
        )
        _label(axes, f"{signal.name}, {kind}", "time (s)", "frequency (kHz)")
    else:
        true, (up, across) = pair.true[moments[0]], signal.axes
        mesh = axes.pcolormesh(values[moments[0]], norm=Normalize(np.nanmin(true), np.nanmax(true)), rasterized=True)
        _label(axes, f"{signal.name} at {pair.time[moments[0]]:.3f} s, {kind}", across, up)
    axes.figure.colorbar(mesh, ax=axes, label=plain(signal.units), fraction=0.18, aspect=12)
    return None
