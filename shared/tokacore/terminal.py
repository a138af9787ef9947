"""What the two commands share at the terminal. Imports stay light, so that `--help` is instant."""

import errno
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tokacore.errors import Stopped, UserError

if TYPE_CHECKING:
    from tqdm import tqdm

Verb = Callable[..., None]
FOLDER = click.Path(file_okay=False, path_type=Path)
cache_option = click.option("--cache", type=FOLDER, default="cache", show_default=True, help="Folder of the stores.")


def together(*options: Callable[[Verb], Verb]) -> Callable[[Verb], Verb]:
    """Several options as one decorator."""
    return lambda verb: reduce(lambda decorated, option: option(decorated), reversed(options), verb)


@contextmanager
def _one_line(ctx: click.Context) -> Iterator[None]:
    try:
        yield
    except (click.exceptions.NoArgsIsHelpError, BrokenPipeError):
        raise  # click shows the help, or ends quietly
    except click.UsageError as error:
        command = (error.ctx or ctx).command_path
        raise click.UsageError(f"{error.format_message()} See `{command} --help`.") from None
    except Stopped as stop:
        note(f"Stopped, and {stop.args[0]}. Repeat the command to carry on.")
        ctx.exit(128 + stop.args[1])
    except (UserError, OSError) as error:
        full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
        remedy = ". Make room, and repeat the command to carry on" * full
        raise click.ClickException(" ".join(str(error).split()) + remedy) from None


class Commands(click.Group):
    """Reports whatever the user can put right as one line and a non-zero exit."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with _one_line(ctx):
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with _one_line(ctx):
            return super().invoke(ctx)


def progress(title: str, total: int, unit: str, **options: Any) -> "tqdm[Any]":
    """A progress bar, which is redrawn seldom when it goes to a log."""
    from tqdm import tqdm

    interval = 0.2 if sys.stderr.isatty() else 30
    return tqdm(desc=title, total=total, unit=unit, mininterval=interval, maxinterval=60, **options)


def readable(size: float) -> str:
    """Of bytes."""
    from tqdm import tqdm

    return tqdm.format_sizeof(size, "B") if size else "0B"


def note(text: str) -> None:
    click.echo(text, err=True)
