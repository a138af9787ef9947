"""The manual's examples work as written."""

import re
from pathlib import Path

from helpers import mastprep, windows_of
from tokatrain.recipe import load_recipes


def example(page, language):
    return re.search(rf"```{language}\n(.*?)```", (Path(__file__).parents[1] / "docs" / page).read_text(), re.S)[1]


def test_the_codec_file_and_the_xarray_example(few, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("codecs.toml").write_text(example("preparing.md", "toml"))
    mastprep("build", "--tasks", "1-3", "--source", few, "--codecs", "codecs.toml")
    assert windows_of(Path("cache"), "1-3", "train").layout.targets["equilibrium-psi"].size == 1600
    exec(example("stores.md", "python"), {})
    assert ", 20) {'kind': 'identity'" in capsys.readouterr().out


def test_the_recipe(tmp_path):
    (tmp_path / "mine.toml").write_text(example("training.md", "toml"))
    recipe = load_recipes(str(tmp_path / "mine.toml"))["4-1"]
    assert (recipe.model.layers, recipe.train.epochs, recipe.train.batch_size) == (2, 10, 256)
