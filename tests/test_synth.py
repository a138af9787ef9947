import numpy as np
import pytest
import xarray as xr
from scipy.interpolate import RegularGridInterpolator

from helpers import digests, mastprep, refusal
from mastprep.synth.archive import make_shot
from mastprep.synth.plasma import simulate
from tokacore.catalogue import stored_signals


@pytest.fixture(scope="module")
def discharges():
    return [simulate(np.random.default_rng(seed)) for seed in range(80)]


def test_shots_have_the_archives_layout_and_gaps(archive):
    seen, absent = set(), 0
    for path in sorted(archive.glob("*.zarr"))[:8]:
        tree = xr.open_datatree(path, engine="zarr", consolidated=True, zarr_format=2)
        for name, stored in stored_signals().items():
            group, array = name.split("-")
            if group not in tree or array not in tree[group]:
                absent += 1
                continue
            values, time = tree[group][array], tree[group][stored.dims[-1]].values
            assert (values.dims, values.dtype, values.units) == (stored.dims, np.float64, stored.units)
            assert all(want in (0, have) for want, have in zip(stored.shape, values.shape[:-1], strict=True))
            assert np.allclose(np.diff(time), stored.dt) and 0.29 < np.ptp(time) < 0.7
            seen.add(name)
        if "equilibrium" in tree:
            assert (tree["equilibrium/x_point_r"] == -9.99).any() and tree["equilibrium/q95"].isnull().any()
    assert seen == set(stored_signals()) and absent


def test_a_shot_depends_on_its_number_and_the_seed_alone(archive, tmp_path):
    mastprep("synth", tmp_path / "same", "--shots", 1)
    mastprep("synth", tmp_path / "other", "--shots", 1, "--seed", 1)
    first, same, other = (digests(at / "100001.zarr") for at in (archive, tmp_path / "same", tmp_path / "other"))
    assert first == same != other


def test_synth_writes_over_nothing(tmp_path):
    (tmp_path / "split.csv").write_text("mine")
    assert "name a new folder" in refusal("mastprep", "synth", tmp_path, "--shots", 1)
    assert (tmp_path / "split.csv").read_text() == "mine"


def test_the_boundary_is_a_flux_surface_around_the_axis():
    now = (
        make_shot(100001, 0)["equilibrium"].to_dataset().dropna("time", subset=["q95"]).sel(time=0.2, method="nearest")
    )
    psi = RegularGridInterpolator((now.z.values, now.major_radius.values), now.psi.values)
    edge = psi(np.column_stack([now.lcfs_z, now.lcfs_r])[now.lcfs_r.notnull()])
    assert edge.std() < 0.05 * (psi([now.magnetic_axis_z, now.magnetic_axis_r])[0] - edge.mean())


def test_some_shots_but_not_all_have_each_kind_of_event(discharges):
    events = {
        "sawteeth": [d["sawtooth"].max() > 0.9 for d in discharges],
        "ELMs": [d["elm"].max() > 0.9 for d in discharges],
        "mode": [d["mode"].max() > 0.5 for d in discharges],
        "disruption": [np.diff(d["ip"]).min() < -2e4 for d in discharges],
    }
    assert all(0.03 < np.mean(shots) < 0.9 for shots in events.values()), events


def test_forecasts_gain_from_actuators_and_from_history(discharges):
    """A linear forecast of the temperature 20 ms ahead, scored on other shots."""

    def error(*features):
        def table(shots):
            columns = []
            for d in shots:
                time = np.arange(0.1, d.time[-1] - 0.03, 0.005)
                columns.append(
                    [time**0, *(d.at(time + lag, name)[0] for name, lag in (*features, ("temperature", 0.02)))]
                )
            return np.hstack(columns).T

        train, test = table(discharges[:60]), table(discharges[60:])
        scale = np.abs(train).max(axis=0)
        fit = np.linalg.lstsq((train / scale)[:, :-1], train[:, -1])[0]
        return np.std((test / scale)[:, :-1] @ fit - test[:, -1])

    now = [("temperature", 0), ("ip", 0), ("density", 0)]
    assert error(*now, ("temperature", -0.005)) < 0.9 * error(*now)
    assert error(*now, ("power", 0.01), ("ip_ref", 0.01)) < 0.9 * error(*now)
