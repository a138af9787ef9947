"""Predicting from a model's folder alone."""

import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
import xarray as xr

import tokatrain as api
from helpers import BRIEF, CPU, build, refusal, sets, tokatrain, windows_of
from tokatrain.predictors import trained
from tokatrain.runs import finished


def scored_by_evaluation(cache, folder):
    """The first test shot's number, some of its cuts, and the predictions there in physical units."""
    run = finished(folder).restored(folder)
    data = windows_of(cache, run.layout.task.name, "test", layout=run.layout)
    windows = np.flatnonzero(data.shot == data.shot[0])[::37]
    with torch.no_grad():
        predictions = trained(run.model(folder), run.job.train.precision, CPU)(data, windows)
    signals = [run.layout.signals[name] for name in run.layout.task.outputs]
    return data.store["shot"][data.shot[0]], data.store["cut"][windows], list(zip(signals, predictions, strict=True))


def assert_equal(predicted, expected):
    for signal, values in expected:
        found = (predicted[signal.name].values.reshape(values.shape) - signal.mean) / signal.std
        assert found == pytest.approx(values.numpy(), abs=2e-3)


@pytest.fixture(scope="module")
def shot(archive, cache):
    data = windows_of(cache, "2-1", "test")
    return archive / f"{data.store['shot'][data.shot[0]]}.zarr"


@pytest.mark.parametrize("folder", ["FT-Base/task_2-1", "FT-Base/task_1-3", "FT-Base/task_3-1", "CNN/task_2-1"])
def test_the_command_gives_what_evaluation_scores_from_one_folder(run, archive, cache, tmp_path, folder):
    number, cuts, expected = scored_by_evaluation(cache, run / folder)
    shutil.copytree(run / folder, tmp_path / "alone")
    out = tmp_path / ("out.nc" if "2-1" in folder else "out.zarr")
    tokatrain("predict", tmp_path / "alone", archive / f"{number}.zarr", "--out", out)
    assert_equal(xr.open_dataset(out).sel(cut=cuts), expected)


def test_so_does_python_under_the_paper_protocol_with_learned_codecs_and_long_windows(few, tmp_path):
    build(few, tmp_path, "4-4", "--protocol", "paper", "--max-chunks", 3)
    options = sets(*BRIEF, "train.precision=float32", "codecs.tokens.summary-ip={kind='vae',steps=5}")
    tokatrain("train", "--models", "Scratch", *options, "--cache", tmp_path, "--out", tmp_path)
    number, cuts, expected = scored_by_evaluation(tmp_path, tmp_path / "default/Scratch/task_4-4")
    assert_equal(api.load(tmp_path / "default").predict(few / f"{number}.zarr", cuts=cuts), expected)


def test_a_file_a_tree_and_plain_arrays_agree_and_need_no_targets(run, shot):
    model, tree = api.load(run, "2-1"), xr.open_datatree(shot, engine="zarr").load()
    expected = model.predict(shot, stride=0.05)
    del tree["equilibrium"]
    xr.testing.assert_identical(model.predict(tree, stride=0.05), expected)
    arrays = {name: tree[name.replace("-", "/", 1)] for name in set(model.inputs) - {*expected.absent_inputs.split()}}
    plain = {name: (array[array.dims[-1]].values, array.values) for name, array in arrays.items()}
    xr.testing.assert_identical(model.predict(plain, stride=0.05), expected)


def test_times_are_those_of_the_samples_that_are_scored(run, cache, shot):
    data, windows = windows_of(cache, "2-1", "test"), np.arange(50)
    predicted = api.load(run, "2-1").predict(shot, cuts=data.store["cut"][windows], embedding=True)
    for name, time, dt in (("summary-ip", "time_4000Hz", 2.5e-4), ("equilibrium-q95", "time_200Hz", 5e-3)):
        assert np.abs(predicted[name][time].values - data.times(name, windows)).max() <= 0.501 * dt
    assert predicted["summary-ip"].units == "A"
    assert predicted["embedding"].shape == (50, 32) and predicted["embedding"].std("cut").min() > 0


def test_absent_signals_and_dead_channels_change_the_answer_and_keep_it_finite(run, shot):
    model, flux = api.load(run, "1-3"), xr.open_datatree(shot, engine="zarr")["magnetics/flux_loop_flux"]
    dead = np.ma.masked_array(flux.values, np.arange(15)[:, None] + 0 * flux.values < 5)
    both = [model.predict({"magnetics-flux_loop_flux": (flux.time, x)}, cuts=[0.2, 9]) for x in (flux.values, dead)]
    assert both[0]["equilibrium-psi"].dims == ("cut", "lead", "z", "major_radius") and both[0].sizes["cut"] == 1
    assert "summary-ip" in both[0].absent_inputs and np.isfinite(both[1]["equilibrium-psi"]).all()
    assert not both[0].equals(both[1])


@pytest.mark.parametrize(
    ("given", "options", "message"),
    [
        ({}, {}, "none of the inputs"),
        ({"ip": ([0, 1], [1, 2])}, {}, "did you mean 'summary-ip'"),
        ({"summary-ip": np.ones(5)}, {}, "give a pair"),
        ({"summary-ip": (np.arange(300.0), np.ones(300))}, {}, "are they seconds"),
        ({"pf_active-coil_current": (np.arange(20) / 1e3, np.ones((20, 10)))}, {}, "time last"),
        ({"pf_active-coil_current": (np.arange(20) / 1e3, np.ones((9, 20)))}, {}, "catalogue has"),
        ({"summary-ip": (np.arange(300) / 1e3, np.ones(300))}, {"cuts": [100, 200]}, "no cut has an input"),
        ({"summary-ip": (np.arange(300) / 1e3, np.ones(300))}, {"cuts": [np.nan]}, "finite times"),
        ({"summary-ip": (np.arange(9000) / 1e3, np.ones(9000))}, {"stride": 1e-5}, "past the limit"),
    ],
)
def test_bad_arrays_are_refused(run, given, options, message):
    with pytest.raises(api.UserError, match=message):
        api.load(run, "1-3").predict(given, **options)


def test_the_command_refuses_what_is_unclear_or_would_be_lost(run, shot, tmp_path):
    assert "has models for 1-3, 2-1, 3-1" in refusal("tokatrain", "predict", run / "CNN", shot)
    command = ("tokatrain", "predict", run / "CNN/task_1-3")
    assert "exists" in refusal(*command, shot, "--out", shot)
    assert "must end in" in refusal(*command, shot, "--out", tmp_path / "out.csv")
    (tmp_path / "1.nc").write_text("no netCDF")
    assert "1.nc cannot be read" in refusal(*command, tmp_path / "1.nc", "--out", tmp_path / "out.nc")
    assert [path.name for path in tmp_path.iterdir()] == ["1.nc"]


def test_only_predicting_imports_xarray():
    code = "import sys, tokatrain, tokatrain.experiment, tokatrain.sweep; tokatrain.score"
    code += "; assert 'xarray' not in sys.modules"
    subprocess.run([sys.executable, "-c", f"{code}; tokatrain.load; assert 'xarray' in sys.modules"], check=True)
