"""Running jobs on Dask. The cluster starts with the first job, so a command with nothing to do never waits for it."""

import logging
import math
import os
import signal
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from threadpoolctl import threadpool_limits

from tokacore.errors import UserError
from tokacore.files import LOCK
from tokacore.memory import keep_freed_memory
from tokacore.terminal import note, progress

if TYPE_CHECKING:
    from distributed import Client, Future

T = TypeVar("T")
WORKER_BYTES = 2 << 30
MOST_WORKERS = 32  # by default; a login node's cores are not all ours
QUEUE = 256  # jobs handed to the scheduler at once, which holds each in memory
_CONFIG = {
    "distributed.worker.profile.enabled": False,
    "distributed.admin.low-level-log-length": 0,  # or the scheduler keeps each worker's last 1,000 jobs
}


class Cluster(ExitStack):
    def __init__(self, workers: int | None = None, scheduler: str | None = None, cache: Path | None = None) -> None:
        super().__init__()
        if workers and scheduler:
            raise UserError("--workers starts a local cluster and --scheduler joins another: pass only one")
        self._workers, self._scheduler, self._cache = workers, scheduler, cache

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
                client = connect(self._scheduler)
            except (OSError, ValueError):
                raise UserError(f"no Dask scheduler answers at {self._scheduler}: check --scheduler") from None
            self._join(client)
            return client
        self.enter_context(dask.config.set(_CONFIG))
        cluster = LocalCluster(
            n_workers=self._workers or max(1, min(CPU_COUNT, MEMORY_LIMIT // WORKER_BYTES, MOST_WORKERS)),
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

    def run(
        self, title: str, unit: str, total: int, jobs: Iterable[tuple[int, Callable[[], T]]], most: float = math.inf
    ) -> Iterator[T]:
        """Run jobs as they come, and yield their results in order.

        Each has a weight, of the progress bar's `total`. Those under way weigh at `most` that much, unless one does.
        """
        if not total:
            return
        from distributed import KilledWorker

        queue: deque[tuple[int, Future[T]]] = deque()

        def result() -> T:
            weight, future = queue.popleft()
            try:
                value: T = future.result()
            except KilledWorker:
                raise UserError("workers keep dying, perhaps short of memory: try fewer --workers") from None
            except (CancelledError, ConnectionError):
                raise UserError("the Dask scheduler was lost: repeat the command to carry on") from None
            bar.update(weight)
            return value

        client, shape = self._client, {} if unit else {"bar_format": "{l_bar}{bar}| {elapsed}<{remaining}"}
        with progress(title, total, unit, **shape) as bar:
            for number, (weight, job) in enumerate(jobs):
                while queue and (
                    queue[0][1].done() or len(queue) >= QUEUE or weight + sum(own for own, _ in queue) > most
                ):
                    yield result()
                queue.append((weight, client.submit(call, job, pure=False, priority=-number)))
            while queue:
                yield result()

    def _join(self, client: "Client") -> None:
        """Another's cluster may lack this package or our files, and would then fail obscurely."""
        if not client.nthreads():
            note(f"Waiting for a worker to join {self._scheduler}.")
            client.wait_for_workers(1)
        try:
            versions = client.run(version, "tokakit")
        except ImportError:
            versions = {"A worker": None}
        for worker, theirs in versions.items():
            if theirs != version("tokakit"):
                raise UserError(f"{worker} does not have tokakit {version('tokakit')}: start it in this environment")
        for worker, sees in client.run(os.path.exists, f"{self._cache}/{LOCK}").items():
            if not sees:
                raise UserError(f"the worker {worker} does not see {self._cache}: put the cache on a shared disk")


def _ignore_interrupts() -> None:
    """Ctrl-C stops the command, which stops its workers; left to them, each prints a traceback."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def call(job: Callable[[], T]) -> T:
    """On one thread: BLAS rounds differently on several, and a store's bytes must not depend on the cluster."""
    threadpool_limits(1, "blas")  # for good, since a worker's other threads may be in the middle of a job
    keep_freed_memory()
    return job()
