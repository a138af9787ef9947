"""One table as Markdown, CSV, LaTeX and HTML."""

import html
from dataclasses import dataclass, field
from pathlib import Path

from tabulate import LATEX_ESCAPE_RULES, tabulate

from tokacore.files import write_text
from tokatrain.report.sheet import Estimate
from tokatrain.results import write_csv

Cell = Estimate | float | int | str | None


@dataclass
class Table:
    caption: str
    metric: str
    rows: list[dict[str, Cell]] = field(default_factory=list)
    rivals: list[str] = field(default_factory=list)  # columns whose lowest value is bold

    @property
    def headers(self) -> list[str]:
        """Of the columns that hold anything."""
        return [key for key in self.rows[0] if any(row[key] is not None for row in self.rows)]

    def markdown(self) -> str:
        body = tabulate(self._text("**{}**", {}), self.headers, "github", disable_numparse=True)
        return f"{self.caption}\n\n{body}\n"

    def html(self) -> str:
        escapes = {ord(character): html.escape(character) for character in "&<>\"'"}
        headers = [header.translate(escapes) for header in self.headers]
        return tabulate(self._text("<b>{}</b>", escapes), headers, "unsafehtml", disable_numparse=True)

    def latex(self) -> str:
        escapes = str.maketrans(LATEX_ESCAPE_RULES)
        headers = [header.translate(escapes) for header in self.headers]
        rows = [headers, *self._text(r"\textbf{{{}}}", escapes)]
        head, *body = (" & ".join(row) + r" \\" for row in rows)
        lines = [r"\begin{table*}", r"\centering", rf"\caption{{{self.caption.translate(escapes)}}}"]
        lines += [r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"]
        lines += [rf"\begin{{tabular}}{{{'l' * len(headers)}}}", r"\toprule", head, r"\midrule", *body, r"\bottomrule"]
        return "\n".join([*lines, r"\end{tabular}}", r"\end{table*}", ""])

    def _text(self, bold: str, escapes: dict[int, str]) -> list[list[str]]:
        lines = []
        for row in self.rows:
            values = {key: cell.value for key in self.rivals if isinstance(cell := row[key], Estimate)}
            best = min(values, key=values.__getitem__) if len(values) > 1 else None
            lines.append([_text(row[key], bold if key == best else "{}", escapes) for key in self.headers])
        return lines


def _text(cell: Cell, style: str, escapes: dict[int, str]) -> str:
    if isinstance(cell, Estimate):
        return style.format(f"{cell.value:.4f}") + (
            f" ({cell.low:.4f}, {cell.high:.4f})" if cell.low is not None else ""
        )
    return "" if cell is None else f"{cell:.4f}" if isinstance(cell, float) else str(cell).translate(escapes)


def write(stem: Path, tables: list[Table], notes: str) -> None:
    """One table for each metric. Without any, the files of an earlier report go."""
    if not tables or not tables[0].rows:
        for suffix in (".md", ".csv", ".tex"):
            stem.with_suffix(suffix).unlink(missing_ok=True)
        return
    write_text(stem.with_suffix(".md"), "\n".join([*(table.markdown() for table in tables), notes + "\n"]))
    latex = [r"% Needs \usepackage{booktabs,graphicx}.", *(table.latex() for table in tables)]
    write_text(stem.with_suffix(".tex"), "\n".join([*latex, notes.translate(str.maketrans(LATEX_ESCAPE_RULES)), ""]))
    write_csv_table(stem.with_suffix(".csv"), tables)


def write_csv_table(path: Path, tables: list[Table]) -> None:
    rows = [{"metric": table.metric, **row} for table in tables for row in table.rows]
    columns: dict[str, list[object]] = {}
    for key in dict.fromkeys(["metric", *(key for table in tables for key in table.headers)]):
        cells = [row.get(key) for row in rows]
        if any(isinstance(cell, Estimate) for cell in cells):
            for i, suffix in enumerate(("", " low", " high")):
                columns[key + suffix] = [cell[i] if isinstance(cell, Estimate) else None for cell in cells]
        else:
            columns[key] = list(cells)
    write_csv(path, list(columns), zip(*columns.values(), strict=True))
