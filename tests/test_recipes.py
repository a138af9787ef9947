"""How recipes resolve, and that the default is the papers'."""

import pytest

from tokatrain.recipe import load_recipe


def test_the_default_has_the_papers_settings():
    recipe = load_recipe("default")
    pretrain, finetune, scratch, cnn = (
        recipe.job(*key).train
        for key in [("FT-Base", "pretrain"), ("FT-Base", "4-1"), ("Scratch", "1-1"), ("CNN", "4-1")]
    )
    assert pretrain.phases == [(50, {"encoder": 5e-3, "backbone": 1e-3, "heads": 5e-3, "adapters": 5e-3})]
    assert finetune.phases == [
        (5, {"encoder": 5e-4, "heads": 1e-3, "adapters": 5e-3}),
        (15, {"backbone": 5e-4, "heads": 1e-3, "adapters": 5e-3}),
    ]
    assert [(plan.epochs, plan.batch_size, plan.token_dropout) for plan in (pretrain, finetune, scratch)] == [
        (50, 512, 0.1),
        (20, 256, 0.05),
        (20, 512, 0.05),
    ]
    assert (cnn.epochs, cnn.batch_size, cnn.batch_unit, cnn.weight_decay, cnn.clip) == (500, 32, "shots", 0, 0)


@pytest.mark.parametrize(("epochs", "expected"), [(1, [1]), (2, [1, 1]), (7, [2, 5]), (40, [10, 30])])
def test_fine_tuning_and_scratch_keep_one_budget(epochs, expected):
    recipe = load_recipe("table2", (f"train.epochs={epochs}",))
    assert [phase.epochs for phase in recipe.job("FT-Tiny", "1-1").train.phases] == expected
    assert [phase.epochs for phase in recipe.job("Scratch", "1-1").train.phases] == [epochs]


def test_later_layers_win_and_within_one_the_more_particular(tmp_path):
    (tmp_path / "mine.toml").write_text("train.batch_size = 64\n[tasks.4-1]\ntrain.epochs = 3\n")
    overrides = ("pretrain.patience=2", "train.patience=1", "models.CNN.seed=7", "start.load=[encoder,heads]")
    recipe = load_recipe(str(tmp_path / "mine.toml"), overrides)
    jobs = [recipe.job(*key) for key in [("FT-Base", "pretrain"), ("FT-Base", "4-1"), ("CNN", "4-2")]]
    assert [(job.train.batch_size, job.train.epochs, job.train.patience, job.seed, job.load) for job in jobs] == [
        (64, 50, 2, 0, ()),
        (64, 3, 1, 0, ("encoder", "heads")),
        (64, 500, 1, 7, ()),
    ]


def test_the_most_particular_key_wins_in_any_order():
    keys = ("train.weights.all=2", "train.weights.equilibrium-beta*=3", "train.weights.equilibrium-beta_pol=4")
    for order in (keys, keys[::-1]):
        plan = load_recipe("default", order).job("CNN", "1-1").train
        assert [plan.weight(f"equilibrium-{name}") for name in ("q95", "beta_tor", "beta_pol")] == [2, 3, 4]


def test_another_kind_of_codec_drops_the_earlier_options():
    changes = ("models.VAE-Scratch.codecs.tokens.all.steps=3", "codecs.sample=10")
    recipe = load_recipe("table3", changes)
    assert recipe.job("VAE-Scratch", "1-1").codecs.tokens["all"] == {"kind": "vae", "steps": 3}
    assert recipe.job("Scratch", "1-1") == load_recipe("default").job("Scratch", "1-1")
    job = load_recipe("table3", ("codecs.tokens.summary-ip=identity",)).job("VAE-Scratch", "1-1")
    assert job.codecs.tokens["summary-ip"] == {"kind": "identity"}


def test_a_setting_need_only_suit_the_models_that_run():
    assert load_recipe("default", ("model.heads=12",)).job("FT-Base", "1-1").model.heads == 12


def test_one_pretraining_serves_every_choice_of_signals_and_codecs():
    table3 = load_recipe("table3", ("signals.inputs=-summary-ip",))
    assert table3.job("VAE-FT-Base", "pretrain") == load_recipe("default").job("FT-Base", "pretrain")
    assert table3.job("VAE-FT-Base", "1-1").codecs.tokens
