"""Running jobs on Dask. The cluster starts with the first job, so a command with nothing to do never waits for it."""

import logging
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import cached_property
from typing import TYPE_CHECKING, TypeVar

from threadpoolctl import threadpool_limits

from mastprep.bucket import CONNECTIONS
from tokacore.errors import UserError
from tokacore.terminal import progress

if TYPE_CHECKING:
    from distributed import Client

T = TypeVar("T")
WORKER_BYTES = 2 << 30
_CONFIG = {
    "distributed.worker.profile.enabled": False,
    # Dask has glibc return freed memory at once, and faulting it in again for each array takes a third of a build.
    "distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": 512 << 20,
    "distributed.nanny.pre-spawn-environ.MALLOC_MMAP_THRESHOLD_": 32 << 20,
}


class Cluster(ExitStack):
    def __init__(self, workers: int | None = None, scheduler: str | None = None) -> None:
        super().__init__()
        if workers and scheduler:
            raise UserError("--workers starts a local cluster and --scheduler joins another: pass only one")
        self._workers, self._scheduler = workers, scheduler

    @cached_property
    def _client(self) -> "Client":
        import dask
        from dask.system import CPU_COUNT
        from distributed import Client, LocalCluster
        from distributed.system import MEMORY_LIMIT

        def connect(address: str) -> Client:
            client = Client(address, timeout=10, set_as_default=False)
            self.callback(client.close)
            return client

        if self._scheduler:
            try:
                return connect(self._scheduler)
            except (OSError, ValueError):
                raise UserError(f"no Dask scheduler answers at {self._scheduler}: check --scheduler") from None
        self.enter_context(dask.config.set(_CONFIG))
        cluster = LocalCluster(
            n_workers=self._workers or max(1, min(CPU_COUNT, MEMORY_LIMIT // WORKER_BYTES, CONNECTIONS)),
            threads_per_worker=1,
            memory_limit=None,  # workers hold no results that Dask could spill
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False},
            silence_logs=logging.CRITICAL,  # a job's error is reported once, by the command
        )
        client = connect(self.enter_context(cluster).scheduler_address)
        client.run(_ignore_interrupts)
        return client

    @property
    def size(self) -> int:
        return max(1, sum(self._client.nthreads().values()))

    def run(self, title: str, unit: str, jobs: Sequence[tuple[int, Callable[[], T]]]) -> Iterator[T]:
        """Run jobs, each with its weight in `unit`s for the progress bar, and yield their results in order."""
        if not jobs:
            return
        from distributed import KilledWorker

        futures = [self._client.submit(call, job, pure=False, priority=-i) for i, (_, job) in enumerate(jobs)]
        futures.reverse()  # popped from the end, so that each result is released once it is used
        with progress(title, sum(weight for weight, _ in jobs), unit) as bar:
            for weight, _ in jobs:
                try:
                    result = futures.pop().result()
                except KilledWorker:
                    raise UserError("workers keep dying, perhaps short of memory: try fewer --workers") from None
                bar.update(weight)
                yield result


def _ignore_interrupts() -> None:
    """Ctrl-C stops the command, which stops its workers; left to them, each prints a traceback."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def call(job: Callable[[], T]) -> T:
    """On one thread: BLAS rounds differently on several, and a store's bytes must not depend on the cluster."""
    with threadpool_limits(1):
        return job()
