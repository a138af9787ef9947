"""`mastprep inspect` and `verify`, and caches that were moved or altered."""

import json
import os
import shutil

import numpy as np
import pytest
import xarray as xr

from helpers import BRIEF, build, digests, invoke, mastprep, nrmse, read_csv, refusal, sets, tokatrain, windows_of
from mastprep import verify
from tokacore import integrity, store
from tokacore.cache import Manifest


def test_inspect_agrees_with_the_shots(archive, cache):
    held = json.loads(mastprep("inspect", "--json", "--cache", cache))
    assert (held["shots"], held["synthetic"]) == ({"train": 16, "val": 2, "test": 2}, 20)
    assert held["tasks"]["3-1"]["windows"]["val"] == len(windows_of(cache, "3-1", "val"))
    assert held["bytes"]["stores"] == sum(path.stat().st_size for path in cache.glob("stores/**/*") if path.is_file())
    paths = {int(path.parent.stem): path for path in archive.glob("*/thomson_scattering")}
    values = {shot: xr.open_zarr(path, consolidated=False).t_e.values for shot, path in paths.items()}
    signal, hottest = held["signals"]["thomson_scattering-t_e"], max(values, key=lambda shot: np.nanmax(values[shot]))
    assert (signal["shots"], signal["max_shot"]) == (len(values), hottest)
    assert signal["max"] == pytest.approx(np.nanmax(values[hottest]))
    assert signal["measured_share"] == pytest.approx(np.isfinite(np.hstack(list(values.values()))).mean())
    text = mastprep("inspect", "--cache", cache)
    assert all(name in text for name in [*held["signals"], *held["tasks"]])


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "a bit of a large table": ("test/timeline-equilibrium-psi*/values/c.*", flip),
    "a bit of a small one": ("test/windows-*/rows/c.*", flip),
    "a table cut short": ("test/tokens-summary-ip*/tokens/c.*", lambda path: os.truncate(path, 999)),
    "a table deleted": ("test/tokens-summary-ip*/tokens/c.*", os.unlink),
    "a statistic": (
        "test/windows-*/zarr.json",
        lambda path: path.write_text(path.read_text().replace('"std": 0.', '"std": 1.')),
    ),
}


@pytest.mark.parametrize("case", DAMAGE)
def test_an_altered_store_is_refused_found_and_replaced(few, tmp_path, case):
    cache, (pattern, damage) = tmp_path / "c", DAMAGE[case]
    build(few, cache, "1-3")
    assert "stores match their checksums" in mastprep("verify", "--cache", cache)
    before, (path,) = digests(cache), cache.glob(f"stores/{pattern}")
    damage(path)
    for command in (["evaluate", "--model", "mean"], ["run", "--models", "Scratch"]):
        assert "is damaged" in refusal("tokatrain", *command, "--cache", cache, "--out", tmp_path / "runs")
    assert not (tmp_path / "runs").exists()
    result = invoke("mastprep", "verify", "--cache", cache)
    assert result.exit_code and [line.split(".zarr")[0] for line in result.stdout.splitlines()] == [
        str(path).split(".zarr")[0]
    ]
    mastprep("verify", "--repair", "--cache", cache)
    assert "Stores: 1 built" in build(few, cache, "1-3")
    assert digests(cache) == before


def test_a_large_store_is_read_for_checking_once_until_it_changes(few, tmp_path, monkeypatch):
    build(few, tmp_path / "c", "1-3")
    monkeypatch.setattr(integrity, "LARGE_BYTES", 0)
    (path,), checked, check = tmp_path.glob("c/stores/test/timeline-equilibrium-psi*"), [], store.Store.check
    monkeypatch.setattr(
        store.Store, "check", lambda self, table: checked.append((self.path, table)) or check(self, table)
    )
    command = ["evaluate", "--model", "mean", "--cache", tmp_path / "c", "--out", tmp_path / "out"]
    tokatrain(*command)
    tokatrain(*command)
    assert checked.count((path, "values")) == 1
    times = (file := path / "values/c.0.0.0").stat()
    flip(file)
    os.utime(file, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert "does not match its checksum" in refusal("tokatrain", *command)


def test_a_cache_can_be_moved_away_from_its_source_and_is_only_read(few, tmp_path):
    build(few, tmp_path / "first")
    shutil.copytree(tmp_path / "first", cache := tmp_path / "moved", ignore=shutil.ignore_patterns(".lock"))
    for folder in (few, tmp_path / "first"):
        shutil.rmtree(folder)
    before = {path: path.stat().st_mtime_ns for path in [cache, *cache.rglob("*")]}
    mastprep("inspect", "--cache", cache)
    mastprep("verify", "--cache", cache)
    tokatrain("run", *sets(*BRIEF), "--models", "Scratch", "--cache", cache, "--out", tmp_path / "runs")
    assert {path: path.stat().st_mtime_ns for path in [cache, *cache.rglob("*")]} == before


def test_verifys_mean_predictor_is_the_evaluators(cache, tmp_path):
    tokatrain("evaluate", "--model", "mean", "--cache", cache, "--out", tmp_path)
    counts = {row["task"]: int(row["n_shots"]) for row in read_csv(tmp_path / "groups_metrics.csv")}
    for task in counts.keys() - {f"group_{n}" for n in "1234"}:
        scores = verify.mean_scores(cache, store.Store(cache / Manifest.load(cache).tasks[task[5:]]["test"]))
        assert (len(scores), scores.mean()) == (counts[task], pytest.approx(nrmse(tmp_path)[task], rel=1e-5))


def test_verify_compares_with_the_published_figures_on_the_whole_official_split(few, tmp_path, monkeypatch):
    (tmp_path / "TokaMark_data_splits.csv").write_text("shot_id,split\n1,train\n3,test\n4,test\n")
    cache = tmp_path / "c"
    build(few, cache, "1-2", "--split", "official", "--benchmark-files", tmp_path, "--outliers", "none")
    assert "they are for all 1,110 test shots, and this cache has 2" in mastprep("verify", "--cache", cache)
    tokatrain("evaluate", "--model", "mean", "--cache", cache, "--out", tmp_path / "mean")
    score = nrmse(tmp_path / "mean")["task_1-2"]
    for count, factor, off in [(2, 1.015, 0), (2, 1.03, 1), (3, 0.97, 2)]:
        figures = {
            "test_split": 2,
            "test_shots": {"1-2": count},
            "tables": [{"models": ["mean"], "rows": {"1-2": [score * factor]}}],
        }
        monkeypatch.setattr(verify, "read_toml", lambda path, figures=figures: figures)
        result = invoke("mastprep", "verify", "--cache", cache)
        assert (result.stdout.count("% off"), result.exit_code) == (off, bool(off))
