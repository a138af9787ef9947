"""Assigning shots to training, validation and testing."""

import csv
import random
import re
from collections.abc import Callable
from pathlib import Path

from tokacore.cache import SPLITS, Split
from tokacore.errors import UserError
from tokacore.files import read_text

# Shots in the split's own order. None marks a shot that is listed but not used.
Assignment = dict[int, Split | None]

ARCHIVE_SHOTS = 11573
_WORDS: dict[str, Split | None] = {
    **{split: split for split in SPLITS},
    **{"training": "train", "valid": "val", "validation": "val", "testing": "test", "excluded": None},
}
_SHOT_COLUMN = r"shots?([ _-]?(id|no|number)s?)?"
_FLAGS = {"true": True, "1": True, "false": False, "0": False}


def random_split(shots: list[int], seed: int) -> Assignment:
    """A seeded 80/10/10. From three shots up, no split is empty."""
    order = sorted(shots)
    random.Random(seed).shuffle(order)
    held = max(1, round(len(order) / 10)) if len(order) >= 3 else 0
    train = len(order) - 2 * held
    return {shot: SPLITS[(i >= train) + (i >= train + held)] for i, shot in enumerate(order)}


def paper_split(shots: list[int]) -> Assignment:
    """The first edition's split. One missing shot would change the whole permutation."""
    if len(shots) != ARCHIVE_SHOTS:
        raise UserError(
            f"the paper's split is drawn from all {ARCHIVE_SHOTS:,} shots, but the official split file lists "
            f"{len(shots):,}: use the published file"
        )
    return random_split(shots, seed=42)


def read_split(path: Path) -> Assignment:
    """A CSV file with `shot_id` and either `split`, or `train`, `val` and `test` as in the official file."""
    rows = read_rows(path, lambda names: "split" in names or set(SPLITS) <= set(names))
    if rows is None:
        raise UserError(f"{path} is no split file: it needs the columns shot_id,split or shot_id,train,val,test")
    assignment: Assignment = {}
    for where, row in rows:
        shot, split = shot_number(row["shot_id"], f"{where}:"), _split(row, where)
        if assignment.setdefault(shot, split) != split:
            raise UserError(f"{where}: shot {shot} is in two splits; keep one of its rows")
    return assignment


def read_rows(path: Path, suits: Callable[[list[str]], bool] = bool) -> list[tuple[str, dict[str, str]]] | None:
    """Each row of a table with a column of shots, and where it is. None if no line is a header that `suits`."""
    lines, found = read_text(path).lower().splitlines(), []
    try:
        top = next((i for i, line in enumerate(lines) if suits(_header(line))), None)
        if top is None:
            return None
        header, rows = _header(lines[top]), csv.reader(lines[top + 1 :], delimiter=_delimiter(lines[top]))
        for record in rows:
            cells = [cell.strip(' "\t\xa0') for cell in record]
            if not any(cells) or cells[0].startswith("#") or lines[top + rows.line_num] == lines[top]:
                continue
            where = f"{path}, line {top + 1 + rows.line_num}"
            if len(header) == 1 and any(cells[1:]):
                raise UserError(f"{where}: under a header, write one shot a line")
            found.append((where, dict(zip(header, cells + [""] * len(header), strict=False))))
    except csv.Error as error:
        raise UserError(f"{path} is not CSV ({error})") from None
    return found


def _delimiter(line: str) -> str:
    return max(",;\t|", key=line.count)


def _header(line: str) -> list[str]:
    """The column names, or none if this line is not the header."""
    names = [name.strip(' "\t\xa0') for name in next(csv.reader([line], delimiter=_delimiter(line)), [])]
    names = ["shot_id" if re.fullmatch(_SHOT_COLUMN, name) else name for name in names]
    return names if names.count("shot_id") == 1 else []


def shot_number(text: str, where: str) -> int:
    # 30421.0 is how a column of floats is saved, but 30.000 may be thirty thousand.
    if not (match := re.fullmatch(r"([0-9]+)([.,]0{1,2})?", text.partition("#")[0].strip())):
        raise UserError(f"{where} {text!r} is not a shot number; write plain digits")
    return int(match[1])


def _split(row: dict[str, str], where: str) -> Split | None:
    if "split" in row:
        if row["split"] not in _WORDS:
            raise UserError(f"{where}: {row['split']!r} is no split; write train, val, test or excluded")
        return _WORDS[row["split"]]
    if any(row[split] not in _FLAGS for split in SPLITS):
        raise UserError(f"{where}: train, val and test must each be True or False")
    chosen = [split for split in SPLITS if _FLAGS[row[split]]]
    if len(chosen) > 1:
        raise UserError(f"{where}: the shot is in both {chosen[0]} and {chosen[1]}; keep one")
    return chosen[0] if chosen else None
