"""`mastprep build`: what it reads, what it writes, and what it leaves alone."""

import numpy as np
import pytest
import xarray as xr

from helpers import build, contents, digests, edit_shot, in_this_process, mastprep, refusal, windows_of
from mastprep import build as building
from mastprep.cluster import Cluster
from mastprep.dataset import Reader
from tokacore.cache import Manifest
from tokacore.store import Store


@pytest.mark.parametrize("store", ["train/windows-3-2-*", "test/tokens-soft*lower-*", "val/timeline-equilibrium-psi-*"])
def test_xarray_opens_a_store_and_sees_what_training_maps(cache, store):
    (path,) = cache.glob(f"stores/{store}")
    dataset, mapped = xr.open_zarr(path), Store(path)
    assert dataset.attrs["format"] == 1 and dataset.attrs["fingerprint"] in path.name
    for table in ("shot", "rows", *dataset.attrs["tables"]):
        assert dataset[table].dtype == mapped[table].dtype
        np.testing.assert_array_equal(dataset[table].values, mapped[table])
        np.testing.assert_array_equal(dataset[table][-3:].values, mapped[table][-3:])


def test_no_shot_is_in_two_splits(cache):
    for task in Manifest.load(cache).tasks.values():
        shots = [shot for path in task.values() for shot in Store(cache / path)["shot"].tolist()]
        assert len(shots) == len(set(shots)) == (20 if "test" in task else 18)


def test_tasks_share_all_their_chunks_on_an_archive_like_the_real_one(cache):
    for task in Manifest.load(cache).tasks.values():
        for store in (Store(cache / path) for path in task.values()):
            assert not any(len(store[t]) for t in store.attributes["tables"] if t.startswith(("input.", "actuator.")))
    assert len(list(cache.glob("stores/train/tokens-*"))) == 21


def test_a_repeated_build_touches_nothing_and_starts_no_cluster(cache, monkeypatch):
    def times():
        return {path: path.stat().st_mtime_ns for path in cache.rglob("*") if path.is_file() and path.name != ".lock"}

    before = times()
    monkeypatch.setattr(Cluster, "_client", property(lambda self: pytest.fail("a cluster was started")))
    assert "Stores: 0 built" in mastprep("build", "--tasks", "all", "--cache", cache)
    assert times() == before


def test_adding_a_task_builds_only_what_is_new_and_gives_the_same_bytes(few, tmp_path):
    build(few, tmp_path / "steps", "1-2")
    assert "Stores: 6 built" in mastprep("build", "--tasks", "1-3", "--cache", tmp_path / "steps")  # psi and windows
    build(few, tmp_path / "once", "1-2,1-3", "--workers", 1)
    assert digests(tmp_path / "steps") == digests(tmp_path / "once")
    assert list(Manifest.load(tmp_path / "steps").tasks) == ["1-2", "1-3"]


def test_a_shot_is_read_once_however_many_tasks_use_it(few, tmp_path, monkeypatch):
    reads, read = [], Reader.read
    monkeypatch.setattr(Reader, "read", lambda self, entry, names: reads.append(entry.id) or read(self, entry, names))
    in_this_process(monkeypatch)
    build(few, tmp_path / "cache", "group1,group2")
    assert sorted(reads) == [1, 2, 3, 4]


def test_an_interrupted_build_is_continued_without_reading_again(few, tmp_path, monkeypatch):
    build(few, tmp_path / "clean")
    joined, join = [], building.join_parts

    def fail_midway(*args):
        if len(joined) == 5:
            raise OSError("No space left on device")
        joined.append(join(*args))

    with monkeypatch.context() as patch:
        in_this_process(patch)
        patch.setattr(building, "join_parts", fail_midway)
        assert "No space" in refusal("mastprep", "build", "--tasks", "1-2", "--source", few, "--cache", tmp_path / "c")
    assert not Manifest.load(tmp_path / "c").tasks
    assert "(0B read" in build(few, tmp_path / "c")
    assert digests(tmp_path / "c") == digests(tmp_path / "clean")


def test_another_protocol_keeps_the_first_ones_stores(few, tmp_path):
    build(few, tmp_path, "1-2,1-3")
    build(few, tmp_path, "1-2", "--protocol", "paper")
    assert list(Manifest.load(tmp_path).tasks) == ["1-2"]
    assert windows_of(tmp_path, "1-2", "test").layout.protocol.name == "paper"
    assert "Stores: 0 built" in build(few, tmp_path, "1-2", "--protocol", "revised")
    assert list(Manifest.load(tmp_path).tasks) == ["1-2", "1-3"]


def test_a_changed_shot_is_built_again(few, tmp_path):
    build(few, tmp_path)
    before = Manifest.load(tmp_path).tasks["1-2"]
    edit_shot(few / "4.zarr", "summary", lambda ds: ds * 2)
    build(few, tmp_path)
    after = Manifest.load(tmp_path).tasks["1-2"]
    assert after["train"] == before["train"] and after["test"] != before["test"]


def test_chunks_that_arrive_after_a_build_are_noticed(few, tmp_path):
    build(few, tmp_path / "whole")
    (few / "4.zarr/summary/ip/0").rename(tmp_path / "late")
    build(few, tmp_path / "early")
    assert contents(tmp_path / "early") != contents(tmp_path / "whole")
    (tmp_path / "late").rename(few / "4.zarr/summary/ip/0")
    build(few, tmp_path / "early")
    mastprep("clean", "--yes", "--cache", tmp_path / "early")
    assert contents(tmp_path / "early") == contents(tmp_path / "whole")


def test_an_outlier_is_absent(few, tmp_path):
    (tmp_path / "outliers.yaml").write_text("4: [summary-ip]\n1: [equilibrium-lcfs_r]\n")
    build(few, tmp_path, "1-2", "--outliers", tmp_path / "outliers.yaml")
    test, train = (windows_of(tmp_path, "1-2", split) for split in ("test", "train"))
    assert test.inputs(np.arange(len(test))).mask.any(dim=0).tolist()[-2:] == [True, False]
    assert np.array_equal(train.has_target(np.arange(len(train)))[:, 0], train.shot == 1)


def test_the_identity_codec_and_chunk_options_reach_the_stores(few, tmp_path):
    build(few, tmp_path, "4-4", "--codecs", "identity", "--chunk-length", 0.01, "--max-chunks", 3)
    data = windows_of(tmp_path, "4-4", "test")
    assert data.layout.slot_count == 18 * 3
    tokens = data.inputs(np.array([40])).tokens[data.layout.task.inputs.index("summary-ip")]
    newest = data.values("input", "summary-ip", np.array([40]))[0, -120:].half()
    assert tokens[0].flip(0).ravel().tolist() == newest.ravel().tolist()
