"""Dropping signals, channels and tokens, and ranking inputs."""

import base64
import re
import shutil

import numpy as np
import pytest

import tokatrain as api
from helpers import BRIEF, build, edit_shot, nrmse, read_csv, refusal, sets, tokatrain, windows_of
from tokacore.pairs import load_pairs
from tokatrain.blind import Blind
from tokatrain.results import Result

FLUX = "magnetics-flux_loop_flux"


def evaluated(model, cache, out, *options, task="1-3"):
    tokatrain("evaluate", "--model", model, "--tasks", task, "--cache", cache, "--out", out, *options)
    return nrmse(out)[f"task_{task}"]


@pytest.mark.parametrize("model", ["Scratch", "CNN"])
def test_dropping_channels_equals_a_shot_in_which_they_are_dead(few, tmp_path, model):
    build(few, tmp_path, "1-3")
    options = sets(*BRIEF, "train.precision=float32", "train.min_steps=20", "cnn.rates.encoder=1e-2")
    tokatrain("run", "--models", model, *options, "--cache", tmp_path, "--out", tmp_path)
    folder = tmp_path / "default" / model
    dropped = evaluated(folder, tmp_path, tmp_path / "out", "--drop-channels", f"{FLUX}:amb_fl/cc03,1-9")
    alive = np.arange(15)[:, None] > 9
    edit_shot(few / "4.zarr", "magnetics", lambda ds: ds.assign(flux_loop_flux=ds.flux_loop_flux.where(alive)))
    data = api.WindowDataset(tmp_path, "1-3", "test")
    truth, (mean, std) = data[:], data.statistics["equilibrium-psi"]
    predicted = api.load(folder).predict(few / "4.zarr", cuts=truth["cut"])["equilibrium-psi"].values
    expected = np.sqrt(np.nanmean(((predicted - mean) / std - truth["targets"]["equilibrium-psi"].numpy()) ** 2))
    assert dropped == pytest.approx(expected, rel=2e-5) and dropped != nrmse(folder)["task_1-3"]


def test_a_dropped_input_stays_whole_as_a_target(run, cache, tmp_path):
    every = ("--drop-channels", "thomson_scattering-t_e:0-119", "--drop-channels", "thomson_scattering-n_e:0-59,60-119")
    assert evaluated("persistence", cache, tmp_path, *every, task="3-1") == nrmse(run / "mean")["task_3-1"]


def test_tokens_are_dropped_at_the_rate_asked_whatever_the_batches(run, cache, tmp_path):
    data, windows = windows_of(cache, "2-1", "test"), np.arange(400)
    blind = data.without(Blind(tokens=0.3))
    mask = blind.inputs(windows).mask
    assert mask.sum() / data.inputs(windows).mask.sum() == pytest.approx(0.7, abs=0.02)
    assert blind.inputs(windows[::-7].copy()).mask.equal(mask[windows[::-7].copy()])
    scores = [evaluated(run / "FT-Base", cache, tmp_path, "--drop-tokens", 0.7, "--seed", seed) for seed in (0, 0, 1)]
    assert nrmse(run / "FT-Base")["task_1-3"] < scores[0] == scores[1] != scores[2]
    command = ("evaluate", "--model", run / "CNN", "--cache", cache, "--out", tmp_path)
    assert "no stored tokens to drop" in tokatrain(*command, "--drop-tokens", 0.5)
    assert "did you mean 'AMB_FL/CC09'" in refusal("tokatrain", *command, "--drop-channels", f"{FLUX}:AMB_FL/CC99")
    assert "unknown channel '15'" in refusal("tokatrain", *command, "--drop-channels", f"{FLUX}:15")


def test_the_sweep_ranks_what_evaluate_measures_and_the_page_shows_it(run, cache, tmp_path):
    model = shutil.copytree(run, tmp_path / "run") / "FT-Base"
    tokatrain("sweep", "--model", model, "--tasks", "1-3", "--channels", "pf_active-*", "--cache", cache)
    rows = read_csv(model / "task_1-3/sensors.csv")
    scores = [float(row["NRMSE"]) for row in rows]
    assert len(rows) == 8 + 10 and scores == sorted(scores, reverse=True)
    first = next(row for row in rows if not row["Channel"])
    assert float(first["NRMSE"]) == pytest.approx(
        evaluated(model, cache, tmp_path / "out", "--inputs", f"-{first['Input']}")
    )
    assert float(first["Rise"]) == pytest.approx(float(first["NRMSE"]) - nrmse(model)["task_1-3"])

    tokatrain("report", model.parent)
    page, figures = (model.parent / "report/index.html").read_text(), model.parent / "report/figures"
    names = {"scores", "figure2", "horizon", "learning", "1-3-sensors-1"}
    names |= {f"{task}-{kind}" for task in ("1-3", "2-1", "3-1") for kind in ("signals", "shots")}
    assert {path.stem for path in figures.glob("*.png")} == names
    held = {base64.b64decode(data) for data in re.findall(r'src="data:image/png;base64,(.*?)"', page)}
    assert held == {path.read_bytes() for path in figures.glob("*.png")}
    assert "synthetic data" in page and "http" not in re.sub("base64,.*", "", page)


def test_the_horizon_and_the_examples_agree_with_the_scores(run, cache):
    data, name = windows_of(cache, "2-1", "test"), "equilibrium-q95"
    truth = data.values("output", name, np.arange(len(data))).numpy()
    seconds, errors = np.transpose(Result.load(run / "mean/task_2-1").signals[name].horizon)
    assert seconds == pytest.approx(0.005 * np.arange(5))
    assert errors == pytest.approx(np.sqrt(np.nanmean(truth**2, axis=(0, 2, 3))), rel=1e-4)

    result, shots = Result.load(run / "FT-Base/task_2-1"), load_pairs(run / "FT-Base/task_2-1/examples.safetensors")
    by_shot = np.mean([output.by_shot["NRMSE"] for output in result.signals.values()], axis=0)
    best, (title, pairs) = by_shot.argmin(), next(iter(shots.items()))
    assert title == f"Best shot, {list(result.shots)[best]}: NRMSE {by_shot[best]:.3f}"
    pair = pairs["summary-ip"]
    assert np.diff(pair.time[:-100]) == pytest.approx(2.5e-4)
    error = np.sqrt(np.nanmean((pair.other - pair.true) ** 2)) / pair.signal.std
    assert error == pytest.approx(result.signals["summary-ip"].by_shot["NRMSE"][best], rel=0.3)


def test_a_renamed_task_folder_is_not_taken_for_its_neighbour(run, cache, tmp_path):
    for name in ("task_1-3", "backup"):
        shutil.copytree(run / "CNN/task_1-3", tmp_path / name)
    assert "must be named task_1-3" in refusal("tokatrain", "sweep", "--model", tmp_path / "backup", "--cache", cache)
