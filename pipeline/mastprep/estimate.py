"""What a job will cost, from the metadata of a few of its shots."""

import shutil
import statistics
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from mastprep.plan import StorePlan
from mastprep.sources.base import FaultyShot, Source, Survey, Want
from tokacore.errors import UserError
from tokacore.terminal import readable

SAMPLE = 12  # shots among those not yet begun, and as many among the others
JOINED_SHARE = 0.25  # of a build's bytes are joined at once, and so are on disk twice
LARGE_BYTES = 1e9
LARGE_REQUESTS = 1000
ARCHIVE_RATE = 20  # requests a second, as FAIR-MAST's users report


@dataclass(frozen=True)
class Estimate:
    shots: int
    requests: int
    download: float  # bytes, as are the others
    stores: float  # still to be encoded
    joined: float  # the whole of the stores that those complete
    free: int
    failure: FaultyShot | None  # if every shot that was looked at failed, so that the figures mean nothing

    @property
    def disk(self) -> float:
        return self.download + self.stores + JOINED_SHARE * self.joined

    @property
    def is_large(self) -> bool:
        return self.disk > LARGE_BYTES or self.requests > LARGE_REQUESTS

    def text(self, at_archive: bool) -> str:
        download = f"about {self.requests:,} requests for {readable(self.download)}" if self.requests else "nothing"
        if at_archive and (hours := self.requests / ARCHIVE_RATE / 3600) > 1:
            download += f", which takes FAIR-MAST {hours:,.0f} hours or more; its bulk copy is much quicker"
        lines = [f"Shots:     {self.shots:,} to go through", f"Download:  {download}"]
        lines += [f"Stores:    about {readable(self.stores)}"] if self.joined else []
        return "\n".join([*lines, f"Disk:      about {readable(self.disk)} at the peak, of {readable(self.free)} free"])

    def check(self, cache: Path) -> None:
        if self.disk > self.free:
            raise UserError(
                f"this needs about {readable(self.disk)}, and {cache} has {readable(self.free)} free: make room, pass "
                "another --cache, choose fewer --shots or --tasks, or try anyway with --ignore-disk"
            )


def estimate(
    cache: Path, source: Source, wants: Sequence[Want], stores: Sequence[tuple[StorePlan, int, int]]
) -> Estimate:
    """Each store comes with the number of its shots that are still to be encoded, and of all its shots."""

    failures = []

    def survey(want: Want) -> Survey | None:
        try:
            return source.survey(want)
        except FaultyShot as error:  # the job itself will name it
            failures.append(error)
            return None

    strata: dict[bool, list[Want]] = {}
    for want in wants:
        strata.setdefault(source.started(want.entry), []).append(want)
    requests, download, surveys, pool = 0.0, 0.0, [], ThreadPoolExecutor(SAMPLE)
    try:
        for members in strata.values():
            sample = [members[i] for i in sorted({i * len(members) // SAMPLE for i in range(SAMPLE)})]
            found = [(want, result) for want, result in zip(sample, pool.map(survey, sample), strict=True) if result]
            requests += sum(result.requests for _, result in found) * len(members) / max(1, len(found))
            download += sum(result.download for _, result in found) * len(members) / max(1, len(found))
            surveys += [({signal.name for signal in want.signals}, result.seconds) for want, result in found]
    finally:
        pool.shutdown(wait=False)

    def size(store: StorePlan) -> float:
        """Of an average shot. The median over signals sets aside any that are stored at another rate."""
        shots = [
            statistics.median(lasts.values())
            * (store.rate - sum(r for n, r in store.outputs.items() if n not in lasts))
            if lasts.keys() & set(store.signals)
            else 0
            for names, lasts in surveys
            if names.intersection(store.signals)
        ]
        return statistics.fmean(shots or [0])

    sizes = [(size(store), pending, count) for store, pending, count in stores]
    return Estimate(
        len(wants),
        round(requests),
        download,
        sum(each * pending for each, pending, _ in sizes),
        sum(each * count for each, _, count in sizes),
        shutil.disk_usage(cache).free,
        min(failures, key=str) if failures and not surveys else None,
    )
