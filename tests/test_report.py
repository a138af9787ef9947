"""The papers' tables, from made-up scores whose answers can be worked out by hand."""

import numpy as np
import pytest
from scipy import stats

from helpers import read_csv, refusal, tokatrain
from tokacore.codecs import DCT3D
from tokacore.tasks import select, tasks
from tokatrain.report.sheet import Line, Sheet
from tokatrain.report.tables import write_tables
from tokatrain.results import Listing, Origin, Scores, task_folder, write_task

TASKS = select("group1,group2,group3,group4")
SPREAD = np.random.default_rng(0).lognormal(-1.5, 0.5, 200)


def scored(folder, by_shot, names=("1-3",), protocol="paper", dataset="d", model=None, first=0):
    """NRMSE is `by_shot` for every signal, and NMAE half of it."""
    origin = Origin(model=model or folder.name, dataset=dataset, store="s", protocol=protocol, caveats=())
    for name in names:
        signals, shots = tasks()[name].outputs, first + np.arange(len(by_shot))
        windows = np.array(by_shot)[:, None, None] * np.ones((len(signals), 1)) * [1, 0.5, 1, 1, 0]
        codecs = dict.fromkeys(signals, DCT3D(shape=(65, 65, 1), box=(32, 16, 1)))
        scores = Scores(signals, shots, shots, windows, [[(0.0, 0.1)]] * len(signals))
        write_task(task_folder(folder, name), scores, origin, codecs, windows=False)
    Listing.extend(folder.parent, [folder.name] * (folder.name not in ("mean", "floor")))


def cells(path, *keys, metric="NRMSE"):
    return {row["Task"]: [float(row[key]) for key in keys] for row in read_csv(path) if row["metric"] == metric}


def test_intervals_agree_with_scipys_and_differences_are_paired(tmp_path):
    scored(tmp_path / "FT-Base", SPREAD)
    scored(tmp_path / "CNN", SPREAD + 0.01)
    tokatrain("report", tmp_path)
    expected = stats.bootstrap((SPREAD,), np.mean, method="percentile", random_state=1).confidence_interval
    keys = ("FT-Base", "FT-Base low", "FT-Base high")
    assert cells(tmp_path / "report/table2.csv", *keys)["1-3"] == pytest.approx([SPREAD.mean(), *expected], abs=0.002)
    assert cells(tmp_path / "report/table2.csv", "FT-Base", metric="NMAE")["1-3"] == pytest.approx([SPREAD.mean() / 2])
    keys = ("FT-Base - CNN", "FT-Base - CNN low", "FT-Base - CNN high")
    assert cells(tmp_path / "report/differences.csv", *keys)["1-3"] == pytest.approx([-0.01] * 3)


def test_a_group_is_the_mean_of_its_tasks_and_resamples_their_shots_together(tmp_path):
    scored(tmp_path / "CNN", SPREAD, ["1-1", "1-2", "1-3", "2-1"])
    scored(tmp_path / "CNN", [1.0], ["2-2"], first=7)
    tokatrain("report", tmp_path)
    rows = {row["Task"]: row for row in read_csv(tmp_path / "report/table2.csv") if row["metric"] == "NRMSE"}
    assert list(rows) == ["1-1", "1-2", "1-3", "Group 1", "2-1", "2-2", "All 5"]
    assert float(rows["Group 1"]["CNN low"]) == pytest.approx(float(rows["1-1"]["CNN low"]))
    assert float(rows["All 5"]["CNN"]) == pytest.approx((4 * SPREAD.mean() + 1) / 5)
    assert rows["2-2"]["CNN low"] == ""  # one shot gives no interval


@pytest.mark.parametrize(("protocol", "overall"), [("paper", [0.3048, 0.2491]), ("revised", [0.2752, 0.212])])
def test_the_published_figures_are_those_of_the_protocol(tmp_path, protocol, overall):
    scored(tmp_path / "CNN", [0.3, 0.4], TASKS, protocol)
    write_tables([tmp_path], tmp_path / "report")
    found = cells(tmp_path / "report/table2.csv", "CNN published", "FT-Base published")
    assert found["All 14"] == pytest.approx(overall, abs=6e-4)


def test_published_signals_average_to_their_tasks(tmp_path):
    scored(tmp_path / "CNN", [0.3])
    sheet = Sheet.load([tmp_path])
    for model in ("CNN", "FT-Base", "FT-Tiny", "Scratch"):
        for name in TASKS:
            scores = [sheet.published_score(model, Line("", (name,), signal)) for signal in tasks()[name].outputs]
            assert np.mean(scores) == pytest.approx(sheet.published_score(model, Line("", (name,))), abs=2e-4)


def test_table_a1_has_each_signals_codec_and_every_format_is_written(tmp_path, monkeypatch):
    run = tmp_path / "runs/mine"
    for model, score in {"FT-Base": 0.2, "CNN": 0.3, "mean": 1.0, "floor": 0.1}.items():
        scored(run / model, [score, score])
    monkeypatch.chdir(tmp_path)
    assert "**0.2000** (0.2000, 0.2000)" in tokatrain("report", "--pdf")
    row = read_csv(run / "report/tableA1.csv")[0]
    assert [row[key] for key in ("Signal", "Kept", "K", "Compression")] == ["equilibrium-psi", "32x16x1", "512", "8.25"]
    assert [float(row[key]) for key in ("Explained variance", "CNN published")] == pytest.approx([0.99, 0.2552])
    assert r"\textbf{0.2000}" in (run / "report/table2.tex").read_text()
    assert (run / "report/figures/figure2.png").read_bytes().startswith(b"\x89PNG")
    assert (run / "report/figures/figure2.pdf").read_bytes().startswith(b"%PDF")


def test_runs_are_compared_only_on_the_same_shots_and_their_names_stay_text(tmp_path):
    odd = tmp_path / "=1+1|$x_&"
    scored(tmp_path / "a/CNN", [0.3, 0.4])
    scored(odd / "CNN", [0.5, 0.6])
    scored(tmp_path / "c/CNN", [0.5, 0.6], dataset="other")
    tokatrain("report", tmp_path / "a", odd)
    assert cells(tmp_path / "report/differences.csv", "CNN - CNN (_1+1__x__)")["1-3"] == pytest.approx([-0.2])
    assert r"CNN (\_1+1\_\_x\_\_)" in (tmp_path / "report/table2.tex").read_text()
    assert "report them apart" in refusal("tokatrain", "report", tmp_path / "a", tmp_path / "c")


def test_a_users_own_figure_is_not_replaced(tmp_path):
    scored(tmp_path / "run/CNN", [0.3, 0.4])
    (mine := tmp_path / "paper/figures/scores.png").parent.mkdir(parents=True)
    mine.write_text("mine")
    assert "is not a report's" in refusal("tokatrain", "report", tmp_path / "run", "--out", tmp_path / "paper")
    assert mine.read_text() == "mine"
