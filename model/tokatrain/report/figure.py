"""TokaMind's Figure 2: each model's improvement over the CNN, by group."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tokacore.tasks import by_group, is_whole
from tokatrain.report.sheet import METRICS, Estimate, Line, Sheet
from tokatrain.results import REFERENCES
from tokatrain.table import verdict


def improvement(sheet: Sheet) -> Figure | None:
    """Without a CNN, the mean predictor is the baseline. With neither, or nothing to set against it, there is none."""
    baseline = next((label for label in ("CNN", "mean") if label in sheet.columns), None)
    labels = [label for label, column in sheet.columns.items() if label != baseline and column.name not in REFERENCES]
    scored = {name for label in labels for name in sheet.columns[label].results}
    if not baseline or not (groups := by_group(scored & sheet.columns[baseline].results.keys())):
        return None
    own, lines = groups.pop("own", []), []
    for group, names in groups.items():
        lines.append(Line(f"Group {group}" + f"\n({', '.join(names)})" * (not is_whole(group, names)), tuple(names)))
    lines += [Line(name, (name,)) for name in own]

    figure = Figure(figsize=(11, 4.4), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for axes, metric in zip(panels, METRICS, strict=True):
        _bars(axes, sheet, baseline, labels, lines, metric)
    panels[0].set_ylabel(f"Improvement over the {baseline}, %")
    handles, names = panels[0].get_legend_handles_labels()
    legend = dict(sorted(zip(names, handles, strict=True), key=lambda entry: entry[0] == "published"))
    figure.legend(legend.values(), legend, loc="outside upper center", ncols=max(1, len(legend)), frameon=False)
    footer = f"95% paired bootstrap intervals over {len(sheet.shots):,} shots; {sheet.protocol} protocol."
    if sheet.protocol == "revised" and "published" in legend:
        footer += " The published CNN is a later design than ours."
    figure.supxlabel(f"{footer}\n{verdict(sheet.origins)}", fontsize="small", wrap=True)
    return figure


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
