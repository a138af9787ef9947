"""Fetching from a slow and faulty server: nothing twice, nothing lost, and no fault taken for missing data."""

import json
import re
import shutil
import time
from collections import Counter

import pytest

from helpers import build, contents, digests, in_this_process, mastprep, refusal
from loopback import FAULTS, one_in_ten
from mastprep.dataset import Reader
from mastprep.sources import server as asking
from tokacore.cache import Manifest

CHUNK = "few/2.zarr/summary/ip/0"


@pytest.fixture
def clean(few, tmp_path):
    build(few, tmp_path / "clean")
    return contents(tmp_path / "clean")


def options(served, scheme="http"):
    source = [f"{served.url}/few"] if scheme == "http" else ["s3://few", "--endpoint", served.url]
    return ["--tasks", "1-2", "--cache", served.folder / "c", "--source", *source]


@pytest.mark.parametrize("scheme", ["http", "s3"])
def test_a_shot_costs_its_metadata_and_chunks_and_then_all_works_offline(few, served, clean, scheme):
    cache, served.delay = served.folder / "c", 0.01
    mastprep("fetch", *options(served, scheme), "--protocol", "paper")
    assert not any("psi" in key or "mirnov" in key for key in served.delivered())
    assert [key for key in served.delivered() if "2.zarr" in key and "/." in key] == ["few/2.zarr/.zmetadata"]
    mastprep("fetch", "--tasks", "1-3", "--cache", cache)
    assert max(served.delivered().values()) == 1
    assert all(method == "GET" and "?" not in key for method, key, _ in served.log)
    assert 4 < served.most_busy <= 16
    assert sorted(path.name for path in cache.glob("mirror/*/*")) == [
        *(f"{n}.zip" for n in "1234"),
        "source.json",
        "split.csv",
    ]

    served.log.clear()
    mastprep("build", "--tasks", "1-2", "--protocol", "revised", "--cache", cache)
    assert contents(cache) == clean
    mastprep("build", "--tasks", "1-3", "--cache", cache)
    mastprep("tune-dct", "--cache", cache)
    assert "Nothing had to be fetched" in mastprep("fetch", "--tasks", "1-2,1-3", "--cache", cache)
    assert not served.log


@pytest.mark.parametrize("scheme", ["http", "s3"])
def test_every_kind_of_fault_is_retried(few, served, clean, scheme, monkeypatch):
    monkeypatch.setattr(asking, "TIMEOUT", 0.5)
    served.fault, seen = one_in_ten(), Counter()
    kinds = dict(zip(sorted(few.glob("[23].zarr/*/*/0*")), [*FAULTS, "hang"] * 99, strict=False))

    def fault(key, otherwise=served.fault):
        seen[key] += 1
        return kinds.get(served.folder / key) if seen[key] == 1 else otherwise(key)

    served.fault = fault
    mastprep("build", *options(served, scheme))
    assert {outcome for *_, outcome in served.log} >= {*FAULTS}
    assert contents(served.folder / "c") == clean


@pytest.mark.parametrize("kind", [503, 404, "reset", "page"])
def test_an_outage_loses_nothing_even_if_it_looks_like_absence(few, served, clean, kind):
    began = []

    def outage(key):
        if len(served.log) > 40 and not began:
            began.append(time.monotonic())
        return kind if began and time.monotonic() < began[0] + 1.5 else None

    served.fault = outage
    mastprep("build", *options(served))
    assert sum(outcome == kind for *_, outcome in served.log) > 10
    assert contents(served.folder / "c") == clean


def test_an_outage_at_the_last_asking_is_not_taken_for_absence(few, served, clean):
    askings, until = [], [0]

    def fault(key):
        if key == CHUNK:
            askings.append(key)
            until[0] = time.monotonic() + 0.5 if len(askings) == len(asking.PAUSES) + 1 else until[0]
        return 404 if (key == CHUNK and len(askings) <= len(asking.PAUSES)) or time.monotonic() < until[0] else None

    mastprep("fetch", *options(served), "--dry-run")
    served.fault = fault
    mastprep("build", *options(served))
    assert until[0] and contents(served.folder / "c") == clean


def test_an_error_page_is_not_kept_as_the_split(few, served, clean):
    served.fault = lambda key: "page"
    assert "no table of shots" in refusal("mastprep", "build", *options(served))
    served.fault = lambda key: None
    mastprep("build", *options(served))
    assert contents(served.folder / "c") == clean


def test_the_sources_split_is_found_after_an_outage_at_first_contact(few, served, clean):
    (few / "TokaMark_data_splits.csv").write_text("shot_id,split\n1,test\n2,train\n")
    (few / "random_split_outlier_metadata.yaml").write_text("1: [summary-ip]\n")
    served.fault = lambda key: 404 if len(served.log) <= len(asking.PAUSES) else None
    mastprep("build", *options(served), "--benchmark-files", few)
    assert contents(served.folder / "c") == clean


def test_one_shot_without_consolidated_metadata_does_not_make_the_others_dear(few, served, clean):
    (few / "1.zarr/.zmetadata").unlink()
    mastprep("build", *options(served))
    assert [key for _, key, _ in served.log if "3.zarr" in key and "/." in key] == ["few/3.zarr/.zmetadata"]
    assert contents(served.folder / "c") == clean


def test_signals_on_the_outlier_list_are_fetched_if_they_can_be(few, served):
    cache = served.folder / "c"
    (few / "outliers.yaml").write_text("1: [summary-ip]\n2: [summary-ip]\n")
    served.fault = lambda key: "short" if key == CHUNK else None
    mastprep("build", *options(served), "--outliers", few / "outliers.yaml")
    served.log.clear()
    mastprep("build", "--tasks", "1-2", "--outliers", "none", "--leave-out", "2", "--cache", cache)
    assert not served.log


def test_a_dry_run_that_could_read_no_shot_says_so(few, served):
    mastprep("fetch", *options(served), "--shots", "1,")
    served.fault = lambda key: 404 if "1.zarr" not in key else None
    error = refusal("mastprep", "fetch", *options(served), "--shots", "2,3", "--dry-run")
    assert "shot 2: the source does not have it" in error


def test_a_server_that_stays_down_stops_the_command_and_what_came_is_kept(few, served, clean):
    served.fault = lambda key: 503 if len(served.log) > 40 else None
    assert "503" in refusal("mastprep", "build", *options(served), "--patience", 0.3)
    served.fault = lambda key: None
    mastprep("build", *options(served))
    assert max(served.delivered().values()) == 1
    assert contents(served.folder / "c") == clean


@pytest.mark.parametrize(
    ("kind", "message"), [(500, "could not fetch"), (403, "could not fetch"), ("short", "corrupt")]
)
def test_a_shot_that_keeps_failing_is_named_and_a_rerun_takes_only_that(few, served, clean, monkeypatch, kind, message):
    cache, served.fault = served.folder / "c", lambda key: kind if key == CHUNK else None
    error = refusal("mastprep", "build", *options(served), "--patience", 0.3)
    assert re.search(r"shot 2: .*summary/ip/0", error) and message in error
    assert ("--leave-out 2" in error) == (kind == "short")  # a network fault is no reason to go without a shot
    assert (cache / "failed-shots.txt").read_text().startswith("2  # " if kind == "short" else "# 2  # ")
    assert not Manifest.load(cache).tasks and not list(cache.glob("stores/*/*"))

    reads, read, served.fault = [], Reader.read, lambda key: None
    monkeypatch.setattr(Reader, "read", lambda self, entry, names: reads.append(entry.id) or read(self, entry, names))
    in_this_process(monkeypatch)
    served.log.clear()
    mastprep("build", "--tasks", "1-2", "--cache", cache)
    assert reads == [2] and list(served.delivered()) == [CHUNK]
    assert contents(cache) == clean and not (cache / "failed-shots.txt").exists()


def test_many_failing_shots_do_not_stop_the_others(few, served):
    for shot in range(5, 25):
        (few / f"{shot}.zarr").symlink_to(few / "1.zarr")
    (few / "split.csv").write_text("shot_id,split\n" + "".join(f"{shot},train\n" for shot in range(1, 25)))
    served.fault = lambda key: 500 if re.match(r"few/([2-9]|1\d).zarr", key) else None
    refusal("mastprep", "fetch", *options(served), "--patience", 0.3)
    failed = json.loads(mastprep("inspect", "--json", "--cache", served.folder / "c"))["failed"]
    assert failed == list(range(2, 20))


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("2.zarr/summary/time/0", "summary-ip: chunk summary/time/0 is missing"),
        ("2.zarr", "the source does not have it"),
    ],
)
def test_an_absence_that_fails_a_shot_is_not_remembered(few, served, clean, key, message):
    served.fault = lambda asked: 404 if asked.startswith(f"few/{key}") else None
    assert f"shot 2: {message}" in refusal("mastprep", "build", *options(served))
    served.fault = lambda key: None
    mastprep("build", *options(served))
    assert contents(served.folder / "c") == clean


def test_an_absent_chunk_is_counted_and_recheck_finds_it_later(few, served, clean):
    cache, served.fault = served.folder / "c", lambda key: 404 if key == CHUNK else None
    assert "The server lacks 1 chunks" in mastprep("build", *options(served))
    assert json.loads(mastprep("inspect", "--json", "--cache", cache))["signals"]["summary-ip"]["absent_chunks"] == 1
    served.fault = lambda key: None
    assert "Nothing had to be fetched" in mastprep("fetch", "--tasks", "1-2", "--cache", cache)
    mastprep("fetch", "--tasks", "1-2", "--recheck", "--cache", cache)
    mastprep("build", "--tasks", "1-2", "--cache", cache)
    mastprep("clean", "--yes", "--cache", cache)
    assert contents(cache) == clean and max(served.delivered().values()) == 1


def test_shots_are_encoded_while_others_are_still_coming(few, served):
    cache = served.folder / "c"
    served.fault = lambda key: 503 if key == CHUNK and not list(cache.glob("parts/*/*.safetensors")) else None
    assert "2 train" in mastprep("build", *options(served), "--patience", 60)


def test_zipped_shots_are_fetched_whole_and_tested(few, served, clean):
    for shot in list(few.glob("*.zarr")):
        shutil.make_archive(shot, "zip", few, shot.name)
        shutil.rmtree(shot)
    faults = iter(["short", "page", 404])
    served.fault = lambda key: next(faults, None) if key == "few/3.zarr.zip" else None
    mastprep("build", *options(served))
    assert contents(served.folder / "c") == clean
    assert served.delivered() == {f"few/{shot}.zarr.zip": 1 for shot in "1234"}


def test_any_fsspec_url_is_a_source(few, tmp_path, clean):
    import fsspec

    fsspec.filesystem("memory").put(str(few), "/shots", recursive=True)
    for name, source in {"memory": "memory://shots", "file": few.as_uri()}.items():
        build(source, tmp_path / name)
        assert contents(tmp_path / name) == clean
    fsspec.filesystem("memory").rm("/shots", recursive=True)
    assert not (tmp_path / "file/mirror").exists()


def test_a_damaged_copy_is_found_and_fetched_again(few, served):
    cache = served.folder / "c"
    mastprep("fetch", *options(served))
    before, (copy,) = digests(cache), cache.glob("mirror/*/2.zip")
    data = bytearray(copy.read_bytes())
    data[len(data) // 2] ^= 1
    copy.write_bytes(data)
    assert "verify --repair" in refusal("mastprep", "build", *options(served))
    assert "2.zip" in mastprep("verify", "--repair", "--cache", cache)
    mastprep("build", *options(served))
    assert digests(cache, "mirror/**/*").items() <= before.items()


def sizes(text):
    units = {"k": 1e3, "M": 1e6, "G": 1e9}
    return [float(number) * units[unit] for number, unit in re.findall(r"([\d.]+)([kMG])B", text)]


def test_a_dry_run_fetches_no_chunk_and_foresees_the_job(few, served):
    cache, command = served.folder / "c", ["build", *options(served), "--tasks", "all"]
    text = mastprep(*command, "--dry-run")
    assert all(key.endswith(".zmetadata") for key in served.delivered())
    assert not (cache / "cache.json").exists()
    mastprep(*command)
    asked = {key for _, key, _ in served.log if ".zarr/" in key}
    assert int(re.search(r"([\d,]+) requests", text)[1].replace(",", "")) == pytest.approx(len(asked), abs=4)
    held = json.loads(mastprep("inspect", "--json", "--cache", cache))["bytes"]
    download, stores, *_ = sizes(text)
    assert stores == pytest.approx(held["stores"], rel=0.3)
    assert held["mirror"] < download < 3 * held["mirror"]  # synthetic shots compress better than measured ones


def test_a_small_disk_stops_a_job_before_it_starts(few, served, monkeypatch):
    usage = shutil.disk_usage(few)._replace(free=10**6)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    assert "has 1.00MB free" in refusal("mastprep", "build", *options(served))
    assert all(key.endswith(".zmetadata") for key in served.delivered())
    mastprep("build", *options(served), "--ignore-disk")
