"""Faults of the archive, and others: each has a defined result, or a message that names the shot and the signal."""

import json
import shutil
import zipfile
import zlib

import numcodecs
import numpy as np
import pytest
import xarray as xr

from helpers import BRIEF, build, contents, edit_shot, mastprep, nrmse, refusal, sets, tokatrain, windows_of
from mastprep.dataset import Reader
from mastprep.sources.base import Entry, FaultyShot
from mastprep.sources.local import Files
from mastprep.synth.archive import make_shot
from tokacore.cache import Manifest
from tokacore.catalogue import protocols, signals
from tokacore.store import Store

SIGNALS = signals(protocols()["revised"])
IP, LOOPS, PSI, TE = "summary-ip", "magnetics-flux_loop_flux", "equilibrium-psi", "thomson_scattering-t_e"
SXR, BOUNDARY, X_POINT = "soft_x_rays-horizontal_cam_lower", "equilibrium-lcfs_r", "equilibrium-x_point_r"


@pytest.fixture(scope="module")
def groups():
    """A shot that has every signal, without the largest arrays."""
    trees = (make_shot(number, 0) for number in range(100))
    tree = next(tree for tree in trees if all(name.replace("-", "/", 1) in dict_of(tree) for name in SIGNALS))
    found = {name: node.to_dataset() for name, node in tree.children.items()}
    return found | {"magnetics": found["magnetics"][["flux_loop_flux"]]}


def dict_of(tree):
    return {f"{group}/{name}" for group, node in tree.children.items() for name in node.variables}


@pytest.fixture
def read(groups, tmp_path):
    """A signal's timeline, after a change to its group or to the files of shot 7."""

    def timeline(name, change=lambda ds: ds, damage=lambda shot: None, **encoding):
        group, shot = name.split("-")[0], tmp_path / "7.zarr"
        dataset = change(groups[group].copy(deep=True))
        for variable in dataset.data_vars.values() if encoding else ():
            variable.encoding = encoding
        xr.DataTree.from_dict({} if dataset is None else {group: dataset}).to_zarr(shot, mode="w", zarr_format=2)
        damage(shot)
        return Reader(Files(tmp_path), SIGNALS, {}).read(Entry(7, "7.zarr"), [name])[0][name]

    return timeline


def put(array, index, value):
    def change(ds):
        values = ds[array].values.copy()
        values[index] = value
        return ds.assign({array: (ds[array].dims, values)})

    return change


def padded(ds, dim, labels):
    """With more channels or samples at the end, all NaN."""
    return ds.drop_vars(dim).pad({dim: (0, len(labels))}).assign_coords({dim: [*ds[dim].values, *labels]})


def metadata(array, **changes):
    def damage(shot):
        path = shot / array / ".zarray"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    return damage


SAME = {
    "transposed axes": (PSI, lambda ds: ds.transpose("time", "major_radius", ...)),
    "a shot axis": (PSI, lambda ds: ds.expand_dims("shot_id")),
    "permuted channels": (LOOPS, lambda ds: ds.roll(flux_loop_channel=4, roll_coords=True)),
    "labels in another case": (
        LOOPS,
        lambda ds: ds.isel(flux_loop_channel=slice(None, None, -1)).pipe(
            lambda ds: ds.assign_coords(flux_loop_channel=ds.flux_loop_channel.str.lower())
        ),
    ),
    "no labels": (LOOPS, lambda ds: ds.drop_vars("flux_loop_channel")),
    "a padded channel axis": (LOOPS, lambda ds: padded(ds, "flux_loop_channel", ["nan", "AMB_FL/CC03"])),
    "a padded time axis": (IP, lambda ds: padded(ds, "time", [np.nan] * 3)),
    "repeated times": (IP, lambda ds: ds.isel(time=np.sort([*range(ds.sizes["time"]), 0, 50, 50]))),
    "reversed times": (IP, lambda ds: ds.isel(time=slice(None, None, -1))),
    "a padded boundary": (BOUNDARY, lambda ds: ds.pad(n_boundary_coords=(0, 9))),
}


@pytest.mark.parametrize("case", SAME)
def test_where_the_meaning_is_clear_the_result_is_the_clean_one(read, case):
    name, change = SAME[case]
    clean, odd = read(name), read(name, change)
    assert clean.measured.any()
    np.testing.assert_array_equal(odd.values, clean.values)
    np.testing.assert_array_equal(odd.time, clean.time)


@pytest.mark.parametrize("codec", [None, "zlib", "gzip", "zstd", "lz4"])
def test_other_compressors_read_alike(read, codec):
    np.testing.assert_array_equal(
        read(IP, compressors=codec and [numcodecs.get_codec({"id": codec})]).values, read(IP).values
    )


@pytest.mark.parametrize("name", ["gas_injection-total_injected", "thomson_scattering-n_e", SXR])
def test_float32_reads_alike_though_its_squares_would_overflow(read, name):
    np.testing.assert_allclose(read(name, dtype="float32").values, read(name).values, atol=1e-4)


def test_soft_x_rays_at_500_khz_are_held_down_to_50(read):
    def faster(ds):
        time = ds.time.values[0] + 2e-6 * np.arange(30_000)
        return ds.isel(time=np.arange(30_000) // 10).assign_coords(time=time)

    np.testing.assert_array_equal(read(SXR, faster).values, read(SXR).values[..., :3000])


ABSENT = {
    "no array": lambda ds: ds.drop_vars("ip"),
    "no group": lambda ds: None,
    "no sample": lambda ds: ds.isel(time=slice(0)),
    "only NaN": put("ip", ..., np.nan),
}


@pytest.mark.parametrize("case", ABSENT)
def test_what_has_no_value_is_absent(read, case):
    assert not read(IP, ABSENT[case]).measured.any()


GAPS = {  # the signal, the change, what becomes unmeasured in (H, T), and whether that is counted as absurd
    "a dead channel": (LOOPS, put("flux_loop_flux", 3, np.nan), np.s_[3], False),
    "a missing channel": (LOOPS, lambda ds: ds.drop_isel(flux_loop_channel=3), np.s_[3], False),
    "a failed slice with a finite flux map": (PSI, put("ip_rating", 30, 0), np.s_[:, 30], False),
    "scattered Thomson values": (TE, put("t_e", np.s_[::3, ::2], np.nan), np.s_[::3, ::2], False),
    "a late start": (SXR, put("horizontal_cam_lower", np.s_[:, :9000], np.nan), np.s_[:, :9000], False),
    "the X-point sentinel": (X_POINT, put("x_point_r", np.s_[0, 30:40], -9.99), np.s_[0, 30:40], False),
    "an unknown time": (IP, put("time", 500, np.nan), np.s_[:, 500], False),
    "a channel near 1e26": (SXR, put("horizontal_cam_lower", 2, 1e26), np.s_[2], True),
    "infinities": (IP, put("ip", [5, 6], [np.inf, -np.inf]), np.s_[:, 5:7], True),
}


@pytest.mark.parametrize("case", GAPS)
def test_a_gap_is_unmeasured_and_spoils_nothing_else(read, case):
    name, change, gap, absurd = GAPS[case]
    expected, odd = read(name).values, read(name, change)
    view = np.moveaxis(expected, 1, -1)[gap]
    assert np.isfinite(view).any()
    view[...] = np.nan
    np.testing.assert_array_equal(odd.values, expected)
    assert odd.absurd == view.size * absurd


def test_a_missing_chunk_is_unmeasured_and_counted(read):
    odd = read(IP, damage=lambda shot: (shot / "summary/ip/1").unlink(), chunks=(500,))
    assert np.flatnonzero(~odd.measured).tolist() == list(range(500, 1000)) and odd.absent_chunks == 1


@pytest.mark.parametrize(
    ("name", "change", "value"),
    [
        (SXR, put("horizontal_cam_lower", ..., 5.0), 5.0),
        (IP, put("ip", ..., -8e5), -8e5),
        (IP, lambda ds: ds.isel(time=[9]) * 0, 0),
    ],
    ids=["stuck at a rail", "negative current", "one sample"],
)
def test_a_plausible_value_is_kept_as_it_is(read, name, change, value):
    odd = read(name, change)
    assert odd.values.size
    np.testing.assert_allclose(odd.values, (value - SIGNALS[name].mean) / SIGNALS[name].std, rtol=1e-6)


def _chunk(data, **changes):
    return lambda shot: (metadata("summary/ip", **changes)(shot), (shot / "summary/ip/0").write_bytes(data))


FAULTS = {
    "chunk summary/time/0 is missing": {"damage": lambda shot: (shot / "summary/time/0").unlink()},
    "its time axis summary/time is missing": {"change": lambda ds: ds.drop_vars("time")},
    "chunk summary/ip/0 is corrupt": {"damage": _chunk(b"x" * 99)},
    "values, and the metadata says 5,000": {"damage": metadata("summary/ip", chunks=[5000])},
    "has 100 samples for": {"damage": metadata("summary/ip", shape=[100])},
    "has dimensions ['x', 'time']": {"change": lambda ds: ds.expand_dims(x=2)},
    "are they seconds": {"change": lambda ds: ds.assign_coords(time=ds.time * 1000)},
    "past the limit; are they": {"change": lambda ds: ds.assign_coords(time=ds.time + 1.7e9)},
    "claims shape [1000000000000]": {"damage": metadata("summary/ip", shape=[10**12])},
    "claims shape [100000000000]": {"damage": metadata("summary/ip", chunks=[10**11])},
    "claims 1,000,000 chunks": {"damage": metadata("summary/ip", shape=[10**6], chunks=[1])},
    "uses the codec pickle": {"damage": metadata("summary/ip", compressor={"id": "pickle"})},
    "corrupt (it is larger than the metadata says)": {"damage": _chunk(numcodecs.Blosc().encode(bytes(10**7)))},
    "(it is larger than the metadata": {
        "damage": _chunk(numcodecs.Zstd().encode(bytes(10**7)), compressor={"id": "zstd"})
    },
    "or larger than the metadata says": {"damage": _chunk(zlib.compress(bytes(10**7)), compressor={"id": "zlib"})},
    "summary/ip/.zarray is corrupt": {"damage": lambda shot: (shot / "summary/ip/.zarray").write_text("{")},
}


@pytest.mark.parametrize("message", FAULTS)
def test_otherwise_the_shot_and_the_signal_are_named(read, message):
    with pytest.raises(FaultyShot, match=r"shot 7: .*summary[-/]ip") as error:
        read(IP, **FAULTS[message])
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda ds: put("flux_loop_channel", 0, "odd")(ds).roll(flux_loop_channel=1, roll_coords=True), "odd is not"),
        (lambda ds: ds.isel(flux_loop_channel=[0, *range(14)]).fillna(0), "the same label"),
        (lambda ds: ds.isel(flux_loop_channel=slice(9)).drop_vars("flux_loop_channel"), "9 channels for 15"),
    ],
)
def test_channels_that_cannot_be_placed_are_refused(read, change, message):
    with pytest.raises(FaultyShot, match=f"shot 7: {LOOPS}: .*{message}"):
        read(LOOPS, change)


def test_a_zip_without_its_groups_reads_alike_and_one_that_would_explode_is_refused(few, tmp_path):
    build(few, tmp_path / "clean")
    for marker in (few / "4.zarr").rglob(".zgroup"):
        marker.unlink()
    shutil.make_archive(few / "4.zarr", "zip", few, "4.zarr")
    shutil.rmtree(few / "4.zarr")
    build(few, tmp_path / "odd")
    assert contents(tmp_path / "odd") == contents(tmp_path / "clean")
    with zipfile.ZipFile(few / "4.zarr.zip", "a") as archive:
        archive.getinfo("4.zarr/summary/ip/0").file_size = 10**11
        archive.writestr("note", "")  # so that the directory is written again
    error = refusal("mastprep", "build", "--tasks", "1-2", "--cache", tmp_path / "odd")
    assert "shot 4: summary/ip/0 would expand to 100,000,000,000 bytes" in error


def test_a_corrupt_shot_can_be_left_out_at_no_cost_and_that_is_recorded(few, tmp_path):
    (few / "2.zarr/summary/ip/0").write_bytes(b"x" * 99)
    error = refusal("mastprep", "build", "--tasks", "1-2", "--source", few, "--cache", tmp_path / "c")
    assert "shot 2: summary-ip: chunk summary/ip/0 is corrupt" in error and "--leave-out 2" in error
    assert "lacks built tasks" in refusal("tokatrain", "evaluate", "--model", "mean", "--cache", tmp_path / "c")
    text = build(few, tmp_path / "c", "1-2", "--leave-out", tmp_path / "c/failed-shots.txt")
    assert "1 train, 1 val" in text and "Left out: 2." in text and "(0B read" in text
    assert Store(tmp_path / "c" / Manifest.load(tmp_path / "c").tasks["1-2"]["train"]).attributes["left_out"] == [2]
    assert "Stores: 0 built" in build(few, tmp_path / "c") and not (tmp_path / "c/parts").exists()
    assert "shot 2 left out" in tokatrain(
        "evaluate", "--model", "mean", "--cache", tmp_path / "c", "--out", tmp_path / "m"
    )
    build(few, tmp_path / "without", "1-2", "--shots", "1,3,4")
    assert contents(tmp_path / "c") == contents(tmp_path / "without")


def test_degenerate_signals_go_through_tuning_and_training_to_finite_scores(few, tmp_path):
    for shot in "1234":
        edit_shot(
            few / f"{shot}.zarr", "summary", lambda ds: put("ip", ..., -8e5)(ds).drop_vars("power_nbi", errors="ignore")
        )
    edit_shot(few / "1.zarr", "pf_active", lambda ds: ds.isel(time=[700]))
    edit_shot(few / "2.zarr", "pf_active", lambda ds: ds.isel(time=slice(0)))
    edit_shot(few / "4.zarr", "magnetics", put("flux_loop_flux", np.s_[2, ::7], np.inf))
    build(few, tmp_path, "2-2")
    mastprep("tune-dct", "--cache", tmp_path)
    data = windows_of(tmp_path, "2-2", "test")
    (beams,) = [stream.slots for stream in data.layout.streams if stream.name == "summary-power_nbi"]
    assert not data.inputs(np.arange(len(data))).mask[:, beams].any()  # an absent actuator is unknown, not zero
    tokatrain("run", *sets(*BRIEF), "--models", "Scratch,CNN", "--cache", tmp_path, "--out", tmp_path / "runs")
    assert all(np.isfinite(nrmse(tmp_path / "runs/default" / model)["task_2-2"]) for model in ("Scratch", "CNN"))
