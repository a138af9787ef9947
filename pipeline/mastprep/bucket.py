"""Reading an S3 archive through a local mirror, so that no object is fetched twice.

A shot's mirror is a folder with one uncompressed zip for each round of fetching, and a list of the keys that the
server twice said it lacks.
"""

import json
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from zipfile import ZipFile, ZipInfo

from tenacity import Retrying, retry_if_not_exception_type, stop_after_delay, wait_random_exponential

from mastprep.source import Entry, Source
from tokacore.catalogue import Signal
from tokacore.errors import UserError
from tokacore.files import atomic, write_text
from tokacore.records import fingerprint
from tokacore.shots import Shot, local

CONNECTIONS = 16  # for all workers together: the archive is a shared public service
PATIENCE = 120.0  # seconds of retrying one object


class Unreachable(UserError):
    """The server is at fault, not a shot, so there is no use in trying the others."""


@dataclass(frozen=True)
class Bucket(Source):
    url: str
    endpoint: str
    mirrors: Path
    connections: int = CONNECTIONS

    @property
    def mirror(self) -> Path:
        return self.mirrors / fingerprint(self.url, self.endpoint)

    def names(self, *, fresh: bool = False) -> list[str]:
        listing = self.mirror / "listing.json"
        if not fresh and listing.exists():
            return list(json.loads(listing.read_bytes()))
        try:
            paths = self._filesystem().ls(self.url, detail=False, refresh=True)
        except Exception as error:  # botocore's errors share no base with OSError
            raise UserError(
                f"cannot list {self.url} at {self.endpoint} ({type(error).__name__}: {error}): "
                "check --source, --endpoint and the network"
            ) from None
        names = sorted(path.rstrip("/").rsplit("/", 1)[-1] for path in paths)
        if any(".zarr" in name for name in names):
            write_text(listing, json.dumps(names))
        return names

    def stamp(self, entry: Entry) -> object:
        return self.url, self.endpoint  # the mirror never changes

    def file(self, name: str) -> Path:
        path = self.mirror / name
        if not path.exists():
            data = self._get(self._filesystem(), name)
            if data is None:
                raise UserError(f"{self.url}/{name} is listed but not served: try again later")
            with atomic(path) as scratch:
                scratch.write_bytes(data)
        return path

    @contextmanager
    def open(self, entry: Entry, signals: Iterable[Signal]) -> Iterator[Shot]:
        if entry.name.endswith(".zip"):
            with super().open(entry, signals) as shot:
                yield shot
            return
        try:
            yield Shot(partial(self._fetch, entry), signals, consolidated=True)
        except Unreachable:
            raise
        except UserError as error:
            (self.mirror / entry.name / "absent.json").unlink(missing_ok=True)  # ask again next time
            raise UserError(f"{error.args[0]} (delete {self.mirror / entry.name} to fetch it afresh)") from None

    def _fetch(self, entry: Entry, keys: Collection[str]) -> dict[str, bytes]:
        folder = self.mirror / entry.name
        objects = {key: data for path in folder.glob("*.zip") for key, data in local(path)(keys).items()}
        misses = folder / "absent.json"
        absent = set(json.loads(misses.read_bytes()) if misses.exists() else ())
        needed = [key for key in keys if key not in objects and key not in absent]
        if not needed:
            return objects
        answers: dict[str, bytes | None] = {}
        filesystem, pool = self._filesystem(), ThreadPoolExecutor(self.connections)

        def ask(key: str) -> None:
            answers[key] = self._get(filesystem, f"{entry.name}/{key}")

        try:
            list(pool.map(ask, needed))
        finally:  # keep what arrived, even if the rest did not
            pool.shutdown(cancel_futures=True)
            fetched = {key: data for key, data in sorted(answers.items()) if data is not None}
            if fetched:
                with atomic(folder / f"{fingerprint(list(fetched))}.zip") as scratch, ZipFile(scratch, "w") as archive:
                    for key, data in fetched.items():
                        archive.writestr(ZipInfo(key), data)
        if len(fetched) < len(answers):
            write_text(misses, json.dumps(sorted(absent | (answers.keys() - fetched.keys()))))
        return objects | fetched

    def _get(self, filesystem: Any, key: str) -> bytes | None:
        """None if the object is absent. Only a repeated 404 means that: a refusal or a time-out never does."""
        retrying = Retrying(
            retry=retry_if_not_exception_type((FileNotFoundError, PermissionError)),
            wait=wait_random_exponential(0.5, max=20),
            stop=stop_after_delay(PATIENCE),
            reraise=True,
        )
        try:
            for _ in range(2):
                with suppress(FileNotFoundError):
                    return bytes(retrying(filesystem.cat_file, f"{self.url}/{key}"))
        except Exception as error:
            raise Unreachable(
                f"could not fetch {self.url}/{key} from {self.endpoint} ({type(error).__name__}: {error}): "
                "run the command again to continue; what was fetched is kept"
            ) from None
        return None

    def _filesystem(self) -> Any:
        import s3fs

        return s3fs.S3FileSystem(
            anon=True,
            endpoint_url=self.endpoint,
            max_concurrency=1,  # otherwise a HEAD goes before every GET
            config_kwargs={
                "s3": {"addressing_style": "path"},
                "retries": {"total_max_attempts": 1},
                "read_timeout": 60,
                "max_pool_connections": self.connections,
            },
        )
