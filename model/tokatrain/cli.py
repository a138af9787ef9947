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
split_option = click.option("--split", type=click.Choice(["train", "val", "test"]), default="test", show_default=True)
recipe_options = together(
    click.option("--recipe", default="default", show_default=True, metavar="default|plus|table2|table3|demo|FILE"),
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
@click.option(
    "--drop-channels", multiple=True, metavar="SIGNAL:LIST", help="Labels or numbers: 'pf_active-coil_current:0,4-6'."
)
@click.option(
    "--drop-tokens", type=click.FloatRange(0, 1, max_open=True), default=0.0, metavar="SHARE", help="At random."
)
@click.option("--seed", type=click.IntRange(min=0), default=0, show_default=True, help="Of --drop-tokens.")
@split_option
@click.option("--windows", is_flag=True, help="Also write windows_metrics.csv.")
@tasks_option
@cache_option
@out_option
@device_option
def evaluate(
    model: str, split: Any, windows: bool, tasks: str | None, cache: Path, out: Path, device: str, **shown: Any
) -> None:
    """Score a model, and write the benchmark's CSV files."""
    from tokacore.cache import Manifest
    from tokatrain import team
    from tokatrain.evaluation import Evaluator, blind_of
    from tokatrain.hardware import pick_device
    from tokatrain.job import Subset
    from tokatrain.table import score_table

    blind = blind_of(cache, shown.pop("drop_channels"), shown.pop("drop_tokens"), shown.pop("seed"))
    signals = Subset.parse(shown, "options", Manifest.load(cache).signals)
    evaluator = Evaluator(cache, pick_device(device), split, signals, blind, windows)
    with team.joined(evaluator.device):
        label, rows = evaluator.evaluate(tasks, model, out)
        click.echo(score_table(rows, [label]))


@main.command()
@click.option("--model", required=True, type=FOLDER, help="Such as runs/default/FT-Base.")
@click.option("--channels", multiple=True, metavar="SIGNAL", help="Also drop each channel of a signal or pattern.")
@click.option("--every", type=click.IntRange(min=1), default=1, metavar="N", help="Score one window in N, for speed.")
@split_option
@tasks_option
@cache_option
@device_option
def sweep(
    model: Path, channels: tuple[str, ...], every: int, split: Any, tasks: str | None, cache: Path, device: str
) -> None:
    """Rank a model's inputs by the error that losing each one causes.

    The ranking goes into the model's folder, and from there into its report.
    """
    from tokatrain import team
    from tokatrain.evaluation import Evaluator
    from tokatrain.hardware import pick_device
    from tokatrain.sweep import Sweep

    evaluator = Evaluator(cache, pick_device(device), split)
    with team.joined(evaluator.device):
        for name, sensors in Sweep(evaluator, every, channels).run(model, tasks).items():
            click.echo(f"Task {name}: {sensors.table().markdown()}")


@main.command()
@click.argument("folder", metavar="RUN", type=FOLDER)
@click.argument("shot", type=click.Path(exists=True, path_type=Path))
@click.option("--task", help="Needed if RUN has several.")
@click.option("--stride", type=click.FloatRange(min=1e-5), default=0.001, show_default=True, metavar="SECONDS")
@click.option("--embedding", is_flag=True, help="Also write each window's pooled embedding.")
@click.option("--out", type=click.Path(path_type=Path), help="A .nc or .zarr.  [default: SHOT-TASK.nc]")
@device_option
def predict(
    folder: Path, shot: Path, task: str | None, stride: float, embedding: bool, out: Path | None, device: str
) -> None:
    """Predict on a shot (.zarr, .zarr.zip or .nc), in physical units. It needs no cache and no targets.

    RUN is the folder of a run, of one of its models, or of one task.
    """
    _require("xarray", "numcodecs", "zarr" if out and out.suffix == ".zarr" else "h5netcdf")

    from tokatrain.inference import load
    from tokatrain.labelled import check_target, save

    model = load(folder, task, device=device)
    check_target(out := out or Path(f"{shot.resolve().name.partition('.')[0]}-{model.task}.nc"))
    predictions = model.predict(shot, stride=stride, embedding=embedding)
    save(predictions, out)
    if absent := predictions.attrs["absent_inputs"].split():
        note(f"The shot lacks {', '.join(absent)}.")
    cuts = predictions["cut"].values
    click.echo(f"Written to {out}: task {model.task} at {len(cuts):,} cuts, from {cuts[0]:.3f} to {cuts[-1]:.3f} s.")


@main.command()
@click.argument("folders", metavar="[RUN]...", nargs=-1, type=FOLDER)
@click.option("--out", type=FOLDER, help="Folder of the report.  [default: RUN/report]")
@click.option("--pdf", is_flag=True, help="Write the figures as PDF too.")
def report(folders: tuple[Path, ...], out: Path | None, pdf: bool) -> None:
    """Write a web page of the results, its figures, and the papers' tables.

    A RUN is the folder of a run, of one of its models, or of an evaluation. Several are compared in one report.
    Given a folder of runs, by default `runs`, each gets its own.
    """
    _require("matplotlib")

    from tokatrain.report.page import write_page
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
        click.echo(text)
        note(f"\nThe tables and figures are in {target}. Open {write_page(sheet, target, pdf=pdf)}")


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
    manifest = Manifest.load(cache)
    chosen = load_recipe(recipe, sets, {key: value for key, value in flags.items() if value is not None}, manifest)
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

    folder = out / (name or chosen.name)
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


def _require(*packages: str) -> None:
    """The lean install leaves these out."""
    if lacking := [package for package in packages if not find_spec(package)]:
        extras = " h5py" * ("h5netcdf" in lacking)
        raise UserError(f"this needs {', '.join(lacking)}: run `pip install {' '.join(lacking)}{extras}`")
