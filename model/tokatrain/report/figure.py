"""TokaMind's Figure 2: each model's improvement over the CNN, by group."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tokacore.files import atomic
from tokacore.tasks import tasks
from tokatrain.report.sheet import METRICS, Estimate, Line, Sheet
from tokatrain.report.tables import FIGURES
from tokatrain.results import REFERENCES
from tokatrain.table import verdict


def write_figure(sheet: Sheet, out: Path) -> None:
    """Without a CNN, the mean predictor is the baseline. With neither, or nothing to set against it, there is none."""
    baseline = next((label for label in ("CNN", "mean") if label in sheet.columns), None)
    labels = [label for label, column in sheet.columns.items() if label != baseline and column.name not in REFERENCES]
    if not baseline or not labels:
        return
    groups: dict[str, list[str]] = {}
    for name in sheet.columns[baseline].results:
        if any(name in sheet.columns[label].results for label in labels):
            groups.setdefault(tasks()[name].group, []).append(name)
    lines = []
    for group, names in groups.items():
        whole = len(names) == sum(task.group == group for task in tasks().values())
        lines.append(Line(f"Group {group}" + ("" if whole else f"\n({', '.join(names)})"), tuple(names)))

    figure = Figure(figsize=(11, 4.4), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for axes, metric in zip(panels, METRICS, strict=True):
        _bars(axes, sheet, baseline, labels, lines, metric)
    panels[0].set_ylabel(f"Improvement over the {baseline}, %")
    handles, names = panels[0].get_legend_handles_labels()
    legend = dict(sorted(zip(names, handles, strict=True), key=lambda entry: entry[0] == "published"))
    figure.legend(legend.values(), legend, loc="outside upper center", ncols=len(legend), frameon=False)
    footer = f"95% paired bootstrap intervals over {len(sheet.shots):,} shots; {sheet.protocol} protocol."
    if sheet.protocol == "revised" and "published" in legend:
        footer += " The published CNN is a later design than ours."
    figure.supxlabel(f"{footer}\n{verdict(sheet.origins)}", fontsize="small", wrap=True)
    for name in FIGURES:
        with atomic(out / name) as scratch:
            figure.savefig(scratch, format=Path(name).suffix[1:], dpi=150)


def _bars(axes: Axes, sheet: Sheet, baseline: str, labels: list[str], lines: list[Line], metric: str) -> None:
    width = 0.8 / len(labels)
    for i, label in enumerate(labels):
        for j, line in enumerate(lines):
            if not (pair := sheet.pair(label, baseline, line, metric)):
                continue
            x, gain = j - 0.4 + (i + 0.5) * width, Estimate.of(100 * (1 - pair[0] / pair[1]))
            axes.bar(x, gain.value, 0.9 * width, color=f"C{i}", label=label)
            if gain.low is not None and gain.high is not None:
                axes.vlines(x, gain.low, gain.high, color="black", linewidth=1)
            ours, theirs = (sheet.published_score(name, line) for name in (label, baseline))
            if metric == "NRMSE" and ours and theirs:
                axes.plot(x, 100 * (1 - ours / theirs), "D", color="white", mec="black", ms=5, label="published")
    axes.axhline(0, color="black", linewidth=0.8)
    axes.set_xticks(np.arange(len(lines)), [line.label for line in lines])
    axes.set_title(metric)
    axes.spines[["top", "right"]].set_visible(False)
