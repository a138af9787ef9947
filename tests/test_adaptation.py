"""Warm starts: every row of TokaMind's Table 1, and loading and freezing by block."""

import shutil

import pytest
import torch

from helpers import BRIEF, invoke, mastprep, nrmse, read_csv, refusal, sets, tokatrain, weights
from tokatrain.job import BLOCKS

IP, FLUX, R, Z = "summary-ip", "magnetics-flux_loop_flux", "equilibrium-lcfs_r", "equilibrium-lcfs_z"


@pytest.fixture(scope="module")
def source(cache, tmp_path_factory):
    """A model of task 2-2 that has seen neither the plasma current nor `lcfs_z`."""
    out = tmp_path_factory.mktemp("source")
    options = sets(*BRIEF, f"signals.inputs=-{IP}", f"signals.outputs={R}", "seed=5")
    tokatrain("run", "--models", "Scratch", *options, "--tasks", "2-2", "--cache", cache, "--out", out)
    return out / "default/Scratch/task_2-2"


def fine_tune(source, cache, out, *changes):
    same = (f"start.run={source}", f"start.load={','.join(BLOCKS)}", f"signals.inputs=-{IP}", f"signals.outputs={R}")
    tokatrain(
        "run", "--models", "FT-Base", *sets(*BRIEF, *same, *changes), "--tasks", "2-2", "--cache", cache, "--out", out
    )
    assert "task_2-2" in nrmse(out / "default/FT-Base")
    return out / "default/FT-Base/task_2-2"


@pytest.fixture
def adapt(source, cache, tmp_path):
    """Start from `source` and learn nothing. Returns the parts begun afresh and why, and the weights."""

    def adapt(*changes, cache=cache):
        folder = fine_tune(source, cache, tmp_path, *(f"train.rates.{block}=0" for block in BLOCKS), *changes)
        lines = [line.split(maxsplit=2) for line in (folder / "warm-start.txt").read_text().splitlines()[1:]]
        old, new = weights(source), weights(folder)
        for verb, part, *_ in lines:  # the listing must be true
            own = [name for name in new if name == part or name.startswith((f"{part}.", f"{part}:"))]
            equal = [name in old and torch.equal(new[name][:3], old[name][:3]) for name in own]
            assert own and (all(equal) if verb == "reused" else not any(equal)), part
        return {part: why[0].strip("()") for verb, part, *why in lines if verb == "afresh"}, new

    return adapt


def test_removing_inputs_and_actuators_leaves_the_rest_reused(adapt):
    afresh, new = adapt(f"signals.inputs=-{IP},-magnetics-*,-summary-power_nbi")
    assert not afresh
    assert sum(name.startswith("encoder.projections") and name.endswith("weight") for name in new) == 3


def test_adding_an_input_begins_only_its_projection_and_vector(adapt):
    afresh, _ = adapt("signals.inputs=all")
    assert afresh == {f"encoder.projections.input:{IP}": "new", f"encoder.signal.{IP}": "new"}


def test_removing_an_output_removes_its_adapter(adapt):
    afresh, new = adapt(f"signals.outputs={Z}")
    assert afresh == {f"adapters.{Z}": "new"}
    assert not any(R in name for name in new)


def test_adding_an_output_keeps_the_other_adapters(adapt):
    afresh, new = adapt("signals.outputs=all")
    assert afresh == {f"adapters.{Z}": "new"}
    assert any(R in name for name in new)


def test_a_new_adapter_with_a_hidden_layer_starts_at_the_mean(adapt):
    _, new = adapt(f"signals.outputs={Z}", "model.adapter_buckets=[[64,8]]")
    assert {name[-8:]: bool(x.any()) for name, x in new.items() if Z in name and "weight" in name} == {
        "0.weight": True,
        "2.weight": False,
    }


def test_another_codec_begins_that_signal_afresh_even_at_the_same_size(adapt):
    afresh, _ = adapt(f"codecs.tokens.{FLUX}.box=[5,1,3]", f"codecs.targets.{R}=identity")
    assert afresh == {f"encoder.projections.input:{FLUX}": "another codec", f"adapters.{R}": "another codec"}


@pytest.mark.parametrize("option", [("--max-chunks", 3), ("--max-chunks", 60), ("--chunk-stride", 0.0025)])
def test_other_chunk_counts_keep_the_positions(adapt, archive, tmp_path, option):
    mastprep("build", "--tasks", "2-2", "--source", archive, "--shots", 5, "--cache", tmp_path / "cache", *option)
    assert not adapt(cache=tmp_path / "cache")[0]


def test_another_chunk_length_begins_only_the_projections(adapt, archive, tmp_path):
    options = ["--shots", 5, "--cache", tmp_path / "cache", "--chunk-length", 0.0025]
    mastprep("build", "--tasks", "2-2", "--source", archive, *options)
    afresh, _ = adapt(cache=tmp_path / "cache")
    assert len(afresh) == 9 and all(part.startswith("encoder.projections") for part in afresh)


def test_evaluating_on_subsets_masks_inputs_and_scores_the_chosen_outputs(cache, tmp_path):
    tokatrain("run", *sets(*BRIEF), "--tasks", "3-1", "--cache", cache, "--out", tmp_path)

    def scores(model, *options):
        table = tokatrain(
            "evaluate", "--model", model, "--tasks", "3-1", "--cache", cache, "--out", tmp_path / "e", *options
        )
        assert ("a subset of the" in table) == bool(options)
        return {row["feature_name"]: float(row["NRMSE_mean"]) for row in read_csv(tmp_path / "e/signals_metrics.csv")}

    t_e, n_e = "thomson_scattering-t_e", "thomson_scattering-n_e"
    for model in (tmp_path / "default/FT-Base", tmp_path / "default/CNN"):
        whole = scores(model)
        assert scores(model, "--outputs", "*t_e") == {t_e: whole[t_e]}
        assert scores(model, "--inputs", "-thomson*") != whole
        assert "would be lost" in refusal(
            "tokatrain", "evaluate", "--model", model, "--outputs", t_e, "--cache", cache, "--out", model
        )
    assert scores("persistence", "--inputs", f"-{t_e}") == {t_e: scores("mean")[t_e], n_e: scores("persistence")[n_e]}


def test_another_width_is_refused_before_any_work(source, cache, tmp_path):
    options = sets(*BRIEF, f"start.run={source}", "model.width=64")
    assert "another width shares no parameter" in refusal(
        "tokatrain", "run", *options, "--cache", cache, "--out", tmp_path
    )
    assert not any(tmp_path.iterdir())


def test_a_deeper_model_or_other_heads_say_what_they_cannot_reuse(adapt, tmp_path):
    assert adapt("model.layers=3")[0] == {"backbone.layers.2": "new"}
    shutil.rmtree(tmp_path / "default")
    assert set(adapt("model.heads=4")[0].values()) == {"another number of attention heads"}


@pytest.mark.parametrize("block", BLOCKS)
def test_any_block_can_be_loaded_alone(adapt, block):
    afresh, _ = adapt(f"start.load={block}")
    assert {part.split(".")[0] for part in afresh} == set(BLOCKS) - {block}


@pytest.mark.parametrize(
    ("changes", "still"),
    [
        *(([f"train.freeze={block}"], {block}) for block in BLOCKS),
        (["finetune.stages.2.share=0"], {"backbone"}),
        (["finetune.stages.1.share=0"], {"encoder"}),
        (["finetune.stages.2.rates.backbone=0"], {"backbone"}),
        ([], set()),
    ],
)
def test_frozen_blocks_stay_and_the_others_learn(source, cache, tmp_path, changes, still):
    old, new = weights(source), weights(fine_tune(source, cache, tmp_path, *changes))
    assert {name.split(".")[0] for name in new if not torch.equal(new[name], old[name])} == set(BLOCKS) - still


def test_a_model_that_has_seen_the_test_shots_is_refused(source, archive, tmp_path):
    (tmp_path / "split.csv").write_text((archive / "split.csv").read_text().replace("train", "test"))
    mastprep(
        "build",
        "--tasks",
        "2-2",
        "--source",
        archive,
        "--split",
        tmp_path / "split.csv",
        "--shots",
        3,
        "--cache",
        tmp_path,
    )
    options = [*sets(*BRIEF, f"start.run={source}"), "--cache", tmp_path, "--out", tmp_path / "runs"]
    assert "has seen shot 1000" in refusal("tokatrain", "run", *options)


def test_fine_tuning_takes_the_pretrained_signals_whatever_their_order(cache, tmp_path):
    options = [*sets(*BRIEF), "--models", "FT-Base", "--tasks", "3-2", "--cache", cache, "--out", tmp_path]
    text = invoke("tokatrain", "train", *options).stderr
    assert "reused encoder 24/24, backbone 2/2, heads 1/1, adapters 0/3" in text
    assert "afresh (not in start.load): adapters" in text
    names = weights(tmp_path / "default/FT-Base/task_pretrain")
    counts = [
        sum(name.startswith(start) and name.endswith("weight") for name in names)
        for start in ("encoder.projections.input", "encoder.projections.actuator", "adapters")
    ]
    assert counts == [16, 5, 34]
