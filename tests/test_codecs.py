"""Codecs that a recipe puts in place of the cache's: VAEs, and those of other packages."""

import shutil

import numpy as np
import pytest
import torch

from helpers import BRIEF, CPU, digests, edit_shot, mastprep, nrmse, read_csv, refusal, sets, tokatrain, windows_of
from tokatrain.coders import coder
from tokatrain.recipe import load_recipe
from tokatrain.recode import recoded
from tokatrain.vae import VAE

OTHER_CODECS = """
tokens = { summary-ip = "identity", summary-power_nbi = [1, 1, 9], pf_active-coil_current = [7, 1, 3] }
targets.2-1 = { summary-ip = [1, 1, 7], equilibrium-q95 = [1, 1, 2] }
"""


@pytest.mark.parametrize("network", ["conv", "dense"])
@pytest.mark.parametrize(("shape", "size"), [((1, 1, 1), 1), ((170, 1, 1), 17), ((18, 1, 251), 452), ((9, 7, 49), 309)])
def test_a_vae_keeps_a_tenth_of_any_shape(shape, size, network):
    chunks = np.random.default_rng(0).standard_normal((3, *shape), np.float32)
    codec = VAE(shape=shape, network=network, steps=2).fitted(chunks, np.ones_like(chunks, bool), "cpu")
    tokens = codec.encode(chunks)
    assert (tokens.shape, codec.decode(tokens).shape) == ((3, size), chunks.shape)
    np.testing.assert_allclose(codec.encode(chunks[1:2]), tokens[1:2], atol=1e-5)
    np.testing.assert_allclose(coder(codec, CPU).encode(torch.tensor(chunks).permute(0, 3, 1, 2)), tokens, atol=1e-5)


@pytest.mark.parametrize("network", ["conv", "dense"])
def test_a_vae_learns_held_out_chunks_and_not_the_fill_of_gaps(network):
    rng, time = np.random.default_rng(0), np.linspace(0, 1, 20)
    level, slope = rng.standard_normal((2, 600, 1, 1, 1))
    chunks = (2 + level + slope * time + np.zeros((1, 4, 1, 1))).astype(np.float32)
    measured = np.ones_like(chunks, bool)
    measured[::2, 3] = False
    codec = VAE(shape=(4, 1, 20), network=network, steps=400).fitted(
        chunks[:500] * measured[:500], measured[:500], "cpu"
    )
    rebuilt = codec.decode(codec.encode(chunks[500:] * measured[500:]))
    assert np.sqrt(np.mean((rebuilt - chunks[500:]) ** 2)) < 0.2


def test_table3_has_the_papers_latent_sizes(cache):
    job = load_recipe("table3").job("VAE-Scratch", "1-2")
    layout = recoded(windows_of(cache, "1-2", "train").layout, job.codecs)
    assert [codec.size for codec in layout.tokens.values()] == [12, 30, 15, 15, 8, 6, 4, 3]
    assert [codec.size for codec in layout.targets.values()] == [170, 170]


@pytest.mark.parametrize("split", ["train", "test"])
def test_encoding_from_timelines_gives_what_a_build_gives(few, tmp_path, split):
    for shot in few.glob("*.zarr"):  # off the shared lattice, so that the task has chunks of its own
        edit_shot(shot, "summary", lambda ds: ds.assign_coords(time=ds.time + 0.00013))
    (tmp_path / "other.toml").write_text(OTHER_CODECS)
    for name, codecs in {"shipped": "shipped", "other": tmp_path / "other.toml"}.items():
        mastprep("build", "--tasks", "2-1", "--source", few, "--codecs", codecs, "--cache", tmp_path / name)
    built = windows_of(tmp_path / "other", "2-1", split)
    layout, windows = built.layout, np.arange(len(built))
    ours = windows_of(tmp_path / "shipped", "2-1", split, layout=layout)
    assert split == "train" or (built.store["slots"] < -1).any()

    def batch(data):
        inputs = data.inputs(windows)
        tokens = [x[inputs.mask[:, stream.slots]] for x, stream in zip(inputs.tokens, layout.streams, strict=True)]
        return tokens, [target.coefficients for target in data.targets(windows)]

    torch.testing.assert_close(batch(ours), batch(built), atol=0.01, rtol=0.002)  # training timelines are float16


def test_vaes_see_only_training_shots(few, tmp_path):
    def fits(name):
        mastprep("build", "--tasks", "2-1", "--source", few, "--cache", tmp_path / name)
        targets = sets(*BRIEF, *(f'codecs.{use}.summary-ip={{kind="vae",steps=3}}' for use in ("tokens", "targets")))
        tokatrain(
            "run",
            "--models",
            "Scratch",
            *targets,
            "--cache",
            tmp_path / name,
            "--out",
            tmp_path,
            "--name",
            name * 2,
        )
        return sorted(digests(tmp_path / (name * 2) / "codecs").values())

    before = fits("a")
    for shot in (3, 4):
        edit_shot(few / f"{shot}.zarr", "summary", lambda ds: ds * 2)
    assert len(before) == 2 and fits("b") == before
    edit_shot(few / "1.zarr", "summary", lambda ds: ds * 2)
    assert fits("c") != before


def test_the_vae_study_fits_once_and_its_models_stand_alone(cache, tmp_path):
    steps = sets('models."VAE-FT-Base,VAE-Scratch".codecs.tokens.all.steps=3')
    tokatrain(
        "run", "--recipe", "table3", *sets(*BRIEF), *steps, "--tasks", "1-2,1-3", "--cache", cache, "--out", tmp_path
    )
    run = tmp_path / "table3"
    assert len(digests(run / "codecs")) == 8
    row = read_csv(run / "report/table3.csv")[0]
    for regime in ("FT-Base", "Scratch"):
        difference = nrmse(run / f"VAE-{regime}")["task_1-2"] - nrmse(run / regime)["task_1-2"]
        assert float(row[f"VAE-{regime} - {regime}"]) == pytest.approx(difference)
    shutil.copytree(run / "VAE-Scratch", tmp_path / "alone")
    options = ["evaluate", "--model", tmp_path / "alone", "--cache", cache, "--out", tmp_path / "again"]
    tokatrain(*options)
    assert nrmse(tmp_path / "again") == nrmse(run / "VAE-Scratch")
    next((tmp_path / "alone").glob("task_1-2/codec-*")).write_bytes(b"")
    assert "missing or damaged" in refusal("tokatrain", *options)
