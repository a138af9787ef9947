"""The `mastprep` command. Each verb imports what it needs when it runs, so that `--help` is instant."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tokacore.terminal import FOLDER, Commands, cache_option, note, together

if TYPE_CHECKING:
    from mastprep.cluster import Cluster
    from mastprep.dataset import Dataset

COUNT = click.IntRange(min=1)
SHARE = click.FloatRange(0, 1, min_open=True)
SECONDS = click.FloatRange(min=1e-4)
workers_option = click.option("--workers", type=COUNT, help="Processes of the local cluster.  [default: one a core]")


# The options of `Settings`, which default to what the cache remembers, and of where the work runs.
data_options = together(
    click.option("--source", metavar="URL|DIR", help="The shots.  [default: s3://mast/tokamark/v1]"),
    click.option("--endpoint", metavar="URL", help="The S3 server.  [default: FAIR-MAST's]"),
    click.option("--protocol", metavar="revised|paper", help="The benchmark's edition.  [default: revised]"),
    click.option(
        "--split",
        metavar="official|temporal|random|FILE",
        help="[default: the source's split.csv if it has one, else official]",
    ),
    click.option("--seed", type=click.IntRange(min=0), help="Seed of the random split.  [default: 0]"),
    click.option(
        "--shots", metavar="all|COUNT|LIST|FILE", help="Part of the split: 50, 30400-30450,30471 or all,-30421."
    ),
    click.option(
        "--outliers", metavar="official|none|FILE", help="[default: official with a published split, else none]"
    ),
    click.option("--benchmark-files", metavar="DIR", help="Read the published split and outlier files from here."),
    click.option("--chunk-length", type=SECONDS, metavar="SECONDS", help="[default: 0.005]"),
    click.option("--chunk-stride", type=SECONDS, metavar="SECONDS", help="[default: the chunk length]"),
    click.option("--max-chunks", type=COUNT, help="Newest chunks kept for each role.  [default: 50]"),
    cache_option,
    workers_option,
    click.option("--scheduler", metavar="ADDRESS", help="Use this Dask cluster, which must share our files."),
)


@click.group(cls=Commands)
@click.version_option(package_name="tokakit")
def main() -> None:
    """Turn FAIR-MAST shots into token stores for `tokatrain`."""


@main.command()
@click.option("--tasks", "wanted", default="all", show_default=True, help="`all`, or a list: 1-1,2-3,group4,pretrain.")
@click.option("--codecs", metavar="tuned|shipped|identity|FILE", help="[default: shipped until the cache is tuned]")
@data_options
def build(wanted: str, cache: Path, workers: int | None, scheduler: str | None, **options: Any) -> None:
    """Window, chunk, filter and encode shots. What is already built is reused.

    The cache remembers every option but --tasks, --workers and --scheduler.
    """
    from mastprep.cluster import Cluster
    from tokacore.files import exclusive
    from tokacore.tasks import select

    names, cache = select(wanted), cache.resolve()
    with exclusive(cache), Cluster(workers, scheduler) as cluster:
        _build(cache, _dataset(cache, options), names, cluster)


@main.command("tune-dct")
@click.option("--energy", type=SHARE, help="Share of the energy that tokens and task targets keep.  [default: 0.999]")
@click.option("--pretrain-energy", type=SHARE, help="The same for pretraining targets.  [default: 0.995]")
@click.option("--token-budget", type=COUNT, help="Most coefficients in a token.  [default: 4096]")
@click.option("--target-budget", type=COUNT, help="Most in a task's target.  [default: 9216]")
@click.option("--pretrain-budget", type=COUNT, help="Most in a pretraining target.  [default: 4096]")
@click.option("--sample", type=COUNT, help="Training shots to tune on.  [default: 100]")
@click.option("--ranked", is_flag=True, help="Keep the strongest coefficients in place of a box.")
@click.option("--tasks", "wanted", help="[default: those built, else all]")
@data_options
def tune_dct(wanted: str | None, cache: Path, workers: int | None, scheduler: str | None, **options: Any) -> None:
    """Size each signal's DCT on training shots, and re-encode the built tasks."""
    from dataclasses import replace

    from mastprep.build import remember
    from mastprep.cluster import Cluster
    from mastprep.sizes import Codecs, tuned_file
    from mastprep.summary import tuning_summary
    from mastprep.tune import Goals, tune
    from tokacore.cache import Manifest
    from tokacore.files import exclusive
    from tokacore.tasks import select, tasks

    given = {key: options.pop(key) for key in Goals.model_fields}
    goals = Goals.parse({key: value for key, value in given.items() if value is not None}, "options")
    cache = cache.resolve()
    with exclusive(cache), Cluster(workers, scheduler) as cluster:
        built = list(Manifest.load(cache).tasks)
        names = select(wanted) if wanted else built or list(tasks())
        dataset = _dataset(cache, options)
        codecs = Codecs.to_tune(dataset, cache)
        layouts = [codecs.layout(tasks()[name]) for name in names]
        remember(cache, dataset)
        sizes, results = tune(dataset, layouts, goals, cluster)
        path = tuned_file(dataset, cache)
        codecs.chosen.under(sizes).save(path)
        click.echo(f"{tuning_summary(results, goals)}\n\nTuned on {len(sizes.tuned_on)} training shots; see {path}.\n")
        dataset = replace(dataset, settings=dataset.settings.model_copy(update={"codecs": "tuned"}))
        _build(cache, dataset, built, cluster)


@main.command()
@click.argument("folder", metavar="DIR", type=FOLDER)
@click.option("--shots", type=click.IntRange(1, 100_000), required=True, help="How many.")
@click.option("--seed", type=click.IntRange(min=0), default=0, show_default=True)
@workers_option
def synth(folder: Path, shots: int, seed: int, workers: int | None) -> None:
    """Make a synthetic archive in FAIR-MAST's layout, with its own split.csv."""
    from mastprep.cluster import Cluster
    from mastprep.synth.archive import synthesise

    with Cluster(workers) as cluster:
        synthesise(folder.resolve(), shots, seed, cluster)
    click.echo(f"{folder} holds {shots} synthetic shots. Next: mastprep build --tasks all --source {folder}")


@main.command()
@cache_option
@click.option("--yes", is_flag=True, help="Do not ask first.")
def clean(cache: Path, yes: bool) -> None:
    """Delete the stores that earlier settings and tunings left. The mirror stays."""
    import shutil

    from mastprep.clean import disk_bytes, unused
    from mastprep.summary import readable
    from tokacore.files import exclusive

    with exclusive(cache):
        folders = unused(cache)
        amount = f"{len(folders)} unused stores ({readable(sum(map(disk_bytes, folders)))})"
        if folders and not yes:
            click.confirm(f"Delete {amount}? Runs trained on them could no longer be evaluated.", abort=True)
        for folder in folders:
            (folder / "zarr.json").unlink(missing_ok=True)  # first, so that half a store never passes for a whole
            shutil.rmtree(folder)
    click.echo(f"Deleted {amount}.")


def _dataset(cache: Path, options: dict[str, Any]) -> "Dataset":
    from mastprep.dataset import open_dataset
    from mastprep.settings import Settings
    from tokacore.cache import Manifest

    return open_dataset(Settings.resolve(Manifest.load(cache).settings, options), cache)


def _build(cache: Path, dataset: "Dataset", names: list[str], cluster: "Cluster") -> None:
    from mastprep.build import build
    from mastprep.summary import build_summary
    from tokacore.cache import Manifest

    before = Manifest.load(cache).tasks
    built = build(cache, dataset, names, cluster)
    click.echo(build_summary(cache, dataset, built) if names else "Next: mastprep build --tasks all")
    if stale := [name for name in before if name not in built.manifest.tasks]:
        note(f"Not built with these settings, though the earlier stores are kept: --tasks {','.join(stale)}")
