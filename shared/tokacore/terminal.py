"""What the two commands share at the terminal. Imports stay light, so that `--help` is instant."""

from pathlib import Path
from typing import Any

import click

from tokacore.errors import UserError

FOLDER = click.Path(file_okay=False, path_type=Path)
cache_option = click.option("--cache", type=FOLDER, default="cache", show_default=True, help="Folder of the stores.")


class Commands(click.Group):
    """Reports whatever the user can put right as one line and a non-zero exit."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except click.UsageError as error:
            command = (error.ctx or ctx).command_path
            raise click.UsageError(f"{error.format_message()} See `{command} --help`.") from None
        except BrokenPipeError:
            raise  # click ends quietly
        except (UserError, OSError) as error:
            raise click.ClickException(" ".join(str(error).split())) from None


def note(text: str) -> None:
    click.echo(text, err=True)
