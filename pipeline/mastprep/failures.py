"""Reporting the shots that could not be fetched or read."""

from collections.abc import Sequence
from pathlib import Path

from mastprep.sources.base import FaultyShot
from tokacore.errors import UserError, some
from tokacore.files import write_text

FAILED = "failed-shots.txt"


def settle(cache: Path, failures: Sequence[FaultyShot]) -> None:
    """Raise if there are any, and list them in a file that `--shots` and `--leave-out` can read."""
    log = cache / FAILED
    if not failures:
        log.unlink(missing_ok=True)
        return
    reasons = dict(sorted((error.args[0], " ".join(error.args[1].split())) for error in failures))
    write_text(log, "".join(f"{shot}  # {reason}\n" for shot, reason in reasons.items()))
    (first, reason), *others = reasons.items()
    more = f" Shot {some(shot for shot, _ in others)} failed too: see {log}." if others else ""
    raise UserError(
        f"shot {first}: {reason}.{more} The other shots' work is kept, and the same command tries only what failed. "
        f"To go on without a shot that is corrupt at the source, add --leave-out {first}"
    )
