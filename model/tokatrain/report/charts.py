"""A report's charts of scores, losses, horizons and sensors."""

import json
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter, MaxNLocator

from tokacore.drawing import plain
from tokacore.tasks import PRETRAIN, in_order
from tokatrain.report.sensors import Sensors
from tokatrain.report.sheet import Estimate, Line, Sheet
from tokatrain.results import REFERENCES

WIDTH = 12.6  # inches
MOST_BARS = 40
_REFERENCES = {"mean": ("0.6", "s", ":"), "persistence": ("0.3", "^", "--"), "floor": ("black", "|", "-.")}


def style(sheet: Sheet, of: str, **changes: object) -> dict[str, Any]:
    """A model keeps its colour throughout a report."""
    trained = [other for other, column in sheet.columns.items() if column.name not in REFERENCES]
    colour, marker, dashes = _REFERENCES.get(sheet.columns[of].name) or (f"C{trained.index(of)}", "o", "-")
    return {"color": colour, "marker": marker, "linestyle": dashes, "label": of, **changes}


def _figure(height: float, footer: str, left: float = 0.8) -> Figure:
    """Margins are in inches, since fitting them to the labels takes longer than the drawing."""
    figure = Figure(figsize=(WIDTH, height + 1.4))
    figure.subplots_adjust(left / WIDTH, 0.75 / (height + 1.4), 0.985, 1 - 0.65 / (height + 1.4), 0.25, 0.5)
    figure.text(0.5, 0.08 / (height + 1.4), plain(footer), ha="center", fontsize=8)
    return figure


def _legend(figure: Figure) -> Figure:
    entries = {
        name: handle for axes in figure.axes for handle, name in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    entries = dict(sorted(entries.items(), key=lambda entry: entry[0].endswith("published")))
    figure.legend(entries.values(), entries, loc="upper center", ncols=min(6, max(1, len(entries))), fontsize=8.5)
    return figure


def _dots(sheet: Sheet, lines: list[Line], footer: str) -> Figure:
    """A row for each line, with each model's interval, and the published scores hollow."""
    labels = list(sheet.columns)
    trained = [label for label in labels if sheet.columns[label].name not in REFERENCES]
    row = max(0.3, 0.11 * len(trained))
    figure = _figure(row * len(lines) + 0.3, footer, 0.5 + 0.072 * max(len(line.label) for line in lines))
    axes = figure.subplots()
    for label in labels:
        shift = 0.6 * ((trained.index(label) + 0.5) / len(trained) - 0.5) if label in trained else 0
        draws = {y + shift: sheet.draws(label, line, "NRMSE") for y, line in enumerate(lines)}
        found = {y: Estimate.of(values) for y, values in draws.items() if values is not None}
        look = style(sheet, label, linestyle="", markersize=11 if label == "floor" else 5)
        if found:
            axes.plot([estimate.value for estimate in found.values()], list(found), **look)
        _intervals(axes, found if label in trained else {}, look["color"])
        _published(axes, sheet, label, lines, shift, look)
    for name, marker in zip(sheet.rivals, "DvPX*hp<>", strict=False):
        _published(axes, sheet, name, lines, 0, {"color": "C9", "marker": marker, "linestyle": "", "markersize": 5})
    axes.set_yticks(range(len(lines)), [line.label for line in lines])
    axes.set(ylim=(len(lines) - 0.4, -0.6), xlabel="NRMSE", xlim=(-0.01 * axes.get_xlim()[1], None))
    axes.grid(axis="y", color="0.92")
    return _legend(figure)


def _intervals(axes: Axes, estimates: dict[float, Estimate], colour: str) -> None:
    if spans := [(y, one.low, one.high) for y, one in estimates.items() if one.low is not None]:
        axes.hlines(*np.array(spans, float).T, color=colour, linewidth=1)


def _published(axes: Axes, sheet: Sheet, name: str, lines: list[Line], shift: float, look: dict[str, Any]) -> None:
    scores = {y + shift: score for y, line in enumerate(lines) if (score := sheet.published_score(name, line))}
    if scores:
        look = {**look, "fillstyle": "none", "label": f"{name}, published"}
        axes.plot(list(scores.values()), list(scores), **look)


def scores(sheet: Sheet, footer: str) -> Figure:
    return _dots(sheet, sheet.lines(sheet.columns), footer)


def signal_errors(sheet: Sheet, task: str, footer: str) -> Figure:
    signals = sorted({signal for result in sheet.results_of(task).values() for signal in result.signals})
    return _dots(sheet, [Line(signal, (task,), signal) for signal in signals], footer)


def _grid(titles: Iterable[str], footer: str, x: str, y: str) -> tuple[Figure, list[Axes]]:
    titles = list(titles)
    columns = 3 if len(titles) in (1, 2, 3, 5, 6, 9) else 4
    rows = math.ceil(len(titles) / columns)
    figure = _figure(2.6 * rows - 0.6, footer)
    panels = [figure.add_subplot(rows, columns, i, title=title, xlabel=x) for i, title in enumerate(titles, 1)]
    for axes in panels[::columns]:
        axes.set_ylabel(y)
    return figure, panels


def learning(sheet: Sheet, footer: str) -> Figure | None:
    logs: dict[str, dict[str, list[dict[str, Any]]]] = {}
    for label, column in sheet.columns.items():
        for task in (PRETRAIN, *column.results):
            if (log := column.training(task) / "log.jsonl").exists():
                logs.setdefault(task, {})[label] = list(map(json.loads, log.read_bytes().splitlines()))
    if not logs:
        return None
    figure, panels = _grid(in_order(logs), footer, "epoch", "loss")
    for task, axes in zip(in_order(logs), panels, strict=True):
        for label, epochs in logs[task].items():
            for key, name, dashes in (("loss", "training", ":"), ("val_loss", "validation", "-")):
                look = style(sheet, label, label=f"{label}, {name}", linestyle=dashes, markersize=2)
                axes.plot(*np.array([(epoch["epoch"], epoch[key]) for epoch in epochs], float).T, **look)
        axes.set_yscale("log")
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter(_Minor(minor_thresholds=(1, 0.4)))
    return _legend(figure)


class _Minor(LogFormatter):
    """Plain numbers, on those minor ticks that matplotlib would label."""

    def __call__(self, x: float, pos: int | None = None) -> str:
        return f"{x:g}" if super().__call__(x, pos) else ""


def horizons(sheet: Sheet, footer: str) -> Figure | None:
    """For each task that looks ahead, the mean over its signals at the times that all of them span."""
    curves: dict[str, dict[str, tuple[Any, Any]]] = {}
    for task in in_order(name for column in sheet.columns.values() for name in column.results):
        for label, result in sheet.results_of(task).items():
            own = [np.transpose(output.horizon) for output in result.signals.values()]
            seconds = min(own, key=lambda curve: curve.shape[1])[0]
            if len(seconds) > 1 and seconds[-1] > 0:
                nrmse = np.mean([np.interp(seconds, *curve) for curve in own], axis=0)
                curves.setdefault(task, {})[label] = 1e3 * seconds, nrmse
    if not curves:
        return None
    figure, panels = _grid(curves, footer, "time after the cut (ms)", "NRMSE")
    for own_curves, axes in zip(curves.values(), panels, strict=True):
        for label, curve in own_curves.items():
            axes.plot(*curve, **style(sheet, label, marker=""))
        axes.set_ylim(bottom=0)
    return _legend(figure)


def worth(sensors: Sensors, title: str, footer: str) -> Figure:
    losses, rises = sensors.losses[:MOST_BARS], sensors.rises()[:MOST_BARS]
    labels = [plain(f"{loss.signal}: {loss.channel:.40}" if loss.channel else loss.signal) for loss in losses]
    figure = _figure(0.24 * len(losses), footer, min(7, 0.5 + 0.072 * max(map(len, labels))))
    axes = figure.subplots()
    axes.barh(range(len(losses)), [rise.value for rise in rises], color=["C9" if x.channel else "C0" for x in losses])
    _intervals(axes, dict(enumerate(rises)), "black")
    axes.axvline(0, color="black", linewidth=0.8)
    axes.set_yticks(range(len(losses)), labels)
    axes.set(ylim=(len(losses) - 0.4, -0.6), xlabel="rise in NRMSE without it", title=title)
    return figure
