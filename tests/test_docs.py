"""The manual's examples work as written."""

import re
import shlex
import shutil
import tomllib
from pathlib import Path

import pytest
import xarray as xr

from helpers import (
    BRIEF,
    COMMANDS,
    SMALL,
    edit_shot,
    invoke,
    mastprep,
    nrmse,
    read_csv,
    refusal,
    sets,
    tokatrain,
    windows_of,
)
from tokatrain.recipe import load_recipe
from tokatrain.recode import recoded

ROOT = Path(__file__).parents[1]


def example(page, language, number=0):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)[number]


def typed(commands, *training):
    """Run a block of commands, with more options for those that train."""
    for command, verb, *words in map(shlex.split, commands.splitlines()):
        result = invoke(command, verb, *words, *(training if verb == "run" else ()))
        assert result.exit_code == 0, result.output


def install(page, module, python, toml, tmp_path, monkeypatch):
    """A package with the page's code and entry point."""
    (tmp_path / f"{module}.py").write_text(example(page, "python", python))
    ((group, points),) = tomllib.loads(example(page, "toml", toml))["project"]["entry-points"].items()
    (installed := tmp_path / f"{module}-1.dist-info").mkdir()
    (installed / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {module}\nVersion: 1\n")
    (installed / "entry_points.txt").write_text(f"[{group}]\n" + "".join(f"{k} = {v}\n" for k, v in points.items()))
    monkeypatch.syspath_prepend(tmp_path)


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_every_link_command_and_option_exists(page):
    text = page.read_text()
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists()
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
    for command, verb, rest in re.findall(r"(?:^ *|`)(mastprep|tokatrain) ([a-z][a-z-]+)([^`#\n]*)", text, re.M):
        options = {option for parameter in COMMANDS[command].commands[verb].params for option in parameter.opts}
        assert set(re.findall(r"--[a-z-]+", rest)) <= options | {"--help"}


def test_predicting(run, archive, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(run / "FT-Base/task_2-1", "runs/default/FT-Base/task_2-1")
    shutil.copytree(min(archive.glob("*.zarr")), "30421.zarr")
    typed(example("predicting.md", "sh"))
    assert xr.open_dataset("predicted.nc")["summary-ip"].dims == ("cut", "lead_4000Hz")
    exec(example("predicting.md", "python"), {})
    assert "pf_active-coil_voltage" in capsys.readouterr().out


def test_a_task_over_an_array_outside_the_catalogue(few, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for shot in few.glob("*.zarr"):
        edit_shot(shot, "equilibrium", lambda ds: ds.assign(li=ds.beta_pol + 1))
    mastprep("build", "--tasks", "1-2,pretrain", "--source", few)
    tokatrain("run", *sets(*BRIEF))
    Path("mine.toml").write_text(example("extending.md", "toml"))
    typed(example("extending.md", "sh"), *sets(*BRIEF))
    start = Path("runs/default/FT-Base/task_li-ahead/warm-start.txt").read_text()
    assert "reused encoder.projections.input:summary-ip" in start and "afresh adapters.equilibrium-li" in start
    rows = [row for row in read_csv(Path("runs/default/report/table2.csv")) if row["metric"] == "NRMSE"]
    assert [row["Task"] for row in rows] == ["1-2", "li-ahead"] and all(float(row["CNN"]) > 0 for row in rows)


def test_the_dataset_and_the_score(cache, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("cache").symlink_to(cache)
    exec(example("extending.md", "python"), names := {})
    tokatrain("evaluate", "--model", "mean", "--tasks", "2-3", "--out", "mean")
    assert names["score"].nrmse == nrmse(Path("usual"))["task_2-3"] < nrmse(Path("mean"))["task_2-3"]
    assert "usual" in tokatrain("report", "mean", "usual", "--out", "both")


def test_another_packages_model_trains_scores_and_predicts(archive, cache, tmp_path, monkeypatch):
    assert "is its package installed" in invoke("tokatrain", *example("extending.md", "sh", 1).split()[1:]).output
    install("extending.md", "my_models", 1, 1, tmp_path, monkeypatch)
    monkeypatch.chdir(tmp_path)
    Path("cache").symlink_to(cache)
    options = sets(*BRIEF, "train.shots=0", "train.min_steps=48")
    typed(example("extending.md", "sh", 1), *options)
    assert nrmse(Path("runs/default/MLP"))["task_1-3"] < 0.7 * nrmse(Path("runs/default/mean"))["task_1-3"]
    tokatrain("predict", "runs/default/MLP", min(archive.glob("*.zarr")), "--out", "out.nc")
    assert xr.open_dataset("out.nc")["equilibrium-psi"].notnull().all()
    Path("my_models.py").write_text(Path("my_models.py").read_text().replace("GELU", "Tanh") + "\n")
    again = invoke("tokatrain", *example("extending.md", "sh", 1).split()[1:], *options)
    assert "network.code was" in again.output
    assert "unexpected keyword" in invoke("tokatrain", "run", "--models", "MLP", *sets("network.options.x=1")).output


def test_the_tutorial_for_another_machine(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(run / "FT-Base", "demo/runs/demo/FT-Tiny")
    exec(example("other-machines.md", "python"), {})
    Path("toy/catalogue.toml").write_text(example("other-machines.md", "toml"))
    typed(example("other-machines.md", "sh"), *sets(*SMALL))
    scores = {model: nrmse(Path("runs/toy", model))["task_ahead"] for model in ("FT-Tiny", "Scratch-Tiny", "mean")}
    assert max(scores["FT-Tiny"], scores["Scratch-Tiny"]) < 0.5 * scores["mean"]
    assert "reused backbone.layers.0" in Path("runs/toy/FT-Tiny/task_ahead/warm-start.txt").read_text()
    assert xr.open_dataset("1-ahead.nc")["te"].sizes == {
        "cut": pytest.approx(1460, abs=2),
        "lead_100Hz": 5,
        "radius": 24,
    }
    assert Path("shot-1.png").exists() and "synthetic data" in Path("runs/toy/report/index.html").read_text()


def test_the_codec_file_and_the_xarray_example(few, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("codecs.toml").write_text(example("preparing.md", "toml"))
    mastprep("build", "--tasks", "1-3", "--source", few, "--codecs", "codecs.toml")
    assert windows_of(Path("cache"), "1-3", "train").layout.targets["equilibrium-psi"].size == 1600
    exec(example("stores.md", "python"), {})
    assert ", 20) {'kind': 'identity'" in capsys.readouterr().out


def test_the_recipe(tmp_path):
    (tmp_path / "mine.toml").write_text(example("training.md", "toml"))
    job = load_recipe(str(tmp_path / "mine.toml")).job("Shallow", "4-1")
    assert (job.model.layers, job.train.epochs, job.train.batch_size) == (2, 10, 256)


def test_each_setting_for_fine_tuning_changes_the_recipe():
    table = (ROOT / "docs/adapting.md").read_text().split("| To | `--set` |")[1].split("\n\n")[0]
    plain, settings = load_recipe("default").settings("FT-Base", "1-1"), re.findall(r"`([\w.]+=\S+)`", table)
    assert settings and all(load_recipe("default", (text,)).settings("FT-Base", "1-1") != plain for text in settings)


def test_the_recipe_with_codecs(cache, tmp_path):
    (tmp_path / "mine.toml").write_text(example("adapting.md", "toml"))
    job = load_recipe(str(tmp_path / "mine.toml")).job("Scratch", "1-2")
    tokens = recoded(windows_of(cache, "1-2", "train").layout, job.codecs).tokens
    assert [codec.size for codec in tokens.values()] == [12, 100, 45, 45, 300, 20, 2, 8]


def test_another_packages_codec_trains_and_scores(cache, tmp_path, monkeypatch):
    install("adapting.md", "my_codecs", 0, 1, tmp_path, monkeypatch)
    options = sets(*BRIEF, "train.shots=0", "train.min_steps=32", "train.epochs=5", 'codecs.tokens."thomson*"=svd')
    options += sets("codecs.targets.all=svd")  # Thomson targets have gaps
    tokatrain("run", "--models", "Scratch", *options, "--tasks", "3-1", "--cache", cache, "--out", tmp_path)
    model, mean = (nrmse(tmp_path / "default" / name)["task_3-1"] for name in ("Scratch", "mean"))
    assert model < 0.9 * mean
    options += sets("train.loss=score")
    text = refusal("tokatrain", "run", "--models", "Scratch", *options, "--tasks", "3-1", "--cache", cache, "--dry-run")
    assert "needs a gradient" in text
