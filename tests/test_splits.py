import hashlib
import threading
from collections import Counter
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest

from helpers import read_csv
from mastprep import published as publishing
from mastprep.dataset import open_dataset
from mastprep.outliers import read_outliers
from mastprep.selection import choose_shots
from mastprep.settings import Settings
from mastprep.splits import random_split, read_split
from tokacore.catalogue import stored_signals
from tokacore.errors import UserError


@pytest.mark.parametrize("seed", range(20))
def test_a_random_split_is_seeded_80_10_10_with_each_shot_once(seed):
    rng = np.random.default_rng(seed)
    shots = rng.choice(30_000, rng.integers(3, 40 if seed % 2 else 4000), replace=False).tolist()
    split = random_split(shots, seed)
    counts = Counter(split.values())
    assert sorted(split) == sorted(shots)
    assert 1 <= counts["val"] == counts["test"] == pytest.approx(len(shots) / 10, abs=0.7)
    assert split == random_split(shots[::-1], seed)
    assert len(shots) < 20 or split != random_split(shots, seed + 1)


@pytest.mark.parametrize(
    "text",
    [
        "shot_id,split\n1,train\n2,val\n3,test\n",
        "\ufeffShot ID;Split\r\n1;Train\r\n;\r\n2; validation\r\n3;TEST\r\n",
        'My split\n\nsplit\tshot_id\tnote\ntrain\t1.0\t"a\n4\ttest"\nval\t2\t\ntest\t3\t\ntest\t3\t\n',
        ",shot_id,train,val,test\n0,1,True,False,False\n1,2,False,True,False\n2,3,False,False,True\n",
    ],
)
def test_split_files_read_alike_however_they_were_saved(tmp_path, text):
    (tmp_path / "split.csv").write_text(text)
    assert read_split(tmp_path / "split.csv") == {1: "train", 2: "val", 3: "test"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("shot_id,split\n1,train\n1,test\n", "line 3: shot 1 is in two splits"),
        ("shot_id,train,val,test\n1,True,False,True\n", "both train and test"),
        ("shot_id,split\n1,tset\n", "'tset' is no split"),
        ("shot_id;split\n30.000;test\n", "not a shot number"),
        ("shot,fold\n1,train\n", "needs the columns"),
    ],
)
def test_an_ambiguous_split_file_is_refused(tmp_path, text, message):
    (tmp_path / "split.csv").write_text(text)
    with pytest.raises(UserError, match=message):
        read_split(tmp_path / "split.csv")


def test_shots_are_chosen_by_count_list_range_or_file(tmp_path):
    split = random_split(list(range(20_000, 21_000)), 0)
    assert Counter(choose_shots(split, "50").values()) == {"train": 40, "val": 5, "test": 5}
    assert Counter(choose_shots(split, "3").values()) == {"train": 1, "val": 1, "test": 1}
    assert choose_shots(split, "5000") == choose_shots(split, ",".join(map(str, split))) == split
    assert sorted(choose_shots(split, "20001-20003,20500")) == [20001, 20002, 20003, 20500]
    assert len(choose_shots(small := random_split(list(range(100)), 0), "50")) == 50
    assert list(choose_shots(small, "50,")) == [50]


@pytest.mark.parametrize(
    "text",
    [
        "20007\n\n20009  # disrupts\n",
        "shot_id\n20007\n20009  # disrupts\n",
        "\ufeffNote;Shot Number\r\n5 MW;20007\r\n;\r\nsee 20008;20009.0\r\n",
        ',SHOT\n0,"20007"\n1,"20009"\n',
        "[20007, 20009]",
    ],
)
def test_shot_files_read_alike_however_they_were_saved(tmp_path, text):
    (tmp_path / "shots.csv").write_text(text)
    assert list(choose_shots(dict.fromkeys(range(20_000, 20_010), "train"), str(tmp_path / "shots.csv"))) == [
        20007,
        20009,
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("20007\nlast\n", "line 2: 'last' is not a shot"),
        ("shot\n20,007\n", "one shot a line"),
        ("\n", "leaves no shot"),
    ],
)
def test_an_ambiguous_shot_file_is_refused(tmp_path, text, message):
    (tmp_path / "shots.csv").write_text(text)
    with pytest.raises(UserError, match=message):
        choose_shots({20007: "train"}, str(tmp_path / "shots.csv"))


def test_an_outlier_list_loses_no_repeated_shot(tmp_path):
    (tmp_path / "list.yaml").write_text("7:\n- summary-ip\n'8': summary-ip\n7: [equilibrium-q95]\n9: []\n")
    assert read_outliers(tmp_path / "list.yaml", stored_signals()) == {"summary-ip": {7, 8}, "equilibrium-q95": {7}}


def opened(settings, cache):
    with open_dataset(settings, cache) as dataset:
        return dataset


@pytest.fixture
def official(data, tmp_path):
    """An empty folder for each of the archive's shots, and stand-ins for the published files."""
    rows, files = read_csv(data / "splits.csv"), tmp_path / "files"
    for row in rows:
        (tmp_path / f"shots/{row['shot_id']}.zarr").mkdir(parents=True)
    flags = [[row["shot_id"], *(str(row["revised"] == split) for split in ("train", "val", "test"))] for row in rows]
    texts = {
        publishing.published().splits["official"].path: "\n".join(["shot_id,train,val,test", *map(",".join, flags)]),
        publishing.published().outliers["official"].path: "21719: [summary-ip, unused-signal]",
    }
    for path, text in texts.items():
        (files / path).parent.mkdir(parents=True)
        (files / path).write_text(text)
    return rows, files


@pytest.mark.parametrize(("protocol", "outlier"), [("revised", "summary-ip"), ("paper", "equilibrium-beta_pol")])
def test_the_official_split_and_outliers_follow_the_protocol(official, tmp_path, protocol, outlier):
    rows, files = official
    settings = Settings(source=str(tmp_path / "shots"), protocol=protocol, benchmark_files=str(files))
    dataset = opened(settings, tmp_path / "cache")
    found = {entry.id: split for split, entries in dataset.shots.items() for entry in entries}
    assert found == {int(row["shot_id"]): row[protocol] for row in rows if row[protocol] != "excluded"}
    assert outlier in dataset.reader.outliers
    assert dataset.caveats == ()
    subset = opened(settings.model_copy(update={"shots": "50"}), tmp_path / "cache")
    assert 21719 in [entry.id for entry in subset.shots["train"]]
    assert subset.caveats == (f"a subset (50 of {len(found):,} shots)",)
    (tmp_path / "shots/21719.zarr").rmdir()
    assert "another archive" in opened(settings, tmp_path / "cache").caveats


def test_published_files_are_checked_and_downloaded_once(official, tmp_path, monkeypatch):
    _, files = official
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=files))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    served = publishing.published().model_copy(update={"files": f"http://127.0.0.1:{server.server_port}/"})
    monkeypatch.setattr(publishing, "published", lambda: served)
    file = served.splits["official"]
    with pytest.raises(UserError, match="its digest is not the published one"):
        publishing.obtain(file, None, tmp_path / "cache")
    file = file.model_copy(update={"sha256": hashlib.sha256((files / file.path).read_bytes()).hexdigest()})
    first = publishing.obtain(file, None, tmp_path / "cache")
    server.shutdown()
    server.server_close()
    assert publishing.obtain(file, None, tmp_path / "cache") == first
    with pytest.raises(UserError, match="--benchmark-files DIR, or pass --split random"):
        publishing.obtain(file, None, tmp_path / "another cache")
