"""The same shots as tars, as level2 in Zarr and netCDF, and under the temporal split."""

import os
import shutil
import tarfile

import numpy as np
import pytest
import xarray as xr

from helpers import build, contents, digests, mastprep, refusal, tokatrain, windows_of
from tokacore.catalogue import stored_signals

TASKS = "2-1,3-1,4-3"
TURNS = xr.DataArray([12, 12, 8, 8, 8, 8, 23, 23, 23, 23], dims="current_channel")


def pack(few, folder):
    """As the bulk download is."""
    folder.mkdir(parents=True)
    for number, shots in enumerate(["13", "24"]):
        with tarfile.open(folder / f"batch_{number:05}.tar", "w") as tar:
            for shot in shots:
                zipped = shutil.make_archive(few.parent / f"{shot}.zarr", "zip", few, f"{shot}.zarr")
                tar.add(zipped, f"./{shot}.zarr.zip")


def test_tars_are_read_in_place_and_may_be_moved(few, tmp_path):
    build(few, tmp_path / "clean")
    pack(few, tmp_path / "bulk/data")
    before = digests(tmp_path / "bulk")
    build(tmp_path / "bulk", tmp_path / "c", "1-2", "--split", few / "split.csv")
    assert contents(tmp_path / "c") == contents(tmp_path / "clean")
    assert digests(tmp_path / "bulk") == before and not (tmp_path / "c/mirror").exists()
    shutil.copytree(tmp_path / "bulk/data", tmp_path / "moved", copy_function=shutil.copyfile)
    assert "Stores: 0 built" in build(tmp_path / "moved", tmp_path / "c", "1-2", "--split", few / "split.csv")
    assert "2 train" in build(tmp_path / "moved/batch_00001.tar", tmp_path / "one", "1-2", "--split", "random")


@pytest.mark.parametrize("between_shots", [False, True])
def test_a_tar_that_was_cut_short_is_refused(few, tmp_path, between_shots):
    pack(few, tmp_path / "bulk")
    with tarfile.open(path := tmp_path / "bulk/batch_00001.tar") as tar:
        end = tar.getmembers()[1].offset
    os.truncate(path, end if between_shots else end + 9999)
    error = refusal("mastprep", "build", "--source", path.parent, "--split", "random", "--cache", tmp_path / "c")
    assert "batch_00001.tar is cut short" in error


def more(array, dim, labels, extra):
    """With level2's labels, and its further channels last."""
    junk = xr.ones_like(array.isel({dim: [0] * len(extra)})).fillna(1)
    return xr.concat([array, junk], dim).assign_coords({dim: np.array([*map(str, labels), *extra], object)})


def to_level2(path):
    """From FAIR-MAST's description of the two layouts, and not from the product's table."""
    groups = {
        name: node.to_dataset().drop_encoding()
        for name, node in xr.open_datatree(path, engine="zarr").load().children.items()
    }
    pf, magnetics = groups["pf_active"], {}
    feeds = [label.removeprefix("AMC_").removesuffix(" CURRENT") for label in pf.current_channel.values]
    currents = more(pf.coil_current * TURNS, "current_channel", feeds, ["P6L", "P6U", "SOL"]).roll(
        current_channel=1, roll_coords=True
    )
    currents.values[0] = 2 * pf.solenoid_current.values
    voltages = more(pf.coil_voltage, "voltage_channel", pf.voltage_channel.values, ["XPC_FA DRIVE"])
    pf = xr.Dataset({"coil_current": currents, "coil_voltage": voltages})
    count = 5 * pf.sizes["time"] - 4  # five times as fast
    groups["pf_active"] = pf.isel(time=np.arange(count) // 5).assign_coords(
        time=pf.time.values[0] + 5e-5 * np.arange(count)
    )
    for name, array in groups["magnetics"].data_vars.items():
        labels = [label.removeprefix("AMB_").removeprefix("FL/") for label in array[array.dims[0]].values]
        labels = labels if name == "flux_loop_flux" else [label.rsplit("/", 1)[-1] for label in labels]
        magnetics[name] = more(array, array.dims[0], labels, [labels[0][:3] + "19"] * ("_ob" in name))
    groups["magnetics"] = xr.Dataset(magnetics)
    groups["equilibrium"] = (
        groups["equilibrium"].rename(beta_normal="beta_tor_normal").assign_coords(n_x_points_r=["XPOINT1", "XPOINT2"])
    )
    if thomson := groups.get("thomson_scattering"):
        wider = thomson.reindex(major_radius=[0.29, *thomson.major_radius.values], fill_value=1.0)
        groups["thomson_scattering"] = wider.transpose("time", ...)
    return xr.DataTree.from_dict({"/": xr.Dataset(attrs={"synthetic": 1}), **groups})


WRITERS = {
    "zarr3": lambda tree, path: tree.to_zarr(path.with_suffix(".zarr"), zarr_format=3),
    "zarr2": lambda tree, path: tree.to_zarr(path.with_suffix(".zarr"), zarr_format=2),
    "netcdf": lambda tree, path: tree.to_netcdf(path.with_suffix(".nc"), engine="h5netcdf"),
}
pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata", "ignore:The data type")


@pytest.mark.parametrize("form", WRITERS)
def test_level2_gives_the_stores_that_v1_does_from_disk_or_a_server(few, tmp_path, served, form):
    (other := tmp_path / "any-name").mkdir()
    shutil.copy(few / "split.csv", other)
    for shot in "14":
        WRITERS[form](to_level2(few / f"{shot}.zarr"), other / shot)
    for name, source in {"v1": few, "disk": other, "server": f"{served.url}/any-name"}.items():
        assert ("(level2)" in build(source, tmp_path / name, TASKS, "--shots", "1,4")) == (name != "v1")
    assert contents(tmp_path / "server") == contents(tmp_path / "disk")
    assert max(served.delivered().values()) == 1
    assert (
        len([key for key in served.delivered() if "/4." in key and "/c" not in key and key[-1] not in "0123456789"])
        == 1
    )
    for path in (tmp_path / "v1").glob("stores/*/*.zarr"):
        (twin,) = (tmp_path / "disk/stores" / path.parent.name).glob(f"{path.stem[:-16]}*")
        xr.testing.assert_allclose(xr.open_zarr(twin), xr.open_zarr(path), rtol=2e-3, atol=1e-5)
    assert "level2 data" in tokatrain(
        "evaluate", "--model", "mean", "--cache", tmp_path / "disk", "--out", tmp_path / "m"
    )


def test_a_level2_shot_that_was_rewritten_is_not_mixed_with_its_old_copy(few, tmp_path, served):
    (other := tmp_path / "level2").mkdir()
    shutil.copy(few / "split.csv", other)
    WRITERS["zarr3"](to_level2(few / "1.zarr"), other / "1")
    build(f"{served.url}/level2", tmp_path / "c", "1-2", "--shots", "1,")
    shutil.rmtree(other / "1.zarr")
    WRITERS["zarr3"](to_level2(few / "2.zarr"), other / "1")
    assert "rewritten at the source" in refusal("mastprep", "build", "--tasks", "1-3", "--cache", tmp_path / "c")
    mastprep("build", "--tasks", "1-2,1-3", "--cache", tmp_path / "c")
    mastprep("clean", "--yes", "--cache", tmp_path / "c")
    build(other, tmp_path / "new", "1-2,1-3", "--shots", "1,")
    assert contents(tmp_path / "c") == contents(tmp_path / "new")


def test_a_changed_zarr3_chunk_is_noticed_on_disk(few, tmp_path):
    tree = to_level2(few / "1.zarr")
    shutil.rmtree(few / "1.zarr")
    WRITERS["zarr3"](tree, few / "1")
    build(few, tmp_path / "c")
    (few / "1.zarr/magnetics/flux_loop_flux/c/0/0").unlink()
    assert "Stores: 0 built" not in build(few, tmp_path / "c")


def test_a_damaged_netcdf_copy_is_found_and_fetched_again(few, tmp_path, served):
    WRITERS["netcdf"](to_level2(few / "1.zarr"), few / "1")
    shutil.rmtree(few / "1.zarr")
    mastprep("fetch", "--source", f"{served.url}/few", "--shots", "1,", "--cache", tmp_path / "c")
    (copy,) = tmp_path.glob("c/mirror/*/1.nc")
    data = bytearray(copy.read_bytes())
    data[len(data) // 2] ^= 1
    copy.write_bytes(data)
    assert "verify --repair" in refusal("mastprep", "build", "--tasks", "1-2", "--cache", tmp_path / "c")
    assert "1.nc" in mastprep("verify", "--repair", "--cache", tmp_path / "c")
    mastprep("build", "--tasks", "1-2", "--cache", tmp_path / "c")
    assert copy.read_bytes() == (few / "1.nc").read_bytes()


def test_an_array_that_lost_its_metadata_is_not_taken_for_absent(few, tmp_path):
    (few / "2.zarr/summary/ip/.zarray").unlink()
    error = refusal("mastprep", "build", "--tasks", "1-2", "--source", few, "--cache", tmp_path / "c")
    assert "shot 2: summary/ip/.zarray is missing" in error


def test_a_file_of_shots_need_not_last(few, tmp_path):
    (tmp_path / "shots.txt").write_text("2\n")
    build(few, tmp_path / "c", "1-2", "--shots", tmp_path / "shots.txt")
    (tmp_path / "shots.txt").unlink()
    assert "1 train, 0 val" in build(few, tmp_path / "c", "1-3")


def test_v1_in_another_format_is_not_taken_for_level2(few, tmp_path):
    (other := tmp_path / "other").mkdir()
    shutil.copy(few / "split.csv", other)
    WRITERS["zarr3"](
        xr.open_datatree(few / "1.zarr", engine="zarr").map_over_datasets(xr.Dataset.drop_encoding), other / "1"
    )
    for name, source in {"v1": few, "c": other}.items():
        assert "level2" not in build(source, tmp_path / name, "2-1", "--shots", "1,").replace(str(tmp_path), "")
    assert contents(tmp_path / "c") == contents(tmp_path / "v1")


def test_a_mixture_of_the_two_layouts_is_refused(few, tmp_path):
    tree = to_level2(few / "1.zarr")
    tree["equilibrium"] = tree["equilibrium"].to_dataset().rename(beta_tor_normal="beta_normal")
    tree.to_zarr(few / "1.zarr", mode="w", zarr_format=2)
    error = refusal("mastprep", "build", "--tasks", "2-1", "--source", few, "--cache", tmp_path / "c")
    assert "shot 1: pf_active-coil_current: its labels are like level2's" in error


def test_the_temporal_split_has_its_own_shots_outliers_and_statistics(few, tmp_path):
    flags = {1: "False,False,True", 2: "False,True,False", 3: "True,False,False", 4: "True,False,False"}
    rows = "".join(f"{shot},M{shot},{text}\n" for shot, text in flags.items())
    (tmp_path / "TokaMark_temporal_data_splits.csv").write_text(f"shot_id,campaign,train,val,test\n{rows}")
    (tmp_path / "temporal_split_outlier_metadata.yaml").write_text("2: [summary-ip]\n")
    mastprep(
        "build",
        "--tasks",
        "1-2",
        "--source",
        few,
        "--split",
        "temporal",
        "--benchmark-files",
        tmp_path,
        "--cache",
        tmp_path / "c",
    )
    mean, std = stored_signals()["summary-ip"].stats["revised_temporal"]
    test, val = (windows_of(tmp_path / "c", "1-2", split) for split in ("test", "val"))
    recorded = xr.open_zarr(few / "1.zarr", group="summary").ip.values
    first = test.slices("input", "summary-ip", np.array([90])).start[0]
    stored = test.values("input", "summary-ip", np.array([90])).ravel()
    np.testing.assert_allclose(stored, (recorded[first : first + 20] - mean) / std, atol=1e-6)
    assert val.values("input", "summary-ip", np.arange(len(val))).isnan().all()
