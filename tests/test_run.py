"""`tokatrain run` and `evaluate`."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from helpers import BRIEF, digests, edit_shot, invoke, mastprep, nrmse, read_csv, refusal, sets, tokatrain, windows_of
from tokacore.errors import UserError
from tokatrain.hardware import Splitter
from tokatrain.results import Scores
from tokatrain.scores import score
from tokatrain.train import Trainer

QUICK = ["--models", "Scratch", *sets(*BRIEF)]


def test_the_transformer_beats_the_mean_on_held_out_shots(cache, tmp_path):
    options = ["--recipe", "demo", "--models", "Scratch-Tiny", *sets("train.epochs=5", "tasks.group4.model.layers=1")]
    table = tokatrain("run", *options, "--tasks", "group1,group2,3-1,3-2,4-4", "--cache", cache, "--out", tmp_path)
    model, mean = nrmse(tmp_path / "demo/Scratch-Tiny"), nrmse(tmp_path / "demo/mean")
    assert len(model) == 13 and all(model[task] < 0.75 * mean[task] for task in model), table
    assert "do not compare with the published tables: synthetic data" in table


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_a_gpu_scores_a_model_as_the_cpu_does(cache, tmp_path):
    tokatrain("run", *sets(*BRIEF), "--tasks", "2-3,4-1", "--cache", cache, "--out", tmp_path, "--device", "cuda")
    tokatrain(
        "evaluate", "--model", tmp_path / "default", "--cache", cache, "--out", tmp_path / "cpu", "--device", "cpu"
    )
    assert nrmse(tmp_path / "cpu") == pytest.approx(nrmse(tmp_path / "default/FT-Base"), rel=0.02)


def test_the_official_files_have_the_official_columns_and_units(cache, tmp_path):
    tokatrain("evaluate", "--model", "mean", "--tasks", "2-2,2-3", "--windows", "--cache", cache, "--out", tmp_path)
    stats = ["NRMSE", "NMAE", "RMSE", "MAE", "nan_fraction"]
    means, spreads = [f"{s}_mean" for s in stats], [f"{s}_std_pop" for s in stats]
    pairs = [f"{s}_{kind}" for s in stats for kind in ("mean", "std_pop")]
    columns = {
        "task_2-2/windows_metrics.csv": ["shot_id", "window_index", "feature_name", "RMSE", "MAE", "nan_fraction"],
        "task_2-2/shots_metrics.csv": ["shot_id", "feature_name", "n_windows", *means],
        "task_2-2/task_metrics.csv": ["feature_name", "n_shots", *pairs],
        "signals_metrics.csv": ["task", "feature_name", *means, *spreads],
        "groups_metrics.csv": ["task", "n_shots", *pairs],
    }
    assert {name: list(read_csv(tmp_path / name)[0]) for name in columns} == columns
    rows = read_csv(tmp_path / "task_2-2/task_metrics.csv")
    assert [row["feature_name"] for row in rows] == ["equilibrium-lcfs_r", "equilibrium-lcfs_z", "task_2-2"]
    groups = nrmse(tmp_path)
    assert list(groups) == ["group_2", "task_2-2", "task_2-3"]
    assert groups["group_2"] == pytest.approx((groups["task_2-2"] + groups["task_2-3"]) / 2)

    data, first = windows_of(cache, "2-2", "test"), read_csv(tmp_path / "task_2-2/windows_metrics.csv")[0]
    metres = data.values("output", "equilibrium-lcfs_r", np.array([0])).numpy() * 0.378815846228824
    expected = [np.sqrt(np.nanmean(metres**2)), np.nanmean(np.abs(metres)), np.isnan(metres).mean()]
    assert [float(first[stat]) for stat in stats[2:]] == pytest.approx(expected, rel=1e-5)


def test_one_models_files_never_pass_for_anothers(cache, tmp_path):
    tokatrain("evaluate", "--model", "mean", "--tasks", "1-2,1-3,4-4", "--cache", cache, "--out", tmp_path)
    tokatrain("evaluate", "--model", "persistence", "--tasks", "1-2,4-4", "--cache", cache, "--out", tmp_path)
    assert list(nrmse(tmp_path)) == ["group_4", "task_4-4"]
    assert not any((tmp_path / "task_1-2").iterdir())


def test_a_shots_rmse_is_a_root_mean_square_and_its_mae_a_mean():
    windows = np.array([1.0, 7.0, 2.0])[:, None, None] * np.ones((3, 1, 5))
    ids, counts, shots = Scores(("a",), np.array([8, 8, 9]), np.arange(3), windows, [[]]).by_shot()
    assert (ids.tolist(), counts.tolist(), shots[:, 0].tolist()) == ([8, 9], [2, 1], [[5, 4, 5, 4, 4], [2] * 5])


def test_a_nan_prediction_is_an_error(cache):
    with pytest.raises(UserError, match="prediction of equilibrium-psi by bad is not finite"):
        score(
            windows_of(cache, "1-3", "test"),
            {"bad": lambda *_: [torch.tensor(torch.nan)]},
            Splitter(100),
            ["equilibrium-psi"],
            np.arange(5),
        )


def test_a_task_without_windows_is_reported_and_the_rest_go_on(few, tmp_path):
    for shot in few.glob("*.zarr"):
        edit_shot(shot, "equilibrium", lambda ds: ds.drop_vars(["lcfs_r", "lcfs_z"]))
    mastprep("build", "--tasks", "1-2,1-3", "--source", few, "--cache", tmp_path)
    assert "no usable windows" in tokatrain("run", *QUICK, "--cache", tmp_path, "--out", tmp_path / "runs")
    assert list(nrmse(tmp_path / "runs/default/Scratch")) == ["group_1", "task_1-3"]


def test_a_run_outlives_retuning_and_is_never_overwritten(few, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    mastprep("build", "--tasks", "1-3", "--source", few)
    tokatrain("run", *QUICK)
    before = digests(tmp_path / "runs")
    assert "another recipe (seed was 0)" in refusal("tokatrain", "run", *QUICK, "--set", "seed=1")
    mastprep("tune-dct")
    assert "other stores" in refusal("tokatrain", "run", *QUICK)
    assert "would be lost" in refusal("tokatrain", "evaluate", "--model", "mean", "--out", "runs/default/Scratch")
    assert "pass that --cache" in refusal("tokatrain", "evaluate", "--model", "runs/default", "--cache", "other")
    assert digests(tmp_path / "runs") == before
    tokatrain("evaluate", "--model", "runs/default", "--out", "again")
    assert nrmse(tmp_path / "again") == nrmse(tmp_path / "runs/default/Scratch")


def test_a_store_that_was_cut_short_is_refused(few, tmp_path):
    mastprep("build", "--tasks", "1-3", "--source", few, "--cache", tmp_path)
    (table,) = tmp_path.glob("stores/test/timeline-equilibrium-psi-*/values/c.*")
    table.write_bytes(table.read_bytes()[:5000])
    assert "damaged" in refusal(
        "tokatrain", "evaluate", "--model", "mean", "--cache", tmp_path, "--out", tmp_path / "o"
    )


def test_training_runs_without_the_data_stack(cache, tmp_path):
    banned = [
        "dask",
        "distributed",
        "xarray",
        "zarr",
        "s3fs",
        "numcodecs",
        "yaml",
        "mastprep",
        "matplotlib",
        "tensorboard",
    ]
    program = f"import sys; sys.modules.update(dict.fromkeys({banned})); from tokatrain.cli import main; main()"
    arguments = ["run", *sets(*BRIEF), "--tasks", "1-2", "--cache", cache, "--out", tmp_path]
    subprocess.run([sys.executable, "-c", program, *arguments], check=True)
    assert "task_1-2" in nrmse(tmp_path / "default/FT-Base")


def test_the_default_run_is_the_papers_experiment_and_its_steps_can_be_taken_apart(cache, tmp_path):
    options = [*sets(*BRIEF), "--cache", cache, "--device", "cpu", "--out"]
    whole = invoke("tokatrain", "run", "--tasks", "1-2,3-1", *options, tmp_path / "whole")
    assert re.search(r"FT-Base +3-1 +warm +\d+ +1 \+ 1 +6 +train", whole.stderr)
    assert whole.stdout.split()[:8] == ["task", "shots", "windows", "FT-Base", "CNN", "mean", "persistence", "floor"]
    assert {path.parent.as_posix() for path in map(Path, digests(tmp_path / "whole/default", "**/weights.*"))} == {
        "FT-Base/task_pretrain",
        *(f"{model}/task_{task}" for model in ("FT-Base", "CNN") for task in ("1-2", "3-1")),
    }
    tokatrain("pretrain", *options, tmp_path / "steps")
    assert len(digests(tmp_path / "steps", "**/weights.*")) == 1
    tokatrain("train", "--tasks", "1-2,3-1", *options, tmp_path / "steps")
    assert not digests(tmp_path / "steps", "**/*.csv")
    assert tokatrain("run", "--tasks", "1-2,3-1", *options, tmp_path / "steps") == whole.stdout
    assert digests(tmp_path / "steps", "**/*.csv") == digests(tmp_path / "whole", "**/*.csv")


def test_another_recipe_copies_the_trainings_that_it_shares(cache, tmp_path, monkeypatch):
    options = [*sets(*BRIEF), "--tasks", "1-2", "--cache", cache, "--out", tmp_path]
    tokatrain("run", *options)
    titles, run = [], Trainer.run
    monkeypatch.setattr(Trainer, "run", lambda self, title: titles.append(title) or run(self, title))
    tokatrain("run", "--recipe", "table2", *options, *sets("models.FT-Tiny.model.width=16"))
    tokatrain("run", "--name", "longer", *options, *sets("finetune.epochs=3"))
    assert titles == ["FT-Tiny on pretrain", "FT-Tiny on 1-2", "Scratch on 1-2", "FT-Base on 1-2"]
    for model in ("CNN", "FT-Base"):
        assert digests(tmp_path / "table2" / model) == digests(tmp_path / "default" / model)

    for damaged in tmp_path.glob("*/CNN/task_1-2/weights.safetensors"):
        damaged.write_bytes(b"")
    tokatrain("run", "--name", "anew", *options)
    assert titles[4:] == ["CNN on 1-2"]


def test_a_dry_run_gives_the_plan_and_a_time_and_writes_nothing(cache, tmp_path):
    options = [*sets(*BRIEF), "--tasks", "2-1", "--cache", cache, "--out", tmp_path]
    text = invoke("tokatrain", "run", "--dry-run", *options).stderr
    assert re.search(r"CNN +2-1 +scratch.*Expect about \d+ s \(FT-Base \d+ s, CNN \d+ s\)", text, re.S)
    assert not any(tmp_path.iterdir())


def test_the_floor_is_the_error_of_the_codec_alone(cache, tmp_path):
    options = ["--tasks", "1-1,1-3", "--split", "val", "--windows", "--cache", cache, "--out", tmp_path]
    assert "val shots" in tokatrain("evaluate", "--model", "floor", *options)
    assert nrmse(tmp_path)["task_1-1"] == 0
    data = windows_of(cache, "1-3", "val")
    truth = data.values("output", "equilibrium-psi", np.array([0])).permute(0, 2, 3, 1).numpy()
    codec, std = data.layout.targets["equilibrium-psi"], data.layout.signals["equilibrium-psi"].std
    expected = std * np.sqrt(np.mean((codec.decode(codec.encode(truth)) - truth) ** 2))
    assert float(read_csv(tmp_path / "task_1-3/windows_metrics.csv")[0]["RMSE"]) == pytest.approx(expected, rel=1e-3)
