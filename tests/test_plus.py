"""The parts of the `plus` recipe, each against a plain version, and the recipe as users run it."""

import shutil
from itertools import pairwise

import numpy as np
import pytest
import torch
import xarray as xr

import tokatrain as api
from helpers import BRIEF, CPU, SMALL, build, devices, gradient, nrmse, read_csv, refusal, sets, tokatrain, windows_of
from tokacore.cache import Manifest
from tokacore.codecs import DCT3D
from tokacore.errors import UserError
from tokacore.windows import length
from tokatrain.blind import Blind
from tokatrain.coders import coder
from tokatrain.data import WindowSet
from tokatrain.loss import sampled_error, shares
from tokatrain.mmt import MMT
from tokatrain.objective import Objective
from tokatrain.pca import PCA
from tokatrain.predictors import trained
from tokatrain.recipe import load_recipe
from tokatrain.recode import fitted, recoded
from tokatrain.runs import finished
from tokatrain.spans import SpanEncoder
from tokatrain.streams import Conditioner, Stream, edges

JOB = load_recipe("plus", (*SMALL, "train.precision=float32", "codecs.sample=60")).job("Plus", "1-1")
SPANS = JOB.model.spans


@pytest.fixture(scope="module")
def opened(cache, tmp_path_factory):
    """A task's training windows under fitted codecs, and a model whose every weight matters."""
    folder = tmp_path_factory.mktemp("codecs")

    def open_task(task, device=CPU, room=0):
        data = windows_of(cache, task, "train")
        layout = fitted(recoded(data.layout, JOB.codecs), JOB, data, folder)
        torch.manual_seed(0)
        model = MMT(layout, JOB.model)
        model.calibrate(data, np.arange(0, len(data), 5))
        for parameter in model.adapters.parameters():
            parameter.data.normal_(std=0.02)
        return windows_of(cache, task, "train", device, room=room, layout=layout, raw=True), model.to(device)

    return open_task


@pytest.fixture(scope="module")
def plus(cache, tmp_path_factory):
    out, options = tmp_path_factory.mktemp("runs"), sets(*SMALL, "train.epochs=4", "train.precision=float32")
    tokatrain("run", "--recipe", "plus", *options, "--tasks", "1-2,3-1,4-4", "--cache", cache, "--out", out)
    return out / "plus"


def test_the_papers_models_keep_their_settings_beside_it():
    for model, task in [("FT-Base", "pretrain"), ("FT-Base", "4-1"), ("Scratch", "1-1"), ("CNN", "2-1")]:
        assert load_recipe("plus").job(model, task) == load_recipe("default").job(model, task)


def test_it_has_under_ten_million_parameters_with_the_largest_codecs(cache):
    def largest(use, name, codec):
        return PCA(shape=codec.shape).largest() if use == "targets" else codec

    for task in Manifest.load(cache).tasks.keys() - {"pretrain"}:
        layout = windows_of(cache, task, "train").layout.with_codecs(largest)
        assert sum(p.numel() for p in MMT(layout, load_recipe("plus").job("Plus", task).model).parameters()) < 1e7


def test_spans_tile_what_each_task_may_see_and_nothing_else(cache):
    for name in Manifest.load(cache).tasks:
        layout = windows_of(cache, name, "train").layout
        for (role, signal_name), spans in ((given, s) for given in layout.task.given for s in (SPANS, (1e-9, 1e-3))):
            signal = layout.signals[signal_name]
            own = sorted(edges(layout.task, role, signal, spans))
            assert all(first < end == after for (first, end), (after, _) in pairwise(own))
            assert own[-1][1] == length(layout.task, role, signal)
            assert own[0][0] < 0 if spans == SPANS and not layout.task.markovian else own[0][0] == 0


def test_a_token_is_the_dct_of_its_bins_means(cache):
    name, windows = "magnetics-flux_loop_flux", np.arange(40, 60)
    data = windows_of(cache, "1-2", "train").without(Blind(channels={name: (2,)}))
    found = SpanEncoder(data.layout, SPANS, 8).read(data, windows).streams["input", name]
    values = data.values("input", name, windows)[..., 0]  # (window, 25, 15)
    means = values.view(20, 5, 5, 15).mean(dim=2)
    cosines = torch.cos(torch.pi * torch.arange(5)[:, None] * (torch.arange(5) + 0.5) / 5) * 2**0.5 / 5
    cosines[0] = 1 / 5
    torch.testing.assert_close(found.features[:, 0], (cosines @ means).flatten(1), equal_nan=True)
    torch.testing.assert_close(found.last, means[:, -1], equal_nan=True)
    assert found.features[:, 0, 2].isnan().all() and found.present.all()


def test_dead_probes_are_estimated_from_live_ones_even_if_training_had_gaps(cache):
    torch.manual_seed(0)
    signal = windows_of(cache, "1-2", "train").layout.signals["magnetics-flux_loop_flux"]
    truth = torch.rand(3000, 1, 3) @ torch.randn(3, 15)
    features = truth.masked_fill(dead := torch.rand(truth.shape) < 0.1, torch.nan)
    stream = Stream(signal, [(0, 1)], 15)
    stream.weight.data, stream.label.data = torch.eye(15)[None], torch.zeros(1, 1, 15)
    stream.fit(features)
    error = stream(features).transpose(0, 1) - stream.conditioner(truth)
    assert not error[~dead].any() and error[dead].square().mean().sqrt() < 0.1  # of a deviation
    assert stream(torch.full((1, 1, 15), torch.nan)).tolist() == [[[0] * 15]]


def test_conditioning_gives_each_feature_unit_scale_and_tames_tails():
    torch.manual_seed(0)
    values = torch.randn(4000, 4) * torch.tensor([100, 0.01, 0, torch.nan]) + 7
    (conditioner := Conditioner(4)).fit(values)
    assert conditioner(values).std(dim=0).tolist() == pytest.approx([0.96, 0.96, 0, 0], abs=0.03)
    assert conditioner(torch.full((4,), 6e4)).max() < 60


@pytest.mark.parametrize("protocol", ["revised", "paper"])
def test_shifted_cuts_read_what_the_test_windows_at_those_cuts_do(few, tmp_path, protocol):
    build(few, tmp_path, "2-2,3-1", "--protocol", protocol)
    for task in ("2-2", "3-1"):
        test, moved = (windows_of(tmp_path, task, "test") for _ in range(2))

        class ThreeMilliseconds:
            def uniform(self, low, high, count, stride=test.stored.task.train_stride):
                return np.full(count, 0.003 / stride)

        moved.shift(ThreeMilliseconds())
        cuts = test.store["cut"]
        windows = np.flatnonzero(np.isclose(cuts[3:] - cuts[:-3], 0.003))
        for role, name in test.layout.task.columns:
            ours, theirs = moved.slices(role, name, windows).start, test.slices(role, name, windows + 3).start
            exact = test.clock(windows + 3)[1][:, test.layout.task.columns.index((role, name))].abs()
            ties = exact > 0.49  # they may fall either way
            if not test.values(role, name, windows).isnan().all():
                assert ((ours == theirs) | ties).all() and (ours - theirs).abs().max() <= 1
        assert len(windows) > 100 and (moved.clock(windows)[0] - test.clock(windows + 3)[0]).abs().max() < 1e-6


def test_offsets_say_when_the_targets_samples_fall(cache):
    data, windows, name = windows_of(cache, "2-2", "test"), np.arange(200), "equilibrium-lcfs_r"
    late = (data.times(name, windows)[:, 0] - data.store["cut"][windows]) / 0.005
    assert data.clock(windows)[1][:, data.layout.task.columns.index(("output", name))] == pytest.approx(late, abs=1e-5)
    assert np.ptp(late) > 0.7


def test_after_an_epoch_the_loss_has_nearly_the_gradient_of_the_score(opened):
    data, model = opened("2-2")
    windows = np.arange(len(data))
    wanted, results = data.has_target(windows), []
    objective = Objective(model, data, JOB.train, training=True)
    for _ in range(2):
        objective(windows, wanted, data.tensor(shares(wanted, objective.weights)))
        results.append((gradient(model), objective.shots.end_epoch()))
    signals, scores = model.signals(model(model.read(data, windows)), data), []
    for name, predicted, has in zip(data.layout.task.outputs, signals, wanted.T, strict=True):
        truth = data.values("output", name, windows)
        squares = ((predicted - truth.nan_to_num()) * ~truth.isnan()).square().sum(dim=(1, 2, 3))
        errors = squares / (~truth.isnan()).sum(dim=(1, 2, 3)).clamp(min=1)
        scores.append(torch.stack([errors[has & (data.shot == s)].mean().sqrt() for s in set(data.shot[has])]).mean())
    exact = torch.cat([g.ravel() for g in torch.autograd.grad(sum(scores), model.parameters(), materialize_grads=True)])
    torch.testing.assert_close(results[1][1], torch.stack(scores))
    first, second = ((ours - exact).norm() / exact.norm() for ours, _ in results)
    assert second < 0.05 and second < first / 3


def test_the_loss_sees_even_a_codecs_quickest_cosines(cache):
    data, name, windows = windows_of(cache, "4-1", "train"), "soft_x_rays-horizontal_cam_lower", np.array([9])
    decoder = coder(DCT3D(shape=(18, 1, 5000), box=(1, 1, 600)), CPU)
    tokens = torch.zeros(1, 600).index_fill_(1, torch.tensor([256]), 1e5)  # zero at each of 256 evenly spaced samples
    assert sampled_error(decoder, tokens, data, name, windows) == pytest.approx(1e10 / 90_000, rel=0.1)


def test_an_image_is_read_in_bands(cache):
    signal = windows_of(cache, "1-3", "train").layout.signals["equilibrium-psi"]
    features = Stream(signal, [(0, 1)], 8).encode(torch.arange(65.0).expand(1, 1, 1, 1, 65, 65).clone()).features
    assert features.view(32, 32)[:, [0, 1, 31]].unique().tolist() == [1, 3.5, 63.5]


def test_a_damaged_codec_is_named(plus, tmp_path):
    shutil.copytree(plus / "Plus/task_1-2", tmp_path / "task_1-2")
    next(tmp_path.glob("*/codec-*")).write_bytes(b"cut short")
    with pytest.raises(UserError, match="is missing or damaged"):
        api.load(tmp_path / "task_1-2")


def test_the_gate_can_be_persistence(opened):
    data, model = opened("4-4")
    (readout,), windows = model.adapters.values(), np.arange(5, 25)
    for parameter in readout.parameters():
        parameter.data.zero_()
    readout.gate.bias.data[0] = 0.5
    (predicted,) = model.signals(model(model.read(data, windows)), data)
    last = data.values("input", "summary-ip", windows, last=4).mean(dim=1, keepdim=True)
    torch.testing.assert_close(predicted, last.expand_as(predicted), atol=1e-4, rtol=0)


@devices
@pytest.mark.parametrize("task", ["3-1", "4-5"])
def test_resident_tables_pieces_and_replayed_steps_give_the_gradients_of_plain_ones(opened, task, device):
    objectives = [
        Objective(m, d, JOB.train, training=True)
        for d, m in (opened(task), opened(task, torch.device(device), 1 << 30))
    ]
    objectives[1].splitter.most = 3
    for step in range(4):
        results = []
        for one in objectives:
            one.data.shift(rng := np.random.default_rng(step))
            results.append((one.step(rng.choice(len(one.data), 6), rng).cpu(), gradient(one.model).cpu()))
            one.shots.end_epoch()
        for plain, other in zip(*results, strict=True):
            assert (plain - other).norm() < 2e-3 * plain.norm()


def test_a_step_never_looks_at_the_values_of_resident_tables(opened):
    """As a CUDA graph requires. Tensors on the meta device have shapes alone, so any look would raise."""
    (data, model), windows = opened("4-5", torch.device("meta"), 1 << 30), np.arange(4)
    errors = model.window_errors(model(model.read(data, windows)), data, windows)
    errors.sum().backward()
    assert errors.is_meta and errors.shape == (4, 2)


def test_bfloat16_stays_close_and_absent_or_dropped_tokens_change_nothing(opened):
    (data, model), windows = opened("4-4"), np.arange(8)
    keep = model.draw(8, JOB.train.model_copy(update={"token_dropout": 0.5}), np.random.default_rng(0))
    expected = model.embed(batch := model.read(data, windows, keep))
    assert keep[:, 56:].all() and 0.3 < keep[:, :56].mean() < 0.7
    for number, encoded in enumerate(list(batch.streams.values())[:14]):
        encoded.features[~batch.mask[:, 4 * number : 4 * number + 4]] = 99
    torch.testing.assert_close(model.embed(batch), expected)
    assert batch.streams["input", "summary-ip"].last.isnan()[:, 0].tolist() == (~keep[:, 28]).tolist()
    with torch.autocast("cpu", torch.bfloat16):
        assert (model.embed(batch) - expected).norm() < 0.03 * expected.norm()


def test_it_beats_the_references_and_stands_in_table_2_beside_the_published_scores(plus):
    ours, mean, persistence = (nrmse(plus / name) for name in ("Plus", "mean", "persistence"))
    assert all(ours[task] < 0.6 * mean[task] for task in ("task_1-2", "task_3-1", "task_4-4"))
    assert all(ours[task] < persistence[task] for task in ("task_3-1", "task_4-4"))
    row = read_csv(plus / "report/table2.csv")[0]
    assert float(row["Plus"]) == pytest.approx(ours["task_1-2"], abs=1e-4) and float(row["GenToka published"]) == 0.0412


@pytest.mark.parametrize("task", ["1-2", "3-1", "4-4"])
def test_predicting_gives_what_evaluation_scores(plus, cache, archive, task):
    run = finished(folder := plus / f"Plus/task_{task}").restored(folder)
    data = windows_of(cache, task, "test", layout=run.layout)
    windows = np.flatnonzero(data.shot == data.shot[0])[::37]
    if task == "1-2":  # without the targets' clock, it predicts for exactly the nominal times
        data.clock = lambda rows: (WindowSet.clock(data, rows)[0], 0 * WindowSet.clock(data, rows)[1])
    with torch.no_grad():
        expected = trained(run.model(folder), "float32", CPU)(data, windows)
    shot = archive / f"{data.store['shot'][data.shot[0]]}.zarr"
    predicted = api.load(plus, task).predict(shot, cuts=data.store["cut"][windows], embedding=True)
    for name, values in zip(run.layout.task.outputs, expected, strict=True):
        signal = run.layout.signals[name]
        found = (predicted[name].values.reshape(values.shape) - signal.mean) / signal.std
        assert found == pytest.approx(values.numpy(), abs=2e-3)


def test_a_forecast_ignores_inputs_after_the_cut(plus, archive):
    model, tree = api.load(plus, "4-4"), xr.open_datatree(archive / "100001.zarr", engine="zarr").load()
    arrays = {f"{node.name}-{name}": array for node in tree.subtree for name, array in node.data_vars.items()}
    arrays = {name: arrays[name] for name in arrays.keys() & model.inputs}
    inputs = finished(plus / "Plus/task_4-4").layout.task.inputs

    def predicted(spoiled_from):
        shot = {name: (array[array.dims[-1]].values, array.values.copy()) for name, array in arrays.items()}
        for name in shot.keys() & inputs:
            shot[name][1][..., shot[name][0] >= spoiled_from] *= -2
        return model.predict(shot, cuts=[0.15])["summary-ip"].values

    assert (predicted(0.15) == predicted(9)).all() and (predicted(0.149) != predicted(9)).any()


def test_it_fine_tunes_sweeps_and_reports(plus, cache, tmp_path):
    options = sets(*BRIEF, "regime=finetune", f"start.run={plus}/Plus/task_1-2", "signals.inputs=-summary-ip")
    tokatrain("run", "--recipe", "plus", *options, "--tasks", "2-2", "--cache", cache, "--out", tmp_path)
    listing = (tmp_path / "plus/Plus/task_2-2/warm-start.txt").read_text()
    assert "reused encoder.projections.input:magnetics-flux_loop_flux\n" in listing
    assert "afresh encoder.projections.actuator:summary-power_nbi (new)" in listing
    assert "pf_active-coil_current" in tokatrain("sweep", "--model", tmp_path / "plus", "--cache", cache, "--every", 9)
    tokatrain("report", tmp_path / "plus")
    assert (tmp_path / "plus/report/figures/2-2-shots.png").exists()


@pytest.mark.parametrize(
    "changes",
    [
        ("model.bottleneck=false",),
        ("codecs.targets.all=dct3d",),
        ("train.shift=false", "train.loss=squared"),
        ("train.shift=false", "model.spans=[]", "codecs.tokens.thomson*=pca"),
        ("regime=finetune", "tasks.pretrain.signals.outputs=summary-ip"),
    ],
)
def test_each_change_can_be_undone_alone(cache, tmp_path, changes):
    options = sets(*BRIEF, "train.shots=0", "train.min_steps=24", *changes)
    tokatrain("run", "--recipe", "plus", *options, "--tasks", "3-1", "--cache", cache, "--out", tmp_path)
    assert nrmse(tmp_path / "plus/Plus")["task_3-1"] < nrmse(tmp_path / "plus/mean")["task_3-1"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("model.spans=[]", "needs model.spans"),
        ("train.loss=squared", "train.loss=score"),
        ("codecs.tokens.all=vae", "reads no tokens"),
        ("model.spans=[0.005,-1]", "greater than 0"),
        ("codecs.targets.all.box=[2,2]", "give `floor` or `most`"),
        ("codecs.targets.all.floor=0", "greater than 0"),
    ],
)
def test_settings_that_cannot_work_are_refused_before_any_work(cache, tmp_path, change, cause):
    assert cause in refusal("tokatrain", "run", "--recipe", "plus", *sets(change), "--cache", cache, "--out", tmp_path)
    assert not any(tmp_path.iterdir())
