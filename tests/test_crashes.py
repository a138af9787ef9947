"""Builds that are killed, interrupted, short of disk, doubled or on another's cluster all end in the same bytes."""

import os
import resource
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress

import psutil
import pytest

from helpers import digests, mastprep, refusal
from loopback import Archive

TASKS = ["--tasks", "1-3,3-1"]


@pytest.fixture(scope="module")
def site(archive, tmp_path_factory):
    """The options of a build from a server, and the cache that it leaves if undisturbed."""
    with Archive(archive.parent) as server:
        options, cache = [*TASKS, "--source", f"{server.url}/shots"], tmp_path_factory.mktemp("undisturbed")
        mastprep("build", *options, "--cache", cache)
        yield server, options, digests(cache)


@pytest.fixture
def start():
    processes = []

    def started(*words, **options):
        command = [sys.executable, "-m", *map(str, words)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
        processes.append(subprocess.Popen(command, start_new_session=True, **pipes, **options))
        signal.signal(signal.SIGINT, inherited)
        return processes[-1]

    yield started
    for process in processes:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.communicate()


def wait_for(condition):
    for _ in range(12_000):
        if condition():
            return
        time.sleep(0.005)
    pytest.fail("it never happened")


def workers(process):
    return [child for child in psutil.Process(process.pid).children() if "spawn_main" in " ".join(child.cmdline())]


def test_a_command_killed_while_fetching_encoding_and_joining(site, start, tmp_path):
    server, options, undisturbed = site
    server.log.clear()
    for sign in ("mirror/*/*.part/*", "parts/*/*.safetensors", "stores/*/*"):
        process = start("mastprep", "build", *options, "--cache", tmp_path, "--workers", 3)
        wait_for(lambda sign=sign: sum(1 for _ in tmp_path.glob(sign)) > 3)
        orphans = workers(process)
        process.kill()
        assert not psutil.wait_procs(orphans, 20)[1] or all(one.status() == psutil.STATUS_ZOMBIE for one in orphans)
        assert "lacks built tasks" in refusal("tokatrain", "evaluate", "--model", "mean", "--cache", tmp_path)
    mastprep("build", *options, "--cache", tmp_path, "--workers", 1)
    assert digests(tmp_path) == undisturbed
    assert sum(server.delivered().values()) < 1.25 * len(server.delivered())  # only what was in flight came twice


def test_a_killed_worker_is_replaced_and_nothing_listens_beyond_loopback(site, start, tmp_path):
    _, options, undisturbed = site
    process = start("mastprep", "build", *options, "--cache", tmp_path, "--workers", 2)
    wait_for(lambda: any(tmp_path.glob("parts/*/*.safetensors")))
    family = [psutil.Process(process.pid), *workers(process)]
    listening = [port.laddr.ip for member in family for port in member.net_connections() if port.status == "LISTEN"]
    family[1].kill()
    assert set(listening) == {"127.0.0.1"}
    assert "Stores:" in process.communicate(timeout=120)[0]
    assert digests(tmp_path) == undisturbed


def test_ctrl_c_stops_at_once_though_the_server_is_failing(site, start, tmp_path, monkeypatch):
    server, options, undisturbed = site
    with monkeypatch.context() as patch:
        patch.setattr(
            server,
            "fault",
            lambda key: 503 if "100009.zarr/equilibrium" in key or "100009.zarr/summary" in key else None,
        )
        process = start("mastprep", "build", *options, "--cache", tmp_path)
        wait_for(lambda: any(tmp_path.glob("parts/*/*.safetensors")))
        os.killpg(process.pid, signal.SIGINT)
        output = process.communicate(timeout=30)[0]
    assert process.returncode and "Aborted" in output and "Traceback" not in output
    mastprep("build", *options, "--cache", tmp_path)
    assert digests(tmp_path) == undisturbed


def test_writes_that_fail_as_on_a_full_disk(site, start, tmp_path):
    """A limit on the size of a file stops first the mirror and then the stores, part of the way through a write."""
    _, options, undisturbed = site
    for limit in (200_000, 8_000_000):
        process = start(
            "mastprep",
            "build",
            *options,
            "--cache",
            tmp_path,
            preexec_fn=lambda limit=limit: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)),
        )
        output = process.communicate(timeout=120)[0]
        assert process.returncode and "Error: [Errno 27]" in output and "Traceback" not in output
        assert not (tmp_path / "failed-shots.txt").exists()
    assert any(tmp_path.glob("parts/*/*.safetensors"))
    mastprep("build", *options, "--cache", tmp_path)
    assert digests(tmp_path) == undisturbed


def test_a_second_build_waits_for_the_first(site, start, tmp_path):
    server, options, undisturbed = site
    server.log.clear()
    outputs = [
        one.communicate(timeout=120)[0]
        for one in [start("mastprep", "build", *options, "--cache", tmp_path) for _ in "12"]
    ]
    assert sorted("Waiting for another" in text and "Stores: 0 built" in text for text in outputs) == [False, True]
    assert digests(tmp_path) == undisturbed and max(server.delivered().values()) == 1


def test_an_existing_cluster_with_threads_and_no_network(site, start, tmp_path):
    server, options, undisturbed = site
    with ExitStack() as stack:
        probe = stack.enter_context(socket.socket())
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    address, local = (
        f"tcp://127.0.0.1:{port}",
        ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"],
    )
    start("dask", "scheduler", "--port", port, *local)
    start("dask", "worker", address, "--nthreads", 3, *local)
    mastprep("fetch", *options, "--cache", tmp_path)
    server.log.clear()
    mastprep("build", *TASKS, "--cache", tmp_path, "--scheduler", address)
    assert digests(tmp_path) == undisturbed and not server.log
