"""Three measured MAST shots, against figures from an independent reading of the benchmark."""

import re
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pytest

from helpers import SMALL, mastprep, nrmse, read_csv, sets, tokatrain
from tokacore.catalogue import protocols, signals
from tokacore.prepare import stft_power
from tokacore.shots import open_shot
from tokacore.tasks import tasks


@pytest.mark.parametrize("protocol", ["revised", "paper"])
def test_the_reference_predictors_give_the_expected_scores(data, tmp_path, protocol):
    expected = [row for row in read_csv(data / "real-shots/expected.csv") if row["protocol"] == protocol]
    split, cache = tmp_path / "split.csv", tmp_path / "cache"
    split.write_text("shot_id,split\n" + "".join(f"{row['shot_id']},test\n" for row in expected))
    mastprep("build", "--source", data / "real-shots", "--split", split, "--protocol", protocol, "--cache", cache)
    for model in ("mean", "persistence"):
        assert "no test windows" in tokatrain("evaluate", "--model", model, "--cache", cache, "--out", tmp_path / model)
        for want in expected:
            path = tmp_path / model / f"task_{want['task']}/shots_metrics.csv"
            rows = [row for row in read_csv(path) if row["shot_id"] == want["shot_id"]] if path.exists() else []
            if want[f"{model}_nrmse"]:
                assert {row["n_windows"] for row in rows} == {want["n_windows"]}
                score = np.mean([float(row["NRMSE_mean"]) for row in rows])
                assert score == pytest.approx(float(want[f"{model}_nrmse"]), rel=1e-4)
            else:
                assert not rows


@pytest.mark.parametrize(
    ("shot", "frames", "first", "means", "value"),
    [
        (30421, 709, -0.060178261, [0.0131566, 9.11592, 0.0120069], 0.149086),
        (30430, 493, -0.062978249, [0.0131378, 17.9789, 0.0117039], 0.000478757),
    ],
)
def test_the_stft_gives_the_expected_power(data, shot, frames, first, means, value):
    signal = signals(protocols()["revised"])["magnetics-b_field_pol_probe_omv_voltage"]
    with open_shot(data / f"real-shots/{shot}.zarr.zip", ".zarr.zip", [signal]) as opened:
        recording = opened.read(signal)
    power, time = stft_power(recording.values, recording.time, 512)
    assert power.shape == (3, 256, frames)
    assert time[0] == pytest.approx(first, abs=1e-9)
    assert [*np.nanmean(power, axis=(1, 2)), power[1, 20, 250]] == pytest.approx([*means, value], rel=1e-5)


def test_from_s3_to_finite_scores(data, tmp_path, serve_s3, monkeypatch):
    for path in (data / "real-shots").glob("*.zip"):
        ZipFile(path).extractall(tmp_path / "served/mast/tokamark/v1")
    endpoint, _ = serve_s3(tmp_path / "served")
    (tmp_path / "split.csv").write_text("shot_id,split\n30430,train\n23341,val\n30421,test\n")
    monkeypatch.chdir(tmp_path)
    mastprep("build", "--tasks", "all", "--endpoint", endpoint, "--split", "split.csv")
    mastprep("tune-dct", "--energy", 0.999)
    table = tokatrain("run", *sets(*SMALL, "model.layers=1", "train.epochs=1", "train.min_steps=2"))
    for model in ("FT-Base", "CNN"):
        scores = {name[5:]: score for name, score in nrmse(tmp_path / "runs/default" / model).items() if "task" in name}
        assert scores.keys() == tasks().keys() - {"2-1", "4-5", "pretrain"}
        assert np.isfinite(list(scores.values())).all()
    assert len(re.findall("no (test|usable) windows", table)) == 2
    assert "another archive; another split" in table


def test_the_transformer_and_the_cnn_can_memorise_a_shot(data, tmp_path, monkeypatch):
    recipe = Path(__file__).parents[1] / "benchmarks/overfit.toml"
    monkeypatch.chdir(tmp_path)
    Path("one.csv").write_text("shot_id,split\n30421,train\n")
    mastprep("build", "--tasks", "2-2", "--source", data / "real-shots", "--split", "one.csv")
    tokatrain("train", "--recipe", recipe, "--models", "Scratch-Tiny,CNN", *sets("train.epochs=150"))
    scores = []
    for model in ("floor", "runs/overfit/Scratch-Tiny", "runs/overfit/CNN"):
        tokatrain("evaluate", "--model", model, "--split", "train", "--out", "scores")
        scores.append(nrmse(Path("scores"))["task_2-2"])
    assert max(scores) < 2.5 * scores[0] < 0.1, scores
