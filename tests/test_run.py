"""`tokatrain run` and `evaluate`."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from helpers import SMALL, digests, edit_shot, mastprep, read_csv, refusal, sets, tokatrain, windows_of
from tokacore.errors import UserError
from tokatrain import train as training
from tokatrain.checkpoint import Checkpoint
from tokatrain.hardware import Splitter
from tokatrain.recipe import load_recipes
from tokatrain.scores import Scores, score

QUICK = sets(*SMALL, "train.epochs=3", "train.min_steps=4")


def nrmse(folder):
    return {row["task"]: float(row["NRMSE_mean"]) for row in read_csv(folder / "groups_metrics.csv")}


def test_the_transformer_beats_the_mean_on_held_out_shots(cache, tmp_path):
    options = ["--recipe", "demo", *sets("train.epochs=5", "tasks.group4.model.layers=1")]
    table = tokatrain("run", *options, "--tasks", "group1,group2,3-1,3-2,4-4", "--cache", cache, "--out", tmp_path)
    model, mean = nrmse(tmp_path / "demo"), nrmse(tmp_path / "demo/mean")
    assert len(model) == 13 and all(model[task] < 0.75 * mean[task] for task in model), table
    assert "do not compare with the published tables: synthetic data" in table


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_a_gpu_scores_a_model_as_the_cpu_does(cache, tmp_path):
    tokatrain("run", *QUICK, "--tasks", "2-3,4-1", "--cache", cache, "--out", tmp_path, "--device", "cuda")
    tokatrain(
        "evaluate", "--model", tmp_path / "default", "--cache", cache, "--out", tmp_path / "cpu", "--device", "cpu"
    )
    assert nrmse(tmp_path / "cpu") == pytest.approx(nrmse(tmp_path / "default"), rel=0.02)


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
    ids, counts, shots = Scores(("a",), np.array([8, 8, 9]), np.arange(3), windows).by_shot()
    assert (ids.tolist(), counts.tolist(), shots[:, 0].tolist()) == ([8, 9], [2, 1], [[5, 4, 5, 4, 4], [2] * 5])


def test_a_nan_prediction_is_an_error(cache):
    with pytest.raises(UserError, match="prediction of equilibrium-psi is not finite"):
        score(windows_of(cache, "1-3", "test"), {"bad": lambda *_: [torch.tensor(torch.nan)]}, Splitter(100))


def test_a_stopped_run_ends_with_the_weights_of_an_unbroken_one(cache, tmp_path, monkeypatch):
    command = ["run", *QUICK, "--tasks", "2-1", "--cache", cache, "--device", "cpu", "--out"]
    tokatrain(*command, tmp_path / "unbroken")
    epochs, save = [], Checkpoint.save

    def stop_in_the_second(self, epoch):
        epochs.append(epoch.epoch)
        if epochs == [1, 2]:
            raise OSError("stopped")
        save(self, epoch)

    monkeypatch.setattr(Checkpoint, "save", stop_in_the_second)
    refusal("tokatrain", *command, tmp_path / "broken")
    table = tokatrain(*command, tmp_path / "broken")
    assert digests(tmp_path / "broken", "**/*.safetensors") == digests(tmp_path / "unbroken", "**/*.safetensors")
    assert tokatrain(*command, tmp_path / "broken") == table
    assert epochs == [1, 2, 2, 3]


def test_training_stops_early_and_keeps_the_best_weights(cache, tmp_path, monkeypatch):
    losses, weights, save = iter([3.0, 1.0, 2.0, 1.0]), [], Checkpoint.save

    def with_made_up_loss(self, epoch):
        weights.append({name: value.cpu().clone() for name, value in self._model.state_dict().items()})
        save(self, epoch.model_copy(update={"val_loss": next(losses)}))

    monkeypatch.setattr(Checkpoint, "save", with_made_up_loss)
    options = sets("train.epochs=9", "train.patience=2")
    tokatrain("run", *QUICK, *options, "--tasks", "1-2", "--cache", cache, "--out", tmp_path)
    log = (tmp_path / "default/task_1-2/log.jsonl").read_text().splitlines()
    assert [json.loads(line)["epoch"] for line in log] == [1, 2, 3, 4]
    torch.testing.assert_close(load_file(tmp_path / "default/task_1-2/weights.safetensors"), weights[1], atol=0, rtol=0)


def test_each_block_learns_at_its_own_rate(cache, tmp_path):
    recipe = load_recipes("default", (*SMALL, "train.epochs=1", "train.rates.backbone=0"))["1-2"]
    data = windows_of(cache, "1-2", "train")
    torch.manual_seed(recipe.seed)
    initial, final = training.MMT(data.layout, recipe.model).state_dict(), training.train(tmp_path, recipe, data, None)
    changed = {name.split(".")[0] for name in final if not torch.equal(final[name], initial[name])}
    assert changed == {"encoder", "heads", "adapters"}


def test_a_diverging_run_names_the_signal(cache, tmp_path):
    options = [*QUICK, *sets("train.rates.adapters=1e30"), "--tasks", "1-3", "--cache", cache, "--out", tmp_path]
    assert "loss of equilibrium-psi is not finite at step 2" in refusal("tokatrain", "run", *options)


def test_a_task_without_windows_is_reported_and_the_rest_go_on(few, tmp_path):
    for shot in few.glob("*.zarr"):
        edit_shot(shot, "equilibrium", lambda ds: ds.drop_vars(["lcfs_r", "lcfs_z"]))
    mastprep("build", "--tasks", "1-2,1-3", "--source", few, "--cache", tmp_path)
    assert "no usable windows" in tokatrain("run", *QUICK, "--cache", tmp_path, "--out", tmp_path / "runs")
    assert list(nrmse(tmp_path / "runs/default")) == ["group_1", "task_1-3"]


def test_a_run_outlives_retuning_and_is_never_overwritten(few, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    mastprep("build", "--tasks", "1-3", "--source", few)
    tokatrain("run", *QUICK)
    before = digests(tmp_path / "runs")
    assert "another recipe" in refusal("tokatrain", "run", *QUICK, "--set", "seed=1")
    mastprep("tune-dct")
    assert "other stores" in refusal("tokatrain", "run", *QUICK)
    assert "would be lost" in refusal("tokatrain", "evaluate", "--model", "mean", "--out", "runs/default")
    assert "pass that --cache" in refusal("tokatrain", "evaluate", "--model", "runs/default", "--cache", "other")
    assert digests(tmp_path / "runs") == before
    tokatrain("evaluate", "--model", "runs/default", "--out", "again")
    assert nrmse(tmp_path / "again") == nrmse(tmp_path / "runs/default")


def test_a_store_that_was_cut_short_is_refused(few, tmp_path):
    mastprep("build", "--tasks", "1-3", "--source", few, "--cache", tmp_path)
    (table,) = tmp_path.glob("stores/test/timeline-equilibrium-psi-*/values/c.*")
    table.write_bytes(table.read_bytes()[:5000])
    assert "damaged" in refusal(
        "tokatrain", "evaluate", "--model", "mean", "--cache", tmp_path, "--out", tmp_path / "o"
    )


def test_a_recipes_values_win_over_the_defaults_for_a_group(tmp_path):
    (tmp_path / "mine.toml").write_text("train.batch_size = 64\n[tasks.4-1]\ntrain.epochs = 3\n")
    recipes = load_recipes(str(tmp_path / "mine.toml"), ("train.precision=float32",))
    assert {(recipe.train.batch_size, recipe.train.precision) for recipe in recipes.values()} == {(64, "float32")}
    assert (recipes["4-1"].train.epochs, recipes["4-2"].train.epochs) == (3, 20)


def test_training_runs_without_the_data_stack(cache, tmp_path):
    banned = ["dask", "distributed", "xarray", "zarr", "s3fs", "numcodecs", "yaml", "mastprep"]
    program = f"import sys; sys.modules.update(dict.fromkeys({banned})); from tokatrain.cli import main; main()"
    arguments = ["run", *QUICK, "--tasks", "1-2", "--cache", cache, "--out", tmp_path]
    subprocess.run([sys.executable, "-c", program, *arguments], check=True)
    assert "task_1-2" in nrmse(tmp_path / "default")
