"""The `tokatrain` command. Each verb imports torch when it runs, so that `--help` is instant."""

from pathlib import Path

import click

from tokacore.terminal import FOLDER, Commands, cache_option, note

tasks_option = click.option("--tasks", default="all", help="A list such as 1-1,2-3,group4.  [default: all there are]")
out_option = click.option("--out", type=FOLDER, default="runs", show_default=True, help="Folder of the results.")
device_option = click.option("--device", default="auto", show_default=True, metavar="auto|cpu|cuda[:N]")


@click.group(cls=Commands)
@click.version_option(package_name="tokakit")
def main() -> None:
    """Train and score models on the stores that `mastprep` built."""


@main.command()
@click.option("--recipe", default="default", show_default=True, metavar="default|demo|FILE")
@click.option("--set", "overrides", multiple=True, metavar="KEY=VALUE", help="Change the recipe: train.epochs=5.")
@tasks_option
@cache_option
@out_option
@device_option
def run(recipe: str, overrides: tuple[str, ...], tasks: str, cache: Path, out: Path, device: str) -> None:
    """Train the transformer on each task, and score it beside the mean and persistence predictors.

    The run's folder is OUT/<recipe>. Repeating the command continues it.
    """
    from tokatrain.recipe import load_recipes

    recipes, folder = load_recipes(recipe, overrides), out / Path(recipe).stem

    from tokatrain.experiment import MODEL, REFERENCES, Experiment
    from tokatrain.hardware import pick_device
    from tokatrain.table import score_table

    rows = Experiment(cache, pick_device(device)).run(tasks, recipes, folder)
    note(f"Weights, logs and the benchmark's CSV files are in {folder}.\n")
    click.echo(score_table(rows, [MODEL, *REFERENCES]))


@main.command()
@click.option("--model", required=True, metavar="RUN|mean|persistence", help="A run's folder, or a predictor.")
@click.option("--windows", is_flag=True, help="Also write windows_metrics.csv.")
@tasks_option
@cache_option
@out_option
@device_option
def evaluate(model: str, windows: bool, tasks: str, cache: Path, out: Path, device: str) -> None:
    """Score a model on the test shots, and write the benchmark's CSV files."""
    from tokatrain.experiment import MODEL, REFERENCES, Experiment
    from tokatrain.hardware import pick_device
    from tokatrain.table import score_table

    rows = Experiment(cache, pick_device(device), windows).evaluate(tasks, model, out)
    click.echo(score_table(rows, [model if model in REFERENCES else MODEL]))
