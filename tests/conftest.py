import os
import shutil
import socket
import subprocess
import time
from pathlib import Path

import pytest

from helpers import BRIEF, mastprep, sets, tokatrain
from loopback import Archive
from mastprep.cluster import Cluster
from mastprep.published import published
from mastprep.sources import server as asking

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch):
    """No test may look for the real archive or the published files, even by mistake."""
    resolve = socket.getaddrinfo

    def guarded(host, *args, **kwargs):
        if host and any(f"//{host}" in url for url in (published().endpoint, published().files)):
            assert host == "127.0.0.1", f"a test tried to reach {host}"
        return resolve(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)


@pytest.fixture(scope="session", autouse=True)
def one_cluster():
    """Commands that name no workers share one local cluster, which saves a second each."""
    start = Cluster.__dict__["_client"].func
    with Cluster(2) as shared, pytest.MonkeyPatch.context() as patch:
        clients = {}

        def client(cluster):
            owner = cluster if cluster._workers or cluster._scheduler else shared
            if owner not in clients:
                clients[owner] = start(owner)
            return clients[owner]

        patch.setattr(Cluster, "_client", property(client))
        yield


@pytest.fixture(scope="session")
def data():
    if not os.environ.get("TOKAKIT_TEST_DATA"):
        pytest.skip("set TOKAKIT_TEST_DATA to a folder with real-shots/ and splits.csv")
    return Path(os.environ["TOKAKIT_TEST_DATA"])


@pytest.fixture(scope="session")
def archive(tmp_path_factory):
    """Twenty synthetic shots, split 16/2/2. Tests only read it."""
    folder = tmp_path_factory.mktemp("synthetic") / "shots"
    mastprep("synth", folder, "--shots", 20)
    return folder


@pytest.fixture(scope="session")
def cache(archive, tmp_path_factory):
    """Every task, built from `archive`. Tests only read it."""
    folder = tmp_path_factory.mktemp("cache")
    mastprep("build", "--tasks", "all", "--source", archive, "--cache", folder)
    return folder


@pytest.fixture(scope="session")
def run(cache, tmp_path_factory):
    """A small FT-Base and a CNN on three tasks. Tests only read it."""
    out, options = (
        tmp_path_factory.mktemp("runs"),
        sets(*BRIEF, "train.precision=float32", "finetune.shots=0", "finetune.min_steps=48"),
    )
    tokatrain("run", "--tasks", "1-3,2-1,3-1", *options, "--cache", cache, "--out", out)
    return out / "default"


@pytest.fixture
def few(archive, tmp_path):
    """Four shots that a test may change: two for training, then one each for validation and testing."""
    folder = tmp_path / "few"
    whole = [path for path in sorted(archive.glob("*.zarr")) if (path / "equilibrium").exists()]
    for number, path in enumerate(whole[:4], 1):
        shutil.copytree(path, folder / f"{number}.zarr")
    (folder / "split.csv").write_text("shot_id,split\n1,train\n2,train\n3,val\n4,test\n")
    return folder


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    """As many askings as ever, but sooner."""
    for name in ("PAUSES", "DOUBTFUL_PAUSES"):
        monkeypatch.setattr(asking, name, [pause / 50 for pause in getattr(asking, name)])
    monkeypatch.setattr(asking, "FIRST_CONTACT", 0.2)


@pytest.fixture
def served(tmp_path):
    """`tmp_path` over HTTP and S3, with whatever faults a test gives it."""
    with Archive(tmp_path) as archive:
        yield archive


@pytest.fixture
def serve_s3(tmp_path):
    """Serve a folder's subfolders as buckets on loopback. Returns the endpoint and the server's process."""
    if not shutil.which("rclone"):
        if os.environ.get("CI"):
            pytest.fail("rclone is missing")
        pytest.skip("needs rclone 1.65 or later on the PATH")
    servers = []

    def serve(root):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        command = ["rclone", "serve", "s3", root, "--addr", f"127.0.0.1:{port}", "--read-only", "--config", os.devnull]
        servers.append(subprocess.Popen([*command, "--dir-cache-time", "0s", "-vv", "--log-file", tmp_path / "s3.log"]))
        for _ in range(200):
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    return f"http://127.0.0.1:{port}", servers[-1]
            time.sleep(0.05)
        pytest.fail("rclone did not start")

    yield serve
    for server in servers:
        server.kill()
        server.wait()
