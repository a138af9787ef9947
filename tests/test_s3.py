"""Reading from a bucket that another project's S3 server, rclone, serves on loopback."""

import re
import shutil

from helpers import contents, mastprep, refusal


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
    served = [key for key in served if key != "split.csv"]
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


def test_a_random_split_lists_the_bucket_once(few, tmp_path, serve_s3):
    endpoint, server = serve_s3(tmp_path)
    mastprep(
        "fetch",
        "--tasks",
        "1-2",
        "--source",
        "s3://few",
        "--endpoint",
        endpoint,
        "--split",
        "random",
        "--cache",
        tmp_path / "s3",
    )
    server.kill()
    mastprep("build", "--tasks", "1-2", "--cache", tmp_path / "s3")
    mastprep("build", "--tasks", "1-2", "--source", few, "--split", "random", "--cache", tmp_path / "local")
    assert contents(tmp_path / "s3") == contents(tmp_path / "local")


def test_a_wrong_bucket_or_endpoint_is_one_line(tmp_path, serve_s3):
    endpoint, server = serve_s3(tmp_path)
    command = ["build", "--source", "s3://nothing", "--endpoint", endpoint, "--cache", tmp_path / "cache"]
    assert "s3://nothing at http" in refusal("mastprep", *command, "--split", "random")
    server.kill()
    server.wait()
    assert "check --source, --endpoint" in refusal("mastprep", *command)
