"""Assigning shots to training, validation and testing."""

import csv
import random
import re
from os.path import isfile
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
_SHOT_COLUMN = r"shot([ _-]?id)?"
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
    try:
        return _parse_split(read_text(path).lower().splitlines(), path)
    except csv.Error as error:
        raise UserError(f"{path} is not CSV ({error}): it needs the columns shot_id,split") from None


def _parse_split(lines: list[str], path: Path) -> Assignment:
    top = next((i for i, line in enumerate(lines) if _header(line)), None)
    if top is None:
        raise UserError(f"{path} is no split file: it needs the columns shot_id,split or shot_id,train,val,test")
    header, rows = _header(lines[top]), csv.reader(lines[top + 1 :], delimiter=_delimiter(lines[top]))
    assignment: Assignment = {}
    for record in rows:
        cells = [cell.strip(' "\t\xa0') for cell in record]
        if not any(cells) or cells[0].startswith("#") or lines[top + rows.line_num] == lines[top]:
            continue
        where = f"{path}, line {top + 1 + rows.line_num}"
        row = dict(zip(header, cells + [""] * len(header), strict=False))
        shot, split = _shot(row["shot_id"], where), _split(row, where)
        if assignment.setdefault(shot, split) != split:
            raise UserError(f"{where}: shot {shot} is in two splits; keep one of its rows")
    return assignment


def _delimiter(line: str) -> str:
    return max(",;\t|", key=line.count)


def _header(line: str) -> list[str]:
    """The column names, or none if this line is not the header."""
    names = [name.strip(' "\t\xa0') for name in next(csv.reader([line], delimiter=_delimiter(line)), [])]
    names = ["shot_id" if re.fullmatch(_SHOT_COLUMN, name) else name for name in names]
    return names if names.count("shot_id") == 1 and ("split" in names or set(SPLITS) <= set(names)) else []


def _shot(text: str, where: str) -> int:
    # 30421.0 is how a column of floats is saved, but 30.000 may be thirty thousand.
    if not (match := re.fullmatch(r"([0-9]+)([.,]0{1,2})?", text)):
        raise UserError(f"{where}: {text!r} is not a shot number; write plain digits")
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


def choose_shots(shots: dict[int, Split], text: str) -> dict[int, Split]:
    """Apply `--shots`: `all`, a count, or numbers and ranges, less any with a minus; given directly or in a file."""
    listing = read_text(Path(text)) if isfile(text) else text
    words = re.findall(r"[^\s,;]+", re.sub(rf"(?i)^{_SHOT_COLUMN}|#.*", "", listing))

    def named(word: str) -> set[int]:
        if word == "all":
            return set(shots)
        if match := re.fullmatch(r"([0-9]+)-([0-9]+)", word):
            return {shot for shot in shots if int(match[1]) <= shot <= int(match[2])}
        if not word.isdecimal():
            raise UserError(f"--shots: {word!r} is no file, count, shot number or range such as 30400-30450")
        if int(word) not in shots:
            raise UserError(f"--shots: the split has no shot {word}; choose others, or another --split")
        return {int(word)}

    excluded = {shot for word in words if word.startswith("-") for shot in named(word[1:])}
    left = {shot: split for shot, split in shots.items() if shot not in excluded}
    words = [word for word in words if not word.startswith("-")]
    count = int(words[0]) if len(words) == 1 and words[0].isdecimal() and listing == text else 0
    if left and 0 < count <= ARCHIVE_SHOTS and count not in shots:
        return _in_proportion(left, count)
    chosen = {shot for word in words for shot in named(word)} - excluded
    if not chosen:
        raise UserError(f"--shots {text} leaves no shot of the split: choose others, or `all`")
    return {shot: split for shot, split in left.items() if shot in chosen}


def _in_proportion(shots: dict[int, Split], count: int) -> dict[int, Split]:
    """The first shots of each split. From three shots up, no split is emptied."""
    members = {split: [shot for shot in shots if shots[shot] == split] for split in SPLITS}
    sizes = {split: round(count * len(members[split]) / len(shots)) for split in SPLITS}
    sizes = {split: max(size, count >= 3 and bool(members[split])) for split, size in sizes.items()}
    sizes[max(SPLITS, key=lambda split: len(members[split]))] += count - sum(sizes.values())
    return {shot: split for split in SPLITS for shot in members[split][: sizes[split]]}
