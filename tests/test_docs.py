"""The manual's examples work as written."""

import re
import tomllib
from pathlib import Path

from helpers import BRIEF, mastprep, nrmse, sets, tokatrain, windows_of
from tokatrain.recipe import load_recipe
from tokatrain.recode import recoded

ROOT = Path(__file__).parents[1]


def example(page, language, number=0):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)[number]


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
    (tmp_path / "my_codecs.py").write_text(example("adapting.md", "python"))
    ((group, points),) = tomllib.loads(example("adapting.md", "toml", 1))["project"]["entry-points"].items()
    (installed := tmp_path / "my_codecs-1.dist-info").mkdir()
    (installed / "METADATA").write_text("Metadata-Version: 2.1\nName: my-codecs\nVersion: 1\n")
    (installed / "entry_points.txt").write_text(f"[{group}]\npca = {points['pca']}\n")
    monkeypatch.syspath_prepend(tmp_path)
    options = sets(*BRIEF, "train.shots=0", "train.min_steps=32", "train.epochs=5", 'codecs.tokens."thomson*"=pca')
    options += sets("codecs.targets.all=pca")  # Thomson targets have gaps
    tokatrain("run", "--models", "Scratch", *options, "--tasks", "3-1", "--cache", cache, "--out", tmp_path)
    model, mean = (nrmse(tmp_path / "default" / name)["task_3-1"] for name in ("Scratch", "mean"))
    assert model < 0.9 * mean
