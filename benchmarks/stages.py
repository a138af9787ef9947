"""Time each stage of each task in one process, beside a baseline. Figures are medians of interleaved rounds."""

import argparse
import contextlib
import io
import statistics
import sys
from pathlib import Path

import torch
from cases import Ours, Plain
from tabulate import tabulate
from threadpoolctl import threadpool_limits

from tokacore.tasks import select
from tokatrain.hardware import pick_device

# Each stage's heading, and how seconds are shown.
STAGES = {
    "tokenise": ("Tokenise, ms a shot", lambda seconds: 1e3 * seconds),
    "tokenise_test": ("The same, test shot", lambda seconds: 1e3 * seconds),
    "tune": ("Tune, ms a shot", lambda seconds: 1e3 * seconds),
    "assemble": ("Assemble, windows/s", lambda seconds: 1 / seconds),
    "train": ("Train, windows/s", lambda seconds: 1 / seconds),
    "evaluate": ("Evaluate, windows/s", lambda seconds: 1 / seconds),
    "one_window": ("One window, ms", lambda seconds: 1e3 * seconds),
}


def medians(cases: list[Ours], stage: str, rounds: int) -> list[float | None]:
    threads = 1 if stage.startswith(("tokenise", "tune")) else None
    with contextlib.redirect_stderr(io.StringIO()), threadpool_limits(threads, "blas"):
        runs = [[getattr(case, stage)() for case in cases] for _ in range(rounds)]
    return [own[0] and statistics.median(own) for own in zip(*runs, strict=True)]


def figure(value: float) -> str:
    return f"{float(f'{value:.3g}'):,.0f}" if value >= 100 else f"{value:.3g}"


def main(arguments: list[str] | None = None, baseline: type[Ours] = Plain) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cache", type=Path, help="built from shots that are still at hand")
    parser.add_argument("--tasks", default="all")
    parser.add_argument("--stages", default=",".join(STAGES))
    parser.add_argument("--device", default="auto")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args(arguments)
    stages, rows, ratios = options.stages.split(","), [], {}
    for task in select(options.tasks):
        torch.manual_seed(0)
        cases = [kind(options.cache.resolve(), task, pick_device(options.device)) for kind in (Ours, baseline)]
        rows.append([task])
        for stage in stages:
            ours, theirs = medians(cases, stage, options.rounds)
            rows[-1].append(figure(STAGES[stage][1](ours)) if ours else "")
            if ours and theirs:
                ratios.setdefault(stage, []).append(theirs / ours)
                rows[-1][-1] += f" ({theirs / ours:.1f}x)"
        print(*rows[-1], sep=" | ", file=sys.stderr)
    means = [f"{statistics.geometric_mean(ratios[stage]):.1f}x" if stage in ratios else "" for stage in stages]
    headers = ["Task", *(STAGES[stage][0] for stage in stages)]
    print(tabulate([*rows, ["Geometric mean", *means]], headers, "github", disable_numparse=True))


if __name__ == "__main__":
    main()
