"""The `tokatrain` command. Each verb imports torch when it runs, so that `--help` is instant."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

from tokacore.errors import UserError
from tokacore.terminal import FOLDER, Commands, cache_option, note, together

tasks_option = click.option("--tasks", help="A list such as 1-1,2-3,group4.  [default: all there are]")
out_option = click.option("--out", type=FOLDER, default="runs", show_default=True, help="Folder of the results.")
device_option = click.option("--device", default="auto", show_default=True, metavar="auto|cpu|cuda[:N]")


recipe_options = together(
    click.option("--recipe", default="default", show_default=True, metavar="default|table2|table3|demo|FILE"),
    click.option("--set", "sets", multiple=True, metavar="KEY=VALUE", help="Change the recipe: train.epochs=5."),
    click.option("--models", help="A list such as FT-Base,FT-Tiny,Scratch,CNN.  [default: the recipe's]"),
    cache_option,
    out_option,
    click.option("--name", help="The run's folder in OUT.  [default: the recipe's name]"),
    device_option,
    click.option("--tensorboard", is_flag=True, help="Also log losses for TensorBoard."),
    click.option("--dry-run", is_flag=True, help="Only print the plan, and how long it should take."),
)


@click.group(cls=Commands)
@click.version_option(package_name="tokakit")
def main() -> None:
    """Train and score models on the stores that `mastprep` built."""


@main.command()
@tasks_option
@recipe_options
def run(**options: Any) -> None:
    """Pretrain, train each model on each task, score them, and write the papers' tables.

    The run's folder is OUT/NAME. Repeating the command continues it.
    """
    _experiment("run", **options)


@main.command()
@recipe_options
def pretrain(**options: Any) -> None:
    """Only the pretraining of `run`."""
    _experiment("pretrain", tasks=None, **options)


@main.command()
@tasks_option
@recipe_options
def train(**options: Any) -> None:
    """All the training of `run`, without the scoring."""
    _experiment("train", **options)


@main.command()
@click.option("--model", required=True, metavar="FOLDER|mean|persistence|floor", help="Such as runs/default/CNN.")
@click.option("--inputs", default="all", metavar="SIGNALS", help="Inputs and actuators to show: 'all,-magnetics-*'.")
@click.option("--outputs", default="all", metavar="SIGNALS", help="Outputs to score.")
@click.option("--split", type=click.Choice(["train", "val", "test"]), default="test", show_default=True)
@click.option("--windows", is_flag=True, help="Also write windows_metrics.csv.")
@tasks_option
@cache_option
@out_option
@device_option
def evaluate(
    model: str, split: Any, windows: bool, tasks: str | None, cache: Path, out: Path, device: str, **signals: str
) -> None:
    """Score a model, and write the benchmark's CSV files."""
    from tokatrain import team
    from tokatrain.evaluation import Evaluator
    from tokatrain.hardware import pick_device
    from tokatrain.job import Subset
    from tokatrain.table import score_table

    evaluator = Evaluator(cache, pick_device(device), split, Subset.parse(signals, "options"), windows)
    with team.joined(evaluator.device):
        label, rows = evaluator.evaluate(tasks, model, out)
        click.echo(score_table(rows, [label]))


@main.command()
@click.argument("folders", metavar="[RUN]...", nargs=-1, type=FOLDER)
@click.option("--out", type=FOLDER, help="Folder of the report.  [default: RUN/report]")
def report(folders: tuple[Path, ...], out: Path | None) -> None:
    """Write the papers' tables and figure, with intervals and the published scores.

    A RUN is the folder of a run, of one of its models, or of an evaluation. Several are compared in one report.
    Given a folder of runs, by default `runs`, each gets its own.
    """
    _require("matplotlib")

    from tokatrain.report.figure import write_figure
    from tokatrain.report.tables import write_tables

    if not folders and out and _runs_in(out):  # the --out that `run` was given
        folders, out = (out,), None
    first, *others = folders or [Path("runs")]
    if not others and (runs := _runs_in(first)):
        jobs = [([run], run / "report" if not out else out / run.name if runs[1:] else out) for run in runs]
    else:
        jobs = [([first, *others], out or (first.parent if others else first) / "report")]
    for sources, target in jobs:
        sheet, text = write_tables(sources, target)
        write_figure(sheet, target)
        click.echo(text)
        note(f"Written to {target}: {', '.join(sorted(path.name for path in target.iterdir()))}")


def _runs_in(folder: Path) -> list[Path]:
    return sorted({scores.parents[2] for scores in folder.glob("*/*/task_*/scores.json")})


def _experiment(
    verb: str,
    recipe: str,
    sets: tuple[str, ...],
    models: str | None,
    tasks: str | None,
    cache: Path,
    out: Path,
    name: str | None,
    device: str,
    tensorboard: bool,
    dry_run: bool,
) -> None:
    from tokacore.cache import Manifest
    from tokatrain.recipe import load_recipe

    flags = {"models": models, "tensorboard": tensorboard or None}
    chosen = load_recipe(recipe, sets, {key: value for key, value in flags.items() if value is not None})
    if name is not None and (Path(name).name != name or name.startswith(".") or not name):
        raise UserError(f"--name {name!r} must be a plain folder name; to choose where it goes, pass --out")
    if chosen.options.tensorboard:
        _require("tensorboard")

    from tokatrain import team
    from tokatrain.evaluation import built_tasks
    from tokatrain.experiment import Experiment
    from tokatrain.hardware import pick_device
    from tokatrain.results import REFERENCES
    from tokatrain.table import score_table

    manifest, folder = Manifest.load(cache), out / (name or chosen.name)
    experiment = Experiment(cache, manifest, pick_device(device), chosen, folder)
    names = [] if verb == "pretrain" else built_tasks(cache, manifest, tasks, chosen.options.tasks)
    with team.joined(experiment.device):
        if dry_run:
            experiment.announce(names, scoring=verb == "run", always_time=True)
            return
        rows = experiment.run(names, scoring=verb == "run")
        if verb == "run":
            note(f"Models and scores are in {folder}, and the papers' tables in {folder / 'report'}.\n")
            click.echo(score_table(rows, [*dict.fromkeys(chosen.options.models), *REFERENCES]))


def _require(package: str) -> None:
    """The lean install leaves these out."""
    if not find_spec(package):
        raise UserError(f"this needs {package}: run `pip install {package}`")
