"""The score table that `run` and `evaluate` print."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from statistics import fmean

from tabulate import tabulate

from tokacore.tasks import by_group, is_whole, tasks
from tokatrain.results import Origin, Result


@dataclass
class Row:
    task: str
    results: dict[str, Result] = field(default_factory=dict)  # by predictor
    remark: str = ""


def score_table(rows: list[Row], predictors: list[str]) -> str:
    def average(label: str, members: list[Row]) -> list[object]:
        """Only over like with like: a predictor that lacks one of the tasks gets no average."""
        columns = [[row.results[name].task.means[0] for row in members if name in row.results] for name in predictors]
        return [label, None, None, *(fmean(c) if len(c) == len(members) else None for c in columns), ""]

    scored = [row for row in rows if row.results]
    lines: list[list[object]] = []
    for row in rows:
        first = next(iter(row.results.values()), None)
        nrmse = [row.results[name].task.means[0] if name in row.results else None for name in predictors]
        counts = (len(first.shots), sum(first.shots.values())) if first else (None, None)
        lines.append([row.task, *counts, *nrmse, row.remark])
    for group, names in by_group(row.task for row in scored).items():
        if is_whole(group, names):
            lines.append(average(f"group {group}", [row for row in scored if row.task in names]))
    if len(counted := [row for row in scored if row.task in tasks()] or scored) > 1:
        lines.append(average(f"all {len(counted)}", counted))
    table = tabulate(lines, ["task", "shots", "windows", *predictors, ""], floatfmt=".4f", intfmt=",", missingval="-")
    origins = [result.origin for row in scored for result in row.results.values()]
    if not origins:
        return table
    protocol = " and ".join(sorted({origin.protocol for origin in origins}))
    return f"{table}\n\nNRMSE, lower is better, under the {protocol} protocol.\n{verdict(origins)}"


def verdict(origins: Iterable[Origin]) -> str:
    caveats = "; ".join(dict.fromkeys(caveat for origin in origins for caveat in origin.caveats))
    if caveats:
        return f"These scores do not compare with the published tables: {caveats}."
    return "Scores on the benchmark's tasks compare with the published tables."
