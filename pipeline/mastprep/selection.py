"""Choosing among a split's shots: `--shots` and `--leave-out`."""

import re
from collections.abc import Collection, Iterable
from os.path import isfile
from pathlib import Path

from mastprep.splits import read_rows, shot_number
from tokacore.cache import SPLITS, Split
from tokacore.errors import UserError
from tokacore.files import read_text

FIRST_SHOT = 11766  # of the archive; a lone number below it is a count
_RANGE = r"([0-9]+)-([0-9]+)"


def shot_words(text: str, option: str) -> list[str]:
    """Numbers and ranges, given directly or in a file, which may be a table with a column of shots."""
    if not isfile(text):
        return [_word(word, f"{option} is no file, and") for word in _split(text)]
    if (rows := read_rows(Path(text))) is not None:
        return [_word(row["shot_id"], f"{where}:") for where, row in rows]
    lines = enumerate(read_text(Path(text)).splitlines(), 1)
    return [_word(word, f"{text}, line {i}:") for i, line in lines for word in _split(line.partition("#")[0])]


def _split(text: str) -> list[str]:
    return re.findall(r"""[^\s,;"'\[\]]+""", text)


def _word(word: str, where: str) -> str:
    return word if re.fullmatch(_RANGE, word) else str(shot_number(word, where))


def named_shots(words: Iterable[str], among: Collection[int]) -> set[int]:
    named: set[int] = set()
    for word in words:
        first, _, last = word.partition("-")
        named.update([shot for shot in among if int(first) <= shot <= int(last)] if last else [int(first)])
    return {shot for shot in named if shot in among}


def choose_shots(shots: dict[int, Split], text: str, lacking: Collection[int] = ()) -> dict[int, Split]:
    """Apply `--shots`. The `lacking` ones are passed over, unless they are named one by one."""
    present = {shot: split for shot, split in shots.items() if shot not in lacking}
    if text == "all":
        return present
    if text.isdecimal() and 0 < int(text) < FIRST_SHOT:
        return _in_proportion(present, int(text)) if present else {}
    words = shot_words(text, "--shots")
    singles = [word for word in words if word.isdecimal()]
    if strangers := [word for word in singles if int(word) not in shots]:
        raise UserError(f"--shots: the split has no shot {strangers[0]}; choose others, or another --split")
    if not (chosen := named_shots(words, present) | named_shots(singles, shots)):
        raise UserError(f"--shots {text:.60} leaves no shot of the split: choose others, or `all`")
    return {shot: split for shot, split in shots.items() if shot in chosen}


def _in_proportion(shots: dict[int, Split], count: int) -> dict[int, Split]:
    """The first shots of each split. From three shots up, no split is emptied."""
    members = {split: [shot for shot in shots if shots[shot] == split] for split in SPLITS}
    sizes = {split: round(count * len(members[split]) / len(shots)) for split in SPLITS}
    sizes = {split: max(size, count >= 3 and bool(members[split])) for split, size in sizes.items()}
    sizes[max(SPLITS, key=lambda split: len(members[split]))] += count - sum(sizes.values())
    return {shot: split for split in SPLITS for shot in members[split][: sizes[split]]}
