import itertools
import shutil

import numpy as np
import pytest
from scipy.fft import dctn, idctn

from helpers import digests, edit_shot, invoke, mastprep, refusal, windows_of
from mastprep.sizes import Sizes
from mastprep.tune import Goals, choose
from tokacore.cache import Manifest


def spectrum(rng):
    shape = (rng.integers(1, 16), rng.choice([1, 13]), rng.integers(1, 30))
    return rng.random(shape) * np.exp(-np.tensordot(rng.uniform(0.1, 0.6, 3), np.indices(shape), 1))


@pytest.mark.parametrize("seed", range(25))
def test_the_box_is_the_smallest_that_reaches_the_energy_or_the_best_in_budget(seed):
    rng = np.random.default_rng(seed)
    energies, goal = spectrum(rng), rng.choice([0.9, 0.999, 0.99999])
    least = [min(floor, n) for floor, n in zip((10, 10, 5), energies.shape, strict=True)]
    budget = int(np.prod(least) * rng.uniform(1, 6))
    boxes = itertools.product(*(range(low, n + 1) for low, n in zip(least, energies.shape, strict=True)))
    share = {(h, w, t): energies[:h, :w, :t].sum() / energies.sum() for h, w, t in boxes if h * w * t <= budget}
    enough = [box for box in share if share[box] >= goal]
    best = min(enough, key=lambda box: (np.prod(box), -share[box])) if enough else max(share, key=share.get)
    assert choose(energies, goal, budget).box == best
    ranked = choose(energies, goal, budget, ranked=True)
    kept = energies[tuple(map(slice, ranked.box))].ravel()[list(ranked.ranked or range(ranked.size))]
    assert np.prod(least) <= ranked.size <= (np.prod(best) if enough else budget)
    assert kept.sum() / energies.sum() >= min(goal, share[best]) - 1e-12


def test_energy_leaves_pretraining_targets_at_their_own_threshold():
    goals = Goals(energy=0.9)
    assert [goals.of(task) for task in (None, "4-1", "pretrain")] == [(0.9, 4096), (0.9, 9216), (0.995, 4096)]


def tune(source, cache, *options):
    table = mastprep("tune-dct", "--source", source, "--cache", cache, *options)
    (path,) = cache.glob("codecs/*.toml")
    return table.split("Tuned on")[0], Sizes.load(path)


def test_either_order_of_build_and_tune_gives_the_same_cache(few, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    mastprep("build", "--tasks", "all", "--source", few, "--cache", first)
    untuned = digests(first / "stores")
    mastprep("tune-dct", "--energy", 0.999, "--cache", first)
    mastprep("tune-dct", "--energy", 0.999, "--source", few, "--cache", second)
    mastprep("build", "--tasks", "all", "--cache", second)
    assert Manifest.load(first) == Manifest.load(second)
    assert digests(first / "stores") == untuned | digests(second / "stores") != untuned
    assert not any("timeline" in path for path in digests(first / "stores").keys() - untuned.keys())


def test_tuning_after_other_codecs_adds_to_the_last_tuning(few, tmp_path):
    _, first = tune(few, tmp_path, "--tasks", "1-3")
    mastprep("build", "--tasks", "1-2", "--codecs", "identity", "--cache", tmp_path)
    _, second = tune(few, tmp_path)
    assert (second.tokens, second.targets["1-3"]) == (first.tokens, first.targets["1-3"])
    assert windows_of(tmp_path, "1-2", "test").layout.targets["equilibrium-lcfs_r"].size < 170


def test_clean_leaves_just_what_the_tuned_tasks_need(few, tmp_path):
    used, fresh = tmp_path / "used", tmp_path / "fresh"
    mastprep("build", "--tasks", "1-3", "--source", few, "--cache", used)
    tune(few, used)
    tune(few, fresh, "--tasks", "1-3")
    mastprep("build", "--tasks", "1-3", "--cache", fresh)
    assert invoke("mastprep", "clean", "--cache", used).exit_code == 1  # nobody said yes
    assert digests(used) != digests(fresh)
    mastprep("clean", "--cache", used, "--yes")
    assert digests(used) == digests(fresh)


def test_no_validation_or_test_shot_touches_tuning(few, tmp_path):
    expected = tune(few, tmp_path / "whole", "--tasks", "2-3,3-2")
    for shot in ("3.zarr", "4.zarr"):
        shutil.rmtree(few / shot)
        (few / shot).mkdir()  # reading either would now fail
    assert tune(few, tmp_path / "emptied", "--tasks", "2-3,3-2") == expected
    assert expected[1].tuned_on == (1, 2)


def test_a_tuning_is_not_used_once_its_shots_are_held_out(few, tmp_path):
    cache = tmp_path / "cache"
    tune(few, cache, "--tasks", "1-3")
    (few / "split.csv").write_text("shot_id,split\n1,test\n2,train\n3,val\n4,train\n")
    assert "Using the shipped codec sizes" in invoke("mastprep", "build", "--tasks", "1-3", "--cache", cache).stderr
    assert windows_of(cache, "1-3", "test").layout.targets["equilibrium-psi"].box == (32, 16, 1)
    assert "tuned on shot 1" in refusal("mastprep", "build", "--cache", cache, "--codecs", *cache.glob("codecs/*"))


def test_one_absurd_sample_does_not_spoil_a_tuning(few, tmp_path):
    _, clean = tune(few, tmp_path / "clean", "--tasks", "3-2")

    def spoil(ds):
        ds["horizontal_cam_lower"][3, 9000] = 1e26
        return ds

    edit_shot(few / "1.zarr", "soft_x_rays", spoil)
    _, spoiled = tune(few, tmp_path / "spoiled", "--tasks", "3-2")
    sizes = [np.prod(sizes.tokens["soft_x_rays-horizontal_cam_lower"].box) for sizes in (clean, spoiled)]
    assert sizes[1] == pytest.approx(sizes[0], rel=0.02)
    assert "1 absurd samples" in mastprep("build", "--tasks", "3-2", "--cache", tmp_path / "spoiled")


@pytest.mark.parametrize("options", [(), ("--ranked",)])
def test_the_printed_energy_and_floor_are_those_of_the_stored_codec(few, tmp_path, options):
    mastprep("build", "--tasks", "2-3", "--source", few, "--cache", tmp_path)
    table, _ = tune(few, tmp_path, "--energy", 0.99, *options)
    size, compression, energy, floor = map(float, table.split("equilibrium-psi")[1].split()[-4:])
    data = windows_of(tmp_path, "2-3", "train")
    codec, rows = data.layout.targets["equilibrium-psi"], np.flatnonzero(np.rint(data.store["cut"] / 0.005) % 4 == 0)
    values = data.values("output", "equilibrium-psi", rows).permute(0, 2, 3, 1).numpy().astype(float)
    coefficients = dctn(np.nan_to_num(values), axes=(1, 2, 3), norm="ortho")
    keep = np.zeros(codec.shape, bool)
    keep[np.unravel_index(codec.ranked or range(codec.size), codec.box)] = True
    errors = np.nanmean((idctn(coefficients * keep, axes=(1, 2, 3), norm="ortho") - values) ** 2, axis=(1, 2, 3))
    assert (size, compression) == (keep.sum(), round(keep.size / keep.sum(), 1))
    assert energy == pytest.approx(((coefficients * keep) ** 2).sum() / (coefficients**2).sum(), abs=2e-5)
    assert floor == pytest.approx(np.mean([errors[data.shot[rows] == s].mean() ** 0.5 for s in (0, 1)]), abs=2e-4)
