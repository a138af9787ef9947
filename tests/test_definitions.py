"""Users' own tasks, signals and machines."""

import json
import os

import numpy as np
import pytest
import xarray as xr

import tokatrain as api
from helpers import BRIEF, contents, mastprep, read_csv, refusal, sets, tokatrain, windows_of
from tokacore.cache import Manifest

TASK = """
[tasks.mine]
inputs = ["coils", "summary-ip"]
outputs = ["summary-ip"]
input_length = 0.01
output_length = 0.01
"""
LABELS = ["=1+1", "<script>$\\x$", "c"]
TIME = np.arange(200) / 1000


def shot(number):
    rng = np.random.default_rng(number)
    coils = xr.Dataset({"coils": (("time", "coil"), 1e9 + rng.normal(size=(200, 3)))}, {"time": TIME, "coil": LABELS})
    summary = xr.Dataset({"ip": ("time", rng.normal(5, 2, 200).round(2), {"units": "<b>$\\A$"})})
    return xr.DataTree.from_dict({"/": coils, "summary": summary})


def machine(folder, change=lambda number, tree: tree, text=TASK, suffix=".nc", **options):
    """Six shots: four for training, then one each for validation and testing."""
    folder.mkdir()
    for number in range(1, 7):
        tree, path = change(number, shot(number)), folder / f"{number}{suffix}"
        tree.to_netcdf(path, engine="h5netcdf", **options) if suffix == ".nc" else tree.to_zarr(path, **options)
    (folder / "split.csv").write_text("shot_id,split\n1,train\n2,train\n3,train\n4,train\n5,val\n6,test\n")
    (folder / "catalogue.toml").write_text(f'machine = "Other"\n{text}')
    return "build", "--source", folder, "--cache", folder / "cache"


def test_statistics_are_the_training_shots_in_float64_without_absurd_values(tmp_path):
    def spoil(number, tree):
        tree["summary/ip"].values[:] *= {2: 1e30, 5: 50, 6: 50}.get(number, 1)
        tree["summary/ip"].values[:3] = [np.inf, -1e12, np.nan]
        return tree

    mastprep(*machine(tmp_path / "m", spoil))
    found = api.WindowDataset(tmp_path / "m/cache", "mine").statistics
    ip = np.concatenate([shot(number)["summary/ip"].values[3:] for number in (1, 3, 4)])
    coils = np.concatenate([shot(number)["coils"].values for number in (1, 2, 3, 4)])
    assert found["summary-ip"] == pytest.approx((ip.mean(), ip.std()), rel=1e-9)
    assert found["coils"] == pytest.approx((coils.mean(), coils.std()), rel=1e-6)


def test_a_signal_that_is_mostly_off_keeps_its_pulses(tmp_path):
    def pulse(number, tree):
        tree["summary/ip"].values[:] = 1e6 * (np.arange(200) == 7) * (number == 3)
        return tree

    mastprep(*machine(tmp_path / "m", pulse))
    assert api.WindowDataset(tmp_path / "m/cache", "mine").statistics["summary-ip"][0] == pytest.approx(1e6 / 800)


def test_sentinels_are_left_out_and_a_signal_that_is_noise_in_half_the_shots_is_not(tmp_path):
    def spoil(number, tree):
        tree["summary/ip"].values[:] *= 1e5 if number % 2 else 1
        tree["coils"].values[:, 0], tree["coils"].values[:20, 1] = -9999, 9.97e36
        return tree

    mastprep(*machine(tmp_path / "m", spoil))
    data = api.WindowDataset(tmp_path / "m/cache", "mine")
    assert data.statistics["coils"] == pytest.approx((1e9, 1), abs=0.1) and data.statistics["summary-ip"][1] > 1e5
    assert data[:]["inputs"]["coils"][:, :, 0].isnan().all() and data[50]["inputs"]["summary-ip"].isfinite().all()


def test_a_strange_channel_is_dead_and_other_units_fail_the_shot(tmp_path):
    mastprep(*machine(tmp_path / "m", lambda n, tree: relabelled(tree, coil=[*LABELS[:2], "d"]) if n == 6 else tree))
    coils = api.WindowDataset(tmp_path / "m/cache", "mine", "test")[0]["inputs"]["coils"]
    assert coils.isnan().all(dim=0).ravel().tolist() == [False, False, True]

    def in_kiloamperes(number, tree):
        tree["summary/ip"].attrs["units"] = "kA" if number == 3 else "A"
        return tree

    assert "shot 3: summary-ip: it is in kA" in refusal("mastprep", *machine(tmp_path / "k", in_kiloamperes))


def relabelled(tree, **coordinates):
    groups = {node.path: node.to_dataset(inherit=False) for node in tree.subtree}
    return xr.DataTree.from_dict(groups | {"/": groups["/"].assign_coords(coordinates)})


def reorder(number, tree):
    return tree.isel(coil=[2, 0, 1]) if number > 1 else tree


def in_milliseconds(number, tree):
    return relabelled(tree, time=("time", np.arange(200, dtype=np.float32), {"units": "msec"})) if number % 2 else tree


PACKED = {"/summary": {"ip": {"dtype": "int16", "scale_factor": 0.01, "_FillValue": -999}}}
FILLED = {"/summary": {"ip": {"_FillValue": -999.0}}}


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    ("change", "options"),
    [
        (reorder, {}),
        (in_milliseconds, {}),
        *((None, {"suffix": ".zarr", "zarr_format": f, "encoding": e}) for f in (2, 3) for e in (PACKED, FILLED)),
    ],
)
def test_other_ways_of_saving_the_same_shots_give_the_same_windows(tmp_path, change, options):
    def gap(number, tree):
        tree["summary/ip"].values[50] = np.nan
        return tree

    mastprep(*machine(tmp_path / "plain", gap))
    mastprep(*machine(tmp_path / "other", lambda n, tree: (change or (lambda _, t: t))(n, gap(n, tree)), **options))
    plain, other = (api.WindowDataset(tmp_path / name / "cache", "mine", "test")[:] for name in ("plain", "other"))
    for name, values in plain["inputs"].items():
        assert other["inputs"][name].numpy() == pytest.approx(values.numpy(), abs=1e-5, nan_ok=True)


def test_a_server_gives_the_stores_that_the_folder_does(tmp_path, served):
    mastprep(*machine(tmp_path / "m", suffix=".zarr", zarr_format=2))
    options = ("--source", f"{served.url}/m", "--define", tmp_path / "m/catalogue.toml", "--cache", tmp_path / "cache")
    mastprep("fetch", *options)
    assert "Fetched" not in mastprep("build", *options)
    assert contents(tmp_path / "cache") == contents(tmp_path / "m/cache")


def test_an_edit_rebuilds_what_it_changes_and_outdates_its_tuning(tmp_path):
    command = machine(tmp_path / "m")
    mastprep(*command)
    mastprep("tune-dct", "--energy", 0.5, "--cache", tmp_path / "m/cache")
    tokatrain("evaluate", "--model", "mean", "--cache", tmp_path / "m/cache", "--out", tmp_path / "old")
    assert windows_of(tmp_path / "m/cache", "mine", "test").layout.targets["summary-ip"].size < 10
    text = (tmp_path / "m/catalogue.toml").read_text().replace("output_length = 0.01", "output_length = 0.02")
    (tmp_path / "m/catalogue.toml").write_text(text)
    assert "Stores: 3 built" in mastprep(*command)
    assert windows_of(tmp_path / "m/cache", "mine", "test").layout.targets["summary-ip"].size == 20
    tokatrain("evaluate", "--model", "floor", "--cache", tmp_path / "m/cache", "--out", tmp_path / "new")
    assert "task mine or its data changed" in refusal("tokatrain", "report", tmp_path / "old", tmp_path / "new")
    before = Manifest.load(tmp_path / "m/cache").tasks
    os.utime(tmp_path / "m/6.nc")
    mastprep(*command)
    assert [
        split
        for split, path in Manifest.load(tmp_path / "m/cache").tasks["mine"].items()
        if path != before["mine"][split]
    ] == ["test"]


def test_users_names_and_labels_stay_text(tmp_path):
    text = '[signals.values]\narray = "coils"\n' + TASK.replace('"coils"', '"values"').replace(
        '["summary-ip"]', '["summary-ip", "values"]'
    )
    mastprep(*machine(tmp_path / "m", text=text))
    cache, run = ("--cache", tmp_path / "m/cache"), tmp_path / "default"
    mastprep("inspect", "--plot", 1, *cache, "--out", tmp_path / "shot.pdf")
    assert json.loads(mastprep("inspect", "--json", *cache))["level2"] == 0
    options = sets(*BRIEF, "train.weights.values=2", "tasks.mine.train.epochs=1")
    tokatrain("run", "--models", "Scratch,CNN", *options, *cache, "--out", tmp_path)
    tokatrain("sweep", "--model", run / "CNN", "--channels", "values", *cache)
    assert {row["Channel"] for row in read_csv(run / "CNN/task_mine/sensors.csv")} == {"", "'=1+1", *LABELS[1:]}
    tokatrain("report", run)
    assert "<script" not in (run / "report/index.html").read_text()
    assert api.load(run / "CNN").predict(tmp_path / "m/6.nc")["coil"].values.tolist() == LABELS


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"coils"', '"coil_s"', "have no array coil_s"),
        ('"coils"', '"../coils"', "cannot name a signal"),
        ('"coils"', '"summary-ip"', "listed twice"),
        ("tasks.mine", 'tasks."../x"', "cannot name a task"),
        ("input_length = 0.01", "", "input_length: it is missing"),
        ("input_length = 0.01", "input_lenght = 0.01", "did you mean 'input_length'"),
        ("input_length = 0.01", "input_length = 500", "are its times seconds"),
        ("output_length = 0.01", "output_length = 0.0001", "holds no sample of summary-ip"),
        ("outputs", 'actuators = ["summary-ip"]\noutputs', "at the times that it predicts it"),
        ("outputs", "delta = -0.01\noutputs", "at the times that it predicts it"),
        ("[tasks.mine]", '[signals.coils]\narray = "../5.nc"\n[tasks.mine]', "no path inside a shot"),
        ("[tasks.mine]", '[signals.coils]\ntime = "clock"\n[tasks.mine]', "which array holds the times"),
        ("[tasks.mine]", "[signals.coils]\ngrid.r = [0, 1]\n[tasks.mine]", "`grid` must name them"),
        ("[tasks.mine]", "longest = 0.1\n[tasks.mine]", "raise `longest`"),
    ],
)
def test_a_mistake_in_the_file_is_named(tmp_path, old, new, message):
    assert message in refusal("mastprep", *machine(tmp_path / "m", text=TASK.replace(old, new)))


def test_masts_tasks_and_splits_are_not_another_machines(tmp_path):
    command = machine(tmp_path / "m")
    assert "those of Other are: mine" in refusal("mastprep", *command, "--tasks", "1-1")
    assert "splits and outliers are MAST's" in refusal("mastprep", *command, "--split", "official")
    mastprep(*command)
    assert "--set start.run=" in refusal("tokatrain", "run", "--cache", tmp_path / "m/cache", "--out", tmp_path)
    assert "choose from 1, 2" in refusal("mastprep", "inspect", "--plot", 9, "--cache", tmp_path / "m/cache")
