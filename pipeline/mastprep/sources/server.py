"""Asking a slow and faulty server for objects, without ever taking its faults for facts about the data.

The command makes every request itself, so the cap on connections holds for any number of workers. Coroutines run on
fsspec's event loop, and other threads wait for them.
"""

import asyncio
import math
import threading
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import CancelledError, Future, as_completed
from functools import partial
from typing import Any, TypeVar

from tenacity import AsyncRetrying, retry_if_exception, stop_after_attempt, stop_after_delay, wait_random_exponential

from mastprep.sources.base import Unreachable
from tokacore.errors import UserError
from tokacore.objects import Corrupt, Wanted
from tokacore.terminal import note

CONNECTIONS = 16  # the archive is a shared public service
TIMEOUT = 30.0  # seconds of silence on a connection
FIRST_CONTACT = 3.0  # seconds of trying an address that has never worked, if it looks like a typing mistake
# Seconds between askings, before "absent" or "corrupt" is believed. A server that has been wrong gets the longer list:
# if one answer in ten is false, ten in a row are so for one object in 10,000 million.
PAUSES, DOUBTFUL_PAUSES = (0.2, 0.8, 2.0), (0.2, 0.8, 2.0, *[0.2] * 6)

T = TypeVar("T")
Check = Callable[[bytes], object]
Landmark = tuple[str, str]  # the key of an object that exists, and its first bytes in hexadecimal


class Server:
    def __init__(self, url: str, endpoint: str, patience: float, landmark: Landmark | None) -> None:
        self.url, self.landmark, self.requests, self.bytes = url, landmark, 0, 0
        self._endpoint, self._patience, self._doubted = endpoint, patience, False
        self._served = -math.inf  # when the latest request that succeeded was sent
        self._failing: float | None = None  # since when none has succeeded
        self._noted, self._closed = False, False
        self._down: Unreachable | None = None
        self._futures: set[Future[Any]] = set()
        self._connecting = threading.Lock()
        self._files: Any = None

    def get(self, wanted: Wanted) -> Iterator[tuple[str, bytes | None]]:
        """Each object as it arrives, or None if it is absent. The first failure is raised after all the others."""
        self._connect()
        futures = {self._start(self._object(key, check)): key for key, check in wanted.items()}
        failures = {}
        for future in as_completed(futures):
            key = futures.pop(future)
            try:
                data = future.result()
            except UserError as error:
                failures[key] = error
            else:
                yield key, data
        if failures:
            raise failures[min(failures)]

    def one(self, key: str, check: Check) -> bytes | None:
        return dict(self.get({key: check}))[key]

    def glance(self, key: str, check: Check) -> bytes | None:
        """For a guess at a key: None proves nothing."""
        self._connect()
        try:
            return self._start(self._retried(key, partial(self._body, key, check))).result()
        except (FileNotFoundError, Corrupt):
            return None

    def names(self) -> list[str]:
        """What the folder holds."""
        self._connect()
        try:
            paths = self._start(self._retried("", lambda: self._files._ls(f"{self._root}/", detail=False))).result()
        except FileNotFoundError:
            return []
        return sorted(path.rstrip("/").rsplit("/", 1)[-1] for path in paths)

    def close(self) -> None:
        self._closed = True
        for future in self._futures.copy():
            future.cancel()

    def _start(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        from fsspec.asyn import get_loop

        # `as_completed` never hears of a cancelled future that no executor has looked at, so it waits on a copy.
        inner, outer = asyncio.run_coroutine_threadsafe(coroutine, get_loop()), Future[T]()

        def finish(_: object) -> None:
            self._futures.discard(inner)
            if error := CancelledError() if inner.cancelled() else inner.exception():
                outer.set_exception(error)
            else:
                outer.set_result(inner.result())

        self._futures.add(inner)
        inner.add_done_callback(finish)
        if self._closed:
            inner.cancel()
        return outer

    async def _body(self, key: str, check: Check) -> bytes:
        data = bytes(await self._files._cat_file(f"{self._root}/{key}"))
        self.bytes += len(data)
        check(data)
        self.landmark = key, data[:8].hex()
        return data

    async def _object(self, key: str, check: Check) -> bytes | None:
        """A 404 or a corrupt body may pass, so it must be repeated to be believed.

        A gateway in trouble says the same of everything, so other requests must succeed before and after the last time.
        """
        claims = Counter[bool]()
        while True:
            try:
                data = await self._retried(key, partial(self._body, key, check))
            except (FileNotFoundError, Corrupt) as claim:
                absent, claimed = isinstance(claim, FileNotFoundError), time.monotonic()
                pauses = (DOUBTFUL_PAUSES if self._doubted else PAUSES)[claims[absent] :]
                claims[absent] += 1
                await asyncio.sleep(pauses[0] if pauses else PAUSES[0])
                if len(pauses) <= 1 and await self._is_well(key, claimed) and not pauses:
                    self._failing = None
                    if absent:
                        return None
                    raise
            else:
                self._doubted |= bool(claims)
                return data

    async def _is_well(self, key: str, since: float) -> bool:
        """Whether a request sent since then succeeds at once. If not, this waits until one does."""
        looks = 0

        async def look() -> None:
            nonlocal looks
            looks += 1
            await self._look()

        if self.landmark and self._served <= since:
            await self._retried(key, look)
        return looks <= 1

    async def _look(self) -> None:
        """Fail unless the server still serves the landmark."""
        assert self.landmark
        key, start = self.landmark
        try:
            data = await self._files._cat_file(f"{self._root}/{key}", start=0, end=8)
        except FileNotFoundError:
            data = b""
        if data[:8].hex() != start:
            raise OSError(f"it no longer serves {key} either")

    async def _retried(self, key: str, request: Callable[[], Awaitable[T]]) -> T:
        def passing(error: BaseException) -> bool:
            return isinstance(error, Exception) and not isinstance(error, FileNotFoundError | UserError)

        retrying = AsyncRetrying(
            retry=retry_if_exception(passing),
            wait=wait_random_exponential(0.1, max=min(10, self._patience / 4)),
            stop=stop_after_delay(self._patience) & stop_after_attempt(5),  # a long queue must not use up the tries
            reraise=True,
        )
        try:
            return await retrying(self._once, request)
        except Exception as error:
            if not passing(error):
                raise
            raise Unreachable(f"could not fetch {self.url}/{key} ({_cause(error)})") from None

    async def _once(self, request: Callable[[], Awaitable[T]]) -> T:
        async with self._permits:
            if self._failing is not None and not self._down:  # slow down while nothing gets through
                await asyncio.sleep(min(5.0, (time.monotonic() - self._failing) / 8))
            if self._down:
                raise Unreachable(*self._down.args)
            sent, self.requests = time.monotonic(), self.requests + 1
            try:
                result = await request()
            except (FileNotFoundError, Corrupt):
                raise
            except Exception as error:  # those of botocore and aiohttp share no base with OSError
                await self._failed(error)
                raise
            self._served, self._failing, self._noted = max(self._served, sent), None, False
            return result

    async def _failed(self, error: Exception) -> None:
        """Give up on the whole server once nothing has come for long, lest each of thousands of shots wait its turn."""
        self._failing = self._failing or time.monotonic()
        waited, name = time.monotonic() - self._failing, self._endpoint if self.url.startswith("s3://") else self.url
        if not self.landmark and _is_refusal(error) and waited > FIRST_CONTACT:
            self._down = Unreachable(
                f"cannot reach {name} ({_cause(error)}): check --source, --endpoint and the network"
            )
        elif waited > self._patience:
            try:
                await self._look()
                self._failing = None  # it is only the objects in hand that fail
            except Exception:
                self._down = Unreachable(f"{name} has served nothing for {waited:.0f} s ({_cause(error)})")
        elif waited > 10 and not self._noted:
            self._noted = True
            note(f"\n{name} is failing ({_cause(error)}). Trying for up to {self._patience:g} s.")

    def _connect(self) -> None:
        """Not before the first request, so that work from the mirror needs no network."""
        with self._connecting:
            if self._files is None:
                self._files, self._root, connections = _filesystem(self.url, self._endpoint)
                self._permits = asyncio.Semaphore(connections)


def _filesystem(url: str, endpoint: str) -> tuple[Any, str, int]:
    """An asynchronous file system, the folder's path in it, and how many requests it may have at once."""
    import fsspec
    from fsspec.implementations.asyn_wrapper import AsyncFileSystemWrapper

    protocol = url.partition("://")[0]
    options = _options(protocol, endpoint) | fsspec.config.conf.get(protocol, {})
    try:
        files, root = fsspec.url_to_fs(url, **options)
    except Exception as error:  # an unknown protocol, its missing package, or a first connection
        raise Unreachable(f"cannot open {url} ({_cause(error)}): check --source") from None
    if protocol == "s3":
        files.retries = 1  # ours are enough
    if files.async_impl:
        return files, root.rstrip("/"), CONNECTIONS
    return AsyncFileSystemWrapper(files, asynchronous=True), root.rstrip("/"), 1  # threads would garble its connection


def _options(protocol: str, endpoint: str) -> dict[str, Any]:
    if protocol in ("http", "https"):
        from aiohttp import ClientTimeout

        return {"client_kwargs": {"timeout": ClientTimeout(sock_connect=TIMEOUT, sock_read=TIMEOUT), "trust_env": True}}
    if protocol != "s3":
        return {}
    return {
        "anon": True,
        "endpoint_url": endpoint,
        "max_concurrency": 1,  # otherwise a HEAD goes before every GET
        "use_listings_cache": False,
        "config_kwargs": {
            "s3": {"addressing_style": "path"},
            "retries": {"total_max_attempts": 1},
            "read_timeout": TIMEOUT,
            "max_pool_connections": CONNECTIONS,
        },
    }


def _is_refusal(error: Exception) -> bool:
    """No such host, nothing listening, a malformed address, or no permission."""
    from aiohttp import ClientConnectorError
    from botocore.exceptions import EndpointConnectionError, ParamValidationError, SSLError

    kinds = (ClientConnectorError, EndpointConnectionError, SSLError, ParamValidationError, PermissionError, ValueError)
    return isinstance(error, kinds) or getattr(error, "status", 0) in (401, 403)


def _cause(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".removesuffix(": ")[:200]
