"""Reading from a bucket, served on loopback."""

import re
import shutil

import pytest

from helpers import contents, mastprep, refusal
from mastprep import bucket
from mastprep.bucket import Bucket, Unreachable


def requests(tmp_path, verb):
    """The keys that the server was asked for."""
    return re.findall(rf"{verb} OBJECT:? Bucket: few Object: (\S+)", (tmp_path / "s3.log").read_text())


def test_only_needed_objects_are_fetched_and_none_twice(few, tmp_path, serve_s3):
    endpoint, server = serve_s3(tmp_path)
    mastprep("build", "--tasks", "1-2", "--source", "s3://few", "--endpoint", endpoint, "--cache", tmp_path / "s3")
    assert not any("psi" in key or "soft_x_rays" in key or "mirnov" in key for key in requests(tmp_path, "GET"))
    mastprep("build", "--tasks", "1-3", "--cache", tmp_path / "s3")
    mastprep("build", "--tasks", "1-2,1-3", "--source", few, "--cache", tmp_path / "local")
    assert contents(tmp_path / "s3") == contents(tmp_path / "local")

    served = [key for key in requests(tmp_path, "GET") if (few / key).exists()]
    assert len(served) == len(set(served)) > 100
    assert [key for key in served if key.startswith("1.zarr") and "/." in key] == ["1.zarr/.zmetadata"]
    assert not requests(tmp_path, "HEAD")

    server.kill()  # from here on the mirror is enough
    mastprep("tune-dct", "--cache", tmp_path / "s3")
    mastprep("build", "--tasks", "1-2", "--protocol", "paper", "--cache", tmp_path / "s3")


def test_a_bucket_of_zips_is_read_too(few, tmp_path, serve_s3):
    mastprep("build", "--tasks", "1-2", "--source", few, "--cache", tmp_path / "local")
    for shot in list(few.glob("*.zarr")):
        shutil.make_archive(shot, "zip", few, shot.name)
        shutil.rmtree(shot)
    endpoint, _ = serve_s3(tmp_path)
    mastprep("build", "--tasks", "1-2", "--source", "s3://few/", "--endpoint", endpoint, "--cache", tmp_path / "s3")
    assert contents(tmp_path / "s3") == contents(tmp_path / "local")


def test_a_time_axis_that_is_missing_for_a_while_is_asked_for_again(few, tmp_path, serve_s3):
    endpoint, _ = serve_s3(tmp_path)
    command = ["build", "--tasks", "1-2", "--source", "s3://few", "--endpoint", endpoint, "--cache", tmp_path / "c"]
    (few / "2.zarr/summary/time/0").rename(tmp_path / "aside")
    assert "shot 2: summary-ip: chunk summary/time/0 is missing" in refusal("mastprep", *command)
    (tmp_path / "aside").rename(few / "2.zarr/summary/time/0")
    assert "2 train, 1 val, 1 test" in mastprep(*command)


def test_a_wrong_bucket_or_endpoint_is_one_line(tmp_path, serve_s3):
    endpoint, server = serve_s3(tmp_path)
    command = ["build", "--source", "s3://nothing", "--endpoint", endpoint, "--cache", tmp_path / "cache"]
    assert "cannot list s3://nothing" in refusal("mastprep", *command)
    server.kill()
    server.wait()
    assert "check --source, --endpoint" in refusal("mastprep", *command)


class Server:
    def __init__(self, *answers):
        self.answers = list(answers)

    def cat_file(self, path):
        if isinstance(answer := self.answers.pop(0), Exception):
            raise answer
        return answer


def test_only_a_repeated_404_means_absent(tmp_path, monkeypatch):
    source = Bucket("s3://bucket", "http://127.0.0.1:1", tmp_path)
    assert source._get(Server(TimeoutError(), FileNotFoundError(), OSError("503"), b"data"), "key") == b"data"
    assert source._get(Server(FileNotFoundError(), FileNotFoundError()), "key") is None
    with pytest.raises(Unreachable):
        source._get(Server(PermissionError()), "key")
    monkeypatch.setattr(bucket, "PATIENCE", 0)
    with pytest.raises(Unreachable, match="run the command again"):
        source._get(Server(TimeoutError()), "key")
