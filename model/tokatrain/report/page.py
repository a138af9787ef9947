"""A report's web page, which holds its own figures, and the same figures as files."""

import base64
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import jinja2
from matplotlib import rc_context
from matplotlib.figure import Figure

from tokacore.drawing import STYLE, comparison
from tokacore.errors import UserError
from tokacore.files import atomic, write_text
from tokacore.pairs import load_pairs
from tokacore.tasks import in_order
from tokacore.terminal import progress
from tokatrain.report import charts
from tokatrain.report.figure import improvement
from tokatrain.report.sensors import Sensors
from tokatrain.report.sheet import Sheet
from tokatrain.report.tables import FIGURES, PAGE, TABLES, clear_page, method
from tokatrain.results import EXAMPLES, task_folder
from tokatrain.table import verdict

Drawn = tuple[str, str, Figure | None]  # a file's stem, a caption, and the figure if there is anything to draw


@dataclass(frozen=True)
class Picture:
    caption: str
    png: str  # in base 64


def write_page(sheet: Sheet, out: Path, *, pdf: bool) -> Path:
    clear_page(out)
    _unused(out / PAGE)
    footer, written, pictures = verdict(sheet.origins), list[str](), dict[str, list[Picture]]()
    names = in_order(name for column in sheet.columns.values() for name in column.results)
    sections = {"Overview": _overview(sheet, footer)} | {f"Task {name}": _task(sheet, name, footer) for name in names}
    with rc_context(STYLE):
        for title, figures in progress(
            "Drawing", len(sections), "task", iterable=sections.items(), delay=2, leave=False
        ):
            for stem, caption, figure in figures:
                if not figure:
                    continue
                for kind in ("png", "pdf")[: 1 + pdf]:
                    written.append(_unused(out / FIGURES / f"{stem}.{kind}").name)
                    write_text(out / FIGURES / ".written", "\n".join(written))
                    with atomic(out / FIGURES / written[-1]) as scratch:
                        figure.savefig(scratch, format=kind, dpi=110)
                png = base64.b64encode((out / FIGURES / f"{stem}.png").read_bytes()).decode()
                pictures.setdefault(title, []).append(Picture(caption, png))
    tables = [table for make in TABLES.values() if (table := make(sheet, "NRMSE")).rows]
    template = jinja2.Template(Path(__file__).with_suffix(".html").read_text(), autoescape=True)
    page = template.render(
        models=list(sheet.columns), verdict=footer, method=method(sheet), tables=tables, pictures=pictures
    )
    write_text(out / PAGE, page)
    return out / PAGE


def _unused(path: Path) -> Path:
    if path.exists():
        raise UserError(f"{path} is not a report's: move it, or pass another --out")
    return path


def _overview(sheet: Sheet, footer: str) -> Iterator[Drawn]:
    yield "scores", "Scores with their 95% intervals. Published ones are hollow.", charts.scores(sheet, footer)
    yield "figure2", "Improvement over the baseline, as in TokaMind's Figure 2.", improvement(sheet)
    caption = "Error against forecast horizon, over all test windows at once, averaged over each task's signals."
    yield "horizon", caption, charts.horizons(sheet, footer)
    caption = "Learning curves. The transformer's loss is on coefficients, and does not compare with other models'."
    yield "learning", caption, charts.learning(sheet, footer)


def _task(sheet: Sheet, task: str, footer: str) -> Iterator[Drawn]:
    caption = "Each signal's error. The floor is what the cache's codec alone loses."
    yield f"{task}-signals", caption, charts.signal_errors(sheet, task, footer)
    results = sheet.results_of(task)
    files = {label: task_folder(sheet.columns[label].folder, task) / EXAMPLES for label in results}
    if drawn := [label for label in results if files[label].exists()]:
        best = min(drawn, key=lambda label: results[label].task.means[0])
        caption = f"{best}, the best model on this task, over the measured signals. Its windows are laid end to end."
        yield f"{task}-shots", caption, comparison(load_pairs(files[best]), f"predicted by {best}", footer)
    swept = {sheet.columns[label].training(task).resolve(): label for label in reversed(results)}
    for folder, label in reversed(swept.items()):
        if (sensors := Sensors.load(folder)) and sensors.identity == results[label].origin.identity:
            figure = charts.worth(sensors, f"{label} on task {task}", footer)
            yield f"{task}-sensors-{list(results).index(label) + 1}", f"{label}: {sensors.table().caption}", figure
