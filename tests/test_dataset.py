"""The dataset and the scores that users' own models get."""

import pickle

import numpy as np
import pytest
import torch
import xarray as xr
from torch.utils.data import DataLoader

import tokatrain as api
from helpers import nrmse


def same(first, second):
    torch.testing.assert_close(first, second, equal_nan=True, rtol=0, atol=0)


def test_native_windows_are_the_shots_own_samples(archive, cache):
    data = api.WindowDataset(cache, "2-1", "test")
    window, (mean, std) = data[100], data.statistics["summary-ip"]
    ip = xr.open_dataset(archive / f"{window['shot']}.zarr", group="summary")["ip"]
    at = np.abs(ip.time.values - window["cut"].item()).argmin()
    assert window["inputs"]["summary-ip"].ravel().numpy() == pytest.approx(
        (ip.values[at - 20 : at] - mean) / std, abs=1e-5
    )
    assert window["targets"]["summary-ip"].ravel().numpy() == pytest.approx(
        (ip.values[at : at + 100] - mean) / std, abs=1e-5
    )


@pytest.mark.parametrize("form", ["native", "tokens"])
@pytest.mark.parametrize(("task", "split"), [("3-1", "train"), ("2-3", "test"), ("pretrain", "val")])
def test_every_way_of_loading_gives_the_same_batch_of_the_stated_shapes(cache, task, split, form):
    data = api.WindowDataset(cache, task, split, inputs=form, targets=form)
    batch = data[:5]
    assert {role: {name: x.shape[1:] for name, x in batch[role].items()} for role in data.shapes} == data.shapes
    same(next(iter(data.loader(5))), batch)
    same(next(iter(DataLoader(data, 5))), batch)
    same(pickle.loads(pickle.dumps(data))[[0, 1, 2, 3, 4]], batch)
    same(data[-1], data[len(data) - 1])
    with pytest.raises(IndexError):
        data[len(data)]


def test_a_shuffled_epoch_has_each_window_once(cache):
    data = api.WindowDataset(cache, "1-2", "val", inputs="tokens")
    cuts = torch.cat([batch["cut"] + batch["shot"] for batch in data.loader(32, shuffle=True)])
    whole = data[:]["cut"] + data[:]["shot"]
    assert not cuts.equal(whole) and cuts.sort().values.equal(whole)


@pytest.mark.parametrize("split", ["train", "test"])
def test_coefficients_decode_to_the_targets_and_absence_is_nan_in_both_forms(cache, split):
    native, tokens = (api.WindowDataset(cache, "2-1", split, inputs=f, targets=f) for f in ("native", "tokens"))
    true, coded = native[::3], tokens[::3]
    decoded = tokens.decode(coded["targets"])
    for name in ("summary-ip", "equilibrium-q95"):
        assert (decoded[name] - true["targets"][name]).abs().nanmedian() < 0.02
        same(coded["targets"][name].isnan().all(dim=1), true["targets"][name].flatten(1).isnan().all(dim=1))
    for name, values in true["inputs"].items():
        same(coded["inputs"][name].flatten(1).isnan().all(dim=1), values.flatten(1).isnan().all(dim=1))


def test_a_predictor_gets_the_official_score_and_never_the_targets(cache, run):
    shapes = api.WindowDataset(cache, "3-1").shapes["targets"]

    class Mean(torch.nn.Module):
        def forward(self, batch):
            assert set(batch) == {"inputs", "actuators", "shot", "cut"} and not self.training
            count = len(next(iter(batch["inputs"].values())))
            return {name: np.zeros((count, *shape)) for name, shape in shapes.items()}

    model = Mean()
    assert api.score(model, cache, "3-1").nrmse == pytest.approx(nrmse(run / "mean")["task_3-1"])
    assert model.training


@pytest.mark.parametrize(
    ("predict", "message"),
    [
        (lambda batch: torch.zeros(3), "a dict with a tensor for each output"),
        (lambda batch: {"equilibrium-psi": torch.zeros(1, 65, 65)}, r"must be \(window, T, H, W\)"),
        (
            lambda batch: {"equilibrium-psi": torch.full((len(batch["inputs"]["summary-ip"]), 1, 65, 65), np.nan)},
            "finite",
        ),
    ],
)
def test_a_wrong_prediction_is_refused(cache, predict, message):
    with pytest.raises(api.UserError, match=message):
        api.score(predict, cache, "1-3")
