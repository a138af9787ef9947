"""TokaMind's Tables 2, 3 and A.1 from our scores, and the paired differences between models."""

import math
from collections.abc import Sequence
from itertools import combinations
from pathlib import Path

from tokacore.tasks import tasks
from tokatrain.report.formats import Cell, Table, write
from tokatrain.report.sheet import METRICS, RESAMPLES, Estimate, Line, Sheet
from tokatrain.results import REFERENCES, Result
from tokatrain.table import verdict

PAGE, FIGURES = "index.html", "figures"


def write_tables(folders: Sequence[Path], out: Path, dataset: str | None = None) -> tuple[Sheet, str]:
    """Returns the scores, and the main tables as text."""
    sheet, main = Sheet.load(folders, dataset), out / "table2.csv"
    before = main.read_bytes() if main.exists() else None
    notes, text = f"{method(sheet)} {verdict(sheet.origins)}", []
    for name, make in TABLES.items():
        tables = [make(sheet, metric) for metric in METRICS]
        write(out / name, tables, notes)
        text += [tables[0].markdown()] if tables[0].rows and name in ("table2", "table3") else []
    if not main.exists() or main.read_bytes() != before:
        clear_page(out)  # drawn from other scores
    return sheet, "\n".join([*text, notes])


def clear_page(out: Path) -> None:
    """Only what an earlier report wrote, since `out` may be a folder of the user's."""
    if (listing := out / FIGURES / ".written").exists():
        for name in listing.read_text().split():
            (out / FIGURES / Path(name).name).unlink(missing_ok=True)
        (out / PAGE).unlink(missing_ok=True)
        listing.unlink()


def method(sheet: Sheet) -> str:
    text = (
        f"The {sheet.protocol} protocol, on {len(sheet.shots):,} shots. Lower is better. In brackets, 95% intervals "
        f"from {RESAMPLES:,} bootstrap resamples of the shots, paired in differences; they do not cover the "
        "training seed."
    )
    if sheet.protocol == "revised" and any(tasks().keys() & column.results for column in sheet.columns.values()):
        text += " The published CNN is a later design than ours, and the other published scores are as reported."
    return text


def models(sheet: Sheet) -> list[str]:
    """The trained models that use the cache's codecs."""
    return [label for label, column in sheet.columns.items() if column.name not in REFERENCES and not column.recoded]


def _score(sheet: Sheet, label: str, line: Line, metric: str) -> dict[str, Cell]:
    """Ours, then the published one. Only NRMSE is published."""
    draws, name = sheet.draws(label, line, metric), sheet.columns[label].name
    published = sheet.published_score(name, line) if metric == "NRMSE" and name == label else None
    return {label: None if draws is None else Estimate.of(draws), f"{label} published": published}


def _difference(sheet: Sheet, first: str, second: str, line: Line, metric: str) -> Cell:
    pair = sheet.pair(first, second, line, metric)
    return Estimate.of(pair[0] - pair[1]) if pair else None


def table2(sheet: Sheet, metric: str) -> Table:
    labels = [label for label, column in sheet.columns.items() if not column.recoded]
    table = Table(f"Table 2: {metric} by task. The best trained model is in bold.", metric)
    table.rivals = [label for label in models(sheet) if sheet.columns[label].has_every_output]
    for line in sheet.lines(labels):
        row: dict[str, Cell] = {"Task": line.label}
        for label in labels:
            row |= _score(sheet, label, line, metric)
        row |= {f"{name} published": sheet.published_score(name, line) for name in sheet.rivals if metric == "NRMSE"}
        table.rows.append(row)
    return table


def table3(sheet: Sheet, metric: str) -> Table:
    labels = [label for label, column in sheet.columns.items() if column.recoded]
    table = Table(f"Table 3: {metric} with other codecs, and its difference from the same training without.", metric)
    for line in sheet.lines(labels):
        row: dict[str, Cell] = {"Task": line.label}
        for label in labels:
            row |= _score(sheet, label, line, metric)
            wanted = {result.origin.plain for result in sheet.columns[label].results.values()}
            for plain in models(sheet):
                if wanted & {result.origin.identity for result in sheet.columns[plain].results.values()}:
                    row[f"{label} - {plain}"] = _difference(sheet, label, plain, line, metric)
                    a, b = (sheet.published_score(name, line) for name in (label, plain))
                    row[f"{label} - {plain} published"] = a - b if a and b and metric == "NRMSE" else None
        table.rows.append(row)
    return table


def table_a1(sheet: Sheet, metric: str) -> Table:
    labels = models(sheet)
    table = Table(f"Table A.1: {metric} by signal, with the cache's codec for each.", metric, rivals=labels)
    for task in (line.label for line in sheet.lines(labels) if line.label in line.tasks):
        results = sheet.results_of(task)
        scored = [results[label] for label in ("floor", *labels) if label in results]
        one_codec = len({result.origin.store for result in scored}) == 1  # not so if it was tuned between two models
        for signal in sorted({signal for result in scored for signal in result.signals}):
            output = next(result.signals[signal] for result in scored if signal in result.signals)
            row: dict[str, Cell] = {
                "Task": task,
                "Signal": signal,
                "Shape": "x".join(map(str, output.shape)),
                "Kept": output.codec if one_codec else "varies",
                "K": output.size if one_codec else None,
                "Compression": f"{math.prod(output.shape) / output.size:.2f}" if one_codec else None,
                "Explained variance": _explained(results, signal) if one_codec else None,
            }
            for label in labels:
                row |= _score(sheet, label, Line(signal, (task,), signal), metric)
            table.rows.append(row)
    return table


def _explained(results: dict[str, Result], signal: str) -> float | None:
    """The mean predictor's squared error is the signal's energy, and the floor's is what the codec loses of it."""
    energies = []
    for label in ("floor", "mean"):
        if label not in results or signal not in results[label].signals:
            return None
        shots = zip(results[label].shots.values(), results[label].signals[signal].by_shot["NRMSE"], strict=True)
        energies.append(sum(windows * nrmse**2 for windows, nrmse in shots))
    return 1 - energies[0] / energies[1] if energies[1] else 1.0


def differences(sheet: Sheet, metric: str) -> Table:
    labels = [label for label, column in sheet.columns.items() if column.name not in REFERENCES]
    pairs = list(combinations(labels, 2))
    table = Table(f"Differences in {metric} on the same shots. Below zero, the first model is better.", metric)
    for line in sheet.lines(labels) if pairs else ():
        table.rows.append(
            {"Task": line.label} | {f"{a} - {b}": _difference(sheet, a, b, line, metric) for a, b in pairs}
        )
    return table


TABLES = {"table2": table2, "table3": table3, "tableA1": table_a1, "differences": differences}
