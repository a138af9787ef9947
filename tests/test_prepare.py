import numpy as np
import pytest

from tokacore.catalogue import Stored, protocols, signals, stored_signals
from tokacore.errors import UserError
from tokacore.prepare import Recording, on_grid, prepare, resample_boundary
from tokacore.tasks import select, tasks

REVISED, PAPER = (signals(protocols()[name]) for name in ("revised", "paper"))
NAN = np.nan


def every(dt):
    return Stored(units="", dims=("time",), shape=(), dt=dt)


def physical(signal, values, rating=None):
    values = np.array(values, float)
    line = prepare(signal, Recording(values, np.arange(values.shape[-1]) * signal.stored.dt, rating))
    return line.values[:, 0].astype(float) * signal.std + signal.mean


def test_the_catalogue_covers_the_benchmark():
    assert len(stored_signals()) == 39
    assert {name for task in tasks().values() for _, name in task.columns} == set(stored_signals())
    pretrain = tasks()["pretrain"]
    assert (len(tasks()), len(pretrain.inputs), len(pretrain.actuators), len(pretrain.outputs)) == (15, 16, 5, 34)
    assert sum(signal.steps.fill for signal in PAPER.values()) == 7


def test_task_lists_expand_in_the_benchmarks_order():
    assert select("Group3, 1-2,3-1") == ["1-2", "3-1", "3-2", "3-3"]
    assert select("all") == list(tasks())


def test_revised_masks_bad_slices_and_the_x_point_sentinel_and_paper_keeps_them():
    values, rating = [[0.5, 0.6, 0.7], [-9.99, 0.6, 0.7]], np.array([1, 0, NAN])
    revised = physical(REVISED["equilibrium-x_point_r"], values, rating)
    np.testing.assert_allclose(revised, [[0.5, NAN, 0.7], [NAN, NAN, 0.7]], rtol=1e-6)
    np.testing.assert_allclose(physical(PAPER["equilibrium-x_point_r"], values, rating), values, rtol=1e-6)


def test_without_a_rating_revised_has_no_equilibrium():
    assert physical(REVISED["equilibrium-q95"], [5, 6]).size == 0
    assert physical(PAPER["equilibrium-q95"], [5, 6]).size == 2


def test_paper_fills_dead_channels_but_not_empty_slices():
    signal, values = PAPER["thomson_scattering-t_e"], np.full((120, 2), NAN)
    values[0, 0] = 100
    filled = physical(signal, values)
    np.testing.assert_allclose(filled[:, 0], [100] + [signal.mean] * 119, rtol=1e-6)
    assert np.isnan(filled[:, 1]).all()


def test_the_boundary_is_resampled_by_point_index():
    rng = np.random.default_rng(0)
    values = np.where(rng.random((150, 30)) < 0.1, NAN, rng.random((150, 30)))
    values[:, 0], values[1:, 1] = NAN, NAN
    fast = resample_boundary(values, 170)
    assert np.isnan(fast[:, 0]).all()
    for column in range(1, 30):
        points = values[~np.isnan(values[:, column]), column]
        slow = np.interp(np.linspace(0, len(points) - 1, 170), range(len(points)), points)
        np.testing.assert_allclose(fast[:, column], slow)


def test_one_nan_spoils_only_its_stft_frame():
    signal, values = REVISED["magnetics-b_field_pol_probe_omv_voltage"], np.ones((3, 1600))
    values[1, 600] = NAN
    line = prepare(signal, Recording(values, np.arange(1600) * 2e-6))
    np.testing.assert_allclose(line.time, np.array([511, 1023, 1535]) * 2e-6)
    assert np.argwhere(np.isnan(line.values).all(axis=1)).tolist() == [[1, 1]]
    assert np.isnan(line.values).sum() == 256
    assert line.values[0, 0, 0] * signal.std + signal.mean == pytest.approx(255.5**2)  # a Hann window's sum, squared


def test_absurd_samples_are_unmeasured_and_counted():
    line = prepare(REVISED["summary-ip"], Recording(np.array([1e5, 1e26, -np.inf, 1e300, NAN]), np.arange(5) * 25e-5))
    assert line.measured.ravel().tolist() == [True, False, False, False, False]
    assert line.absurd == 3


def test_a_faster_rate_is_held_down_to_the_catalogues():
    time = -0.0612 + np.arange(1000) * 2e-6
    values, grid = on_grid(np.arange(1000.0), time, every(2e-5))
    assert values.tolist() == list(range(0, 1000, 10))
    np.testing.assert_allclose(grid, time[::10])


def test_rounding_in_a_time_axis_makes_no_gaps():
    time = (np.arange(300_000) * 2e-6).astype(np.float32).astype(float)
    assert np.isfinite(on_grid(np.ones(len(time)), time, every(2e-5))[0]).all()


def test_repeated_unknown_and_skipped_times_invent_nothing():
    values, grid = on_grid(np.arange(7.0), np.array([0, 1, 1, NAN, 2, 3, 6]), every(1.0))
    np.testing.assert_equal(values, [0, 1, 4, 5, NAN, NAN, 6])
    assert grid.tolist() == list(range(7))


def test_times_in_the_wrong_unit_are_refused_before_memory_is_spent():
    with pytest.raises(UserError, match="are they seconds"):
        on_grid(np.zeros((18, 100)), np.arange(100) * 20.0, every(2e-5))
