"""Reporting the shots that could not be fetched or read."""

from collections.abc import Sequence
from pathlib import Path

from mastprep.sources.base import FaultyShot
from tokacore.errors import UserError, some
from tokacore.files import write_text

FAILED = "failed-shots.txt"


def settle(cache: Path, failures: Sequence[FaultyShot]) -> None:
    """Raise if there are any, and list them in a file from which `--leave-out` reads only the corrupt ones."""
    log = cache / FAILED
    if not failures:
        log.unlink(missing_ok=True)
        return
    rows = sorted((shot, " ".join(reason.split()), passing) for shot, reason, passing in (e.args for e in failures))
    write_text(log, "".join(f"{'# ' * passing}{shot}  # {reason}\n" for shot, reason, passing in rows))
    (first, reason, _), *others = rows
    more = f" Shot {some(shot for shot, *_ in others)} failed too: see {log}." if others else ""
    corrupt = [shot for shot, _, passing in rows if not passing]
    way_out = (
        f". To go on without a shot that is corrupt at the source, add --leave-out {corrupt[0]}" if corrupt else ""
    )
    raise UserError(
        f"shot {first}: {reason}.{more} The other shots' work is kept, "
        f"and the same command tries only what failed{way_out}"
    )


def failed_shots(cache: Path) -> list[int]:
    log = cache / FAILED
    return [int(line.lstrip("# ").split()[0]) for line in log.read_text().splitlines()] if log.exists() else []
