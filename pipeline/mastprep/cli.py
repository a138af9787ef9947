"""The `mastprep` command. Each verb imports what it needs when it runs, so that `--help` is instant."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tokacore.errors import UserError
from tokacore.terminal import FOLDER, Commands, cache_option, note, readable, together

if TYPE_CHECKING:
    from mastprep.build import Build
    from mastprep.cluster import Cluster
    from mastprep.dataset import Dataset
    from mastprep.estimate import Estimate

COUNT = click.IntRange(min=1)
SHARE = click.FloatRange(0, 1, min_open=True)
SECONDS = click.FloatRange(min=1e-4)
workers_option = click.option("--workers", type=COUNT, help="Processes of the local cluster.  [default: one a core]")
tasks_option = click.option(
    "--tasks", "wanted", default="all", show_default=True, help="`all`, or a list: 1-1,2-3,group4,pretrain."
)
dry_run_option = click.option("--dry-run", is_flag=True, help="Only print the expected requests, download and disk.")

# Most of these are fields of `Settings`, and default to what the cache remembers.
data_options = together(
    click.option("--source", metavar="URL|DIR|TAR", help="The shots.  [default: s3://mast/tokamark/v1]"),
    click.option("--endpoint", metavar="URL", help="The S3 server.  [default: FAIR-MAST's]"),
    click.option("--define", metavar="FILE|none", help="Tasks and signals of your own."),
    click.option("--protocol", metavar="revised|paper", help="The benchmark's edition.  [default: revised]"),
    click.option(
        "--split",
        metavar="official|temporal|random|FILE",
        help="[default: the source's split.csv if it has one, else official]",
    ),
    click.option("--seed", type=click.IntRange(min=0), help="Seed of the random split.  [default: 0]"),
    click.option("--shots", metavar="all|COUNT|LIST|FILE", help="Part of the split: 50, or 30400-30450,30471."),
    click.option("--leave-out", metavar="none|LIST|FILE", help="Corrupt shots to go without, beside any earlier ones."),
    click.option(
        "--outliers", metavar="official|none|FILE", help="[default: official with a published split, else none]"
    ),
    click.option("--benchmark-files", metavar="DIR", help="Read the published split and outlier files from here."),
    cache_option,
    click.option(
        "--patience", type=SECONDS, default=180, show_default=True, metavar="SECONDS", help="With a failing server."
    ),
    click.option("--ignore-disk", is_flag=True, help="Start even if the disk looks too small."),
)
encoding_options = together(
    click.option("--chunk-length", type=SECONDS, metavar="SECONDS", help="[default: 0.005]"),
    click.option("--chunk-stride", type=SECONDS, metavar="SECONDS", help="[default: the chunk length]"),
    click.option("--max-chunks", type=COUNT, help="Newest chunks kept for each role.  [default: 50]"),
    workers_option,
    click.option("--scheduler", metavar="ADDRESS", help="Use this Dask cluster, which must share our files."),
)


@click.group(cls=Commands)
@click.version_option(package_name="tokakit")
def main() -> None:
    """Turn FAIR-MAST shots into token stores for `tokatrain`."""


@main.command()
@tasks_option
@data_options
@click.option("--recheck", is_flag=True, help="Ask again for the objects that the server said it lacks.")
@dry_run_option
def fetch(wanted: str, cache: Path, ignore_disk: bool, recheck: bool, dry_run: bool, **options: Any) -> None:
    """Copy what the tasks need into the cache's mirror, after which `build` works offline."""
    from mastprep import fetch as fetching
    from mastprep.estimate import estimate
    from mastprep.summary import fetch_summary

    cache = cache.resolve()
    with _dataset(cache, wanted, options, None) as (dataset, names):
        wants = fetching.wants_of(dataset, names)
        if _begin(cache, dataset, estimate(cache, dataset.source, wants, []), ignore_disk, dry_run):
            fetching.fetch(cache, dataset, wants, recheck=recheck)
            click.echo(f"{fetch_summary(dataset) or 'Nothing had to be fetched.'} {len(wants):,} shots are ready.")
            click.echo(f"Next, with or without a network: mastprep build --tasks {wanted}")


@main.command()
@tasks_option
@click.option("--codecs", metavar="tuned|shipped|identity|FILE", help="[default: shipped until the cache is tuned]")
@data_options
@encoding_options
@dry_run_option
def build(wanted: str, cache: Path, ignore_disk: bool, dry_run: bool, **options: Any) -> None:
    """Fetch, window, chunk, filter and encode shots. What is already done is reused.

    The cache remembers the options that say which shots to use and how to encode them.
    """
    from mastprep.build import Build
    from mastprep.cluster import Cluster

    cache = cache.resolve()
    cluster = Cluster(options.pop("workers"), options.pop("scheduler"), cache)
    with _dataset(cache, wanted, options, None if dry_run else cluster) as (dataset, names):
        job = Build(cache, dataset, names)
        if _begin(cache, dataset, job.estimate(), ignore_disk, dry_run):
            _build(job, cluster)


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
@encoding_options
def tune_dct(wanted: str | None, cache: Path, ignore_disk: bool, **options: Any) -> None:
    """Size each signal's DCT on training shots, and re-encode the built tasks."""
    from dataclasses import replace

    from mastprep.build import Build
    from mastprep.cluster import Cluster
    from mastprep.estimate import estimate
    from mastprep.sizes import Codecs, tuned_file
    from mastprep.summary import tuning_summary
    from mastprep.tune import Goals, Tuning
    from tokacore.cache import Manifest

    given = {key: options.pop(key) for key in Goals.model_fields}
    goals = Goals.parse({key: value for key, value in given.items() if value is not None}, "options")
    cache = cache.resolve()
    cluster = Cluster(options.pop("workers"), options.pop("scheduler"), cache)
    with _dataset(cache, wanted or "all", options, cluster) as (dataset, names):
        built = [name for name in Manifest.load(cache).tasks if name in dataset.tasks]
        names = names if wanted else built or names
        codecs = Codecs.to_tune(dataset, cache)
        tuning = Tuning(dataset, [codecs.layout(dataset.tasks[name]) for name in names], goals)
        _begin(cache, dataset, estimate(cache, dataset.source, tuning.wants, []), ignore_disk)
        sizes, results = tuning.run(cache, cluster)
        path = tuned_file(dataset, cache)
        codecs.chosen.under(sizes).save(path)
        click.echo(f"{tuning_summary(results, goals)}\n\nTuned on {len(sizes.tuned_on)} training shots; see {path}.\n")
        dataset = replace(dataset, settings=dataset.settings.model_copy(update={"codecs": "tuned"}))
        job = Build(cache, dataset, built)
        _begin(cache, dataset, job.estimate(), ignore_disk)
        _build(job, cluster)


@main.command()
@cache_option
@click.option("--json", "as_json", is_flag=True, help="For programs; this has each target's codec too.")
@click.option("--plot", "shot", type=int, metavar="SHOT", help="Draw its signals beside what their codecs keep.")
@click.option("--tasks", "wanted", help="With --plot, only these tasks' signals.  [default: those built]")
@click.option("--out", type=click.Path(dir_okay=False, path_type=Path), help="A .png or .pdf.  [default: shot-N.png]")
def inspect(cache: Path, as_json: bool, shot: int | None, wanted: str | None, out: Path | None) -> None:
    """Show a cache's shots, windows, signals, codecs and sizes."""
    import json

    from mastprep.inventory import describe, inventory

    if shot is not None:
        from mastprep.plot import plot_shot

        plot_shot(cache, shot, wanted or "all", out := out or Path(f"shot-{shot}.png"))
        click.echo(f"Written to {out}")
        return
    if wanted or out:
        raise UserError("--tasks and --out go with --plot")
    held = inventory(cache)
    click.echo(json.dumps(held, indent=2) if as_json else describe(held))


@main.command()
@cache_option
@click.option("--repair", is_flag=True, help="Delete what is damaged, so that `build` makes or fetches it again.")
def verify(cache: Path, repair: bool) -> None:
    """Check every store and the mirror by checksum and, on the official split, compare with the published figures."""
    from mastprep import verify as checks
    from mastprep.clean import delete
    from tokacore.files import exclusive

    with exclusive(cache, wait=True) if repair and cache.exists() else nullcontext():
        (stores, faults), (copies, more) = checks.damaged_stores(cache), checks.damaged_copies(cache)
        faults |= more
        for path, problem in faults.items():
            click.echo(f"{path}: {problem}")
            if repair:
                delete(path)
    if not stores and not copies:
        raise UserError(f"{cache} holds nothing to verify: run `mastprep build`, or pass another --cache")
    if faults and not repair:
        raise UserError(f"{len(faults):,} damaged: run `mastprep verify --repair`, then `mastprep build` again")
    if faults:
        click.echo(f"Deleted {len(faults):,}. Repeat `mastprep build` to replace them.")
        return
    click.echo(f"All {stores:,} stores{f' and {copies:,} mirrored shots' * bool(copies)} match their checksums.")
    if isinstance(found := checks.comparisons(cache), str):
        click.echo(f"Not compared with the published figures: {found}.")
        return
    click.echo(f"\n{checks.comparison_table(found)}\n")
    if off := sum(not one.agrees for one in found):
        raise UserError(f"{off} of {len(found)} figures are not as published: check the source and the outlier list")
    click.echo(f"All {len(found)} figures agree with the published ones.")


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
    from mastprep.clean import delete, disk_bytes, unused
    from tokacore.files import exclusive

    with exclusive(cache):
        folders = unused(cache)
        amount = f"{len(folders)} unused stores ({readable(sum(map(disk_bytes, folders)))})"
        if folders and not yes:
            click.confirm(f"Delete {amount}? Runs trained on them could no longer be evaluated.", abort=True)
        for folder in folders:
            delete(folder)
    click.echo(f"Deleted {amount}.")


@contextmanager
def _dataset(
    cache: Path, wanted: str, options: dict[str, Any], cluster: "Cluster | None"
) -> Iterator[tuple["Dataset", list[str]]]:
    """With the names of the wanted tasks. The cache is ours for as long as this is open."""
    from mastprep.dataset import chosen_tasks, open_dataset
    from mastprep.definitions import Definitions
    from mastprep.settings import Settings
    from mastprep.statistics import with_own_signals
    from tokacore.cache import Manifest
    from tokacore.files import exclusive

    patience = options.pop("patience")
    with exclusive(cache, wait=True), cluster or nullcontext():
        settings = Settings.resolve(Manifest.load(cache).remembered, options)
        names = chosen_tasks(wanted, Definitions.of(settings))
        with open_dataset(settings, cache, patience) as dataset:
            yield with_own_signals(dataset, cache, cluster), names


def _begin(cache: Path, dataset: "Dataset", cost: "Estimate", ignore_disk: bool, dry_run: bool = False) -> bool:
    """Say what a job costs, and whether to go on."""
    from mastprep.published import published
    from tokacore.cache import Manifest

    text = cost.text(published().is_at(dataset.settings.source, dataset.settings.endpoint))
    if dry_run and cost.failure:
        raise cost.failure
    if dry_run or cost.is_large:
        click.echo(text if dry_run else f"{text}\n", err=not dry_run)
    if not ignore_disk:
        cost.check(cache)
    if not dry_run:  # before long work, so that a command after a failure carries on with the same settings
        Manifest.load(cache).intending(dataset.settings.model_dump(mode="json")).save(cache)
    return not dry_run


def _build(job: "Build", cluster: "Cluster") -> None:
    from mastprep.summary import build_summary
    from tokacore.cache import Manifest

    before = Manifest.load(job.cache).tasks
    after = job.run(cluster).tasks
    click.echo(build_summary(job) if job.requested else "Next: mastprep build --tasks all")
    if stale := [name for name in before if name not in after]:
        note(f"Not built with these settings, though the earlier stores are kept: --tasks {','.join(stale)}")
