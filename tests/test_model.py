"""The transformer, its loss, and their masks."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from helpers import CPU, SMALL, devices, gradient, windows_of
from tokacore.codecs import DCT3D, Identity
from tokatrain.backbone import Backbone, attend, dropout
from tokatrain.cnn import CNN
from tokatrain.coders import Coder, coder
from tokatrain.data import Target
from tokatrain.hardware import Splitter
from tokatrain.loss import coefficient_error, shares
from tokatrain.mmt import MMT
from tokatrain.objective import Batches, Objective
from tokatrain.recipe import load_recipe
from tokatrain.train import Learner, schedule

EXACT = (*SMALL, "model.dropout=0", "model.attention_dropout=0", "train.precision=float32")
JOB = load_recipe("default", EXACT).job("Scratch", "1-1")


def plan(**changes):
    return JOB.train.model_copy(update=changes)


def new_model(data):
    torch.manual_seed(0)
    return MMT(data.layout, JOB.model).to(data.device)


@devices
@pytest.mark.parametrize("seed", range(4))
def test_the_backbone_equals_torchs_encoder(seed, device):
    torch.manual_seed(seed)
    size = JOB.model.model_copy(update={"layers": 1 + seed})
    layer = nn.TransformerEncoderLayer(size.width, size.heads, size.feedforward, dropout=0, batch_first=True)
    stock = nn.TransformerEncoder(layer, size.layers, enable_nested_tensor=False).to(device)
    for parameter in stock.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    ours = Backbone(size).to(device)
    ours.load_state_dict(stock.state_dict())
    x, mask = torch.randn(5, 64, size.width, device=device), torch.rand(5, 64, device=device) > 0.4
    mask[:, 0], direction = True, torch.randn(5, size.width, device=device)
    results = ours(x, mask), stock(x, src_key_padding_mask=~mask)[:, 0]
    for result in results:
        (result * direction).sum().backward()
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(gradient(ours), gradient(stock), atol=1e-4, rtol=1e-3)
    with torch.autocast(device, torch.bfloat16):
        torch.testing.assert_close(ours(x, mask).float(), results[1], atol=0.1, rtol=0.05)


def test_attention_with_dropout_averages_to_attention_without():
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 1, 2, 6, 8)
    mask = torch.tensor([1.0, 1, 0, 1, 1, 0]).log()[None, None, None]
    noisy = attend(*(x.expand(20_000, -1, -1, -1) for x in (q, k, v)), mask, 0.2)
    assert noisy.std(dim=0).min() > 0.01
    torch.testing.assert_close(noisy.mean(dim=0, keepdim=True), attend(q, k, v, mask, 0.0), atol=0.03, rtol=0)


def test_dropout_drops_its_share_everywhere_and_keeps_the_mean():
    torch.manual_seed(0)
    dropped = dropout(torch.ones(250_001, 4), 0.05)
    assert (dropped == 0).float().mean(dim=0).tolist() == pytest.approx([0.05] * 4, abs=0.002)
    assert dropped.mean().item() == pytest.approx(1, abs=0.002)


@devices
@pytest.mark.parametrize(
    "codec",
    [
        DCT3D(shape=(18, 1, 2500), box=(11, 1, 512)),
        DCT3D(shape=(3, 1, 301), box=(3, 1, 301)),
        DCT3D(shape=(65, 65, 5), box=(32, 16, 2), ranked=(0, 3, 17, 1000)),
        DCT3D(shape=(1, 1, 1), box=(1, 1, 1)),
        Identity(shape=(2, 3, 4)),
    ],
)
def test_coding_on_the_device_equals_numpys(codec, device):
    tokens = np.random.default_rng(0).standard_normal((3, codec.size), np.float32)
    on_device = coder(codec, torch.device(device))
    decoded = on_device.decode(torch.from_numpy(tokens).to(device))
    np.testing.assert_allclose(decoded.permute(0, 2, 3, 1).cpu(), codec.decode(tokens), atol=1e-5)
    values = torch.randn(decoded.shape, generator=torch.manual_seed(0))
    expected = codec.encode(values.permute(0, 2, 3, 1).numpy())
    np.testing.assert_allclose(on_device.encode(values.to(device)).cpu(), expected, atol=1e-4)


@devices
@pytest.mark.parametrize("junk", [torch.nan, torch.inf, 6e4])
@pytest.mark.parametrize("task", ["2-1", "3-1", "3-3"])
def test_masked_tokens_change_neither_loss_nor_gradient(cache, task, junk, device):
    data, rng = windows_of(cache, task, "train", torch.device(device)), np.random.default_rng(0)
    windows, model = rng.choice(len(data), 24), new_model(data)
    inputs = data.inputs(windows, model.draw(24, plan(token_dropout=0.2), rng))
    assert not inputs.mask.all() and any(target.values is not None for target in data.targets(windows))

    def run(inputs):
        model.zero_grad()
        loss = model.errors(model(inputs), data, windows, data.has_target(windows)).sum()
        loss.backward()
        return loss.detach(), gradient(model)

    streams = zip(data.layout.streams, inputs.tokens, strict=True)
    tokens = [tokens.masked_fill(~inputs.mask[:, stream.slots, None], junk) for stream, tokens in streams]
    exact = {"atol": 0, "rtol": 0} if device == "cpu" else {}  # a GPU sums in no fixed order
    torch.testing.assert_close(run(replace(inputs, tokens=tokens)), run(inputs), **exact)


def test_a_windows_prediction_does_not_depend_on_its_batch(cache):
    data = windows_of(cache, "3-3", "train")
    model, windows = new_model(data), np.array([5, 50])
    keep = model.draw(2, plan(token_dropout=0.5), np.random.default_rng(0))
    keep[1] = True
    alone = data.inputs(windows[:1], keep[:1])
    assert alone.mask.sum() < 0.9 * data.layout.slot_count  # so its gaps are closed
    together = model(data.inputs(windows, keep))
    torch.testing.assert_close(model(alone), [output[:1] for output in together])


@pytest.mark.parametrize("truncated", [False, True])
def test_the_loss_in_signal_space_agrees_with_the_papers(cache, truncated):
    layout = windows_of(cache, "2-3", "train").layout
    codec = layout.targets["equilibrium-psi"] if truncated else DCT3D.whole((65, 65, 5))
    torch.manual_seed(0)
    values, prediction = torch.randn(1, 5, 65, 65), torch.randn(1, codec.size, requires_grad=True)
    coefficients = torch.from_numpy(codec.encode(values.permute(0, 2, 3, 1).numpy()))
    yes = torch.tensor([True])
    whole = coefficient_error(coder(codec, CPU), prediction, Target(yes, coefficients))
    partial = coefficient_error(coder(codec, CPU), prediction, Target(~yes, coefficients, torch.tensor([0]), values))
    torch.testing.assert_close(whole, nn.functional.mse_loss(prediction, coefficients))
    torch.testing.assert_close(torch.autograd.grad(whole, prediction), torch.autograd.grad(partial, prediction))
    assert partial > whole if truncated else torch.isclose(partial, whole)


def test_each_output_is_averaged_over_the_windows_that_have_it():
    has_target = np.array([[1, 1, 0], [1, 0, 0], [1, 0, 0], [1, 1, 0]], bool)
    assert shares(has_target, np.ones(3)).tolist() == [1 / 8, 1 / 4, 0]
    assert shares(has_target, np.array([1.0, 3.0, 9.0])).tolist() == [1 / 16, 3 / 8, 0]


@pytest.mark.parametrize("through_numpy", [False, True])
def test_gaps_in_a_target_pull_the_prediction_nowhere(through_numpy):
    codec = DCT3D.whole((6, 1, 4))
    torch.manual_seed(0)
    values, prediction = torch.randn(1, 4, 6, 1), torch.randn(1, 24, requires_grad=True)
    values[:, :, 2] = torch.nan
    target = Target(torch.tensor([False]), torch.ones(1, 24), torch.tensor([0]), values)
    coefficient_error(Coder(codec) if through_numpy else coder(codec, CPU), prediction, target).backward()
    pull = np.abs(codec.decode(prediction.grad.numpy()))[0].max(axis=(1, 2))
    assert (pull > 1e-3).tolist() == [True, True, False, True, True, True] and pull[2] < 1e-6


def test_an_output_with_no_weight_or_a_dropped_target_teaches_nothing(cache):
    data = windows_of(cache, "1-2", "train")
    model, windows = new_model(data), np.arange(20, 60)

    def learning(**changes):
        Objective(model, data, plan(**changes), training=True).step(windows, np.random.default_rng(0))
        return [bool(gradient(adapter).any()) for adapter in model.adapters.values()]

    assert learning() == learning(target_dropout=0.5) == [True, True]
    assert learning(weights={"*lcfs_r": 0.0}) == [False, True]
    assert learning(target_dropout=0.999999) == [False, False]


def test_accumulated_batches_make_one_step_on_their_joint_gradient(cache):
    data = windows_of(cache, "2-2", "train")
    model, results, sizes = new_model(data), [], []
    model.register_forward_pre_hook(lambda _, args: sizes.append(len(args[0].mask)))
    for training in (plan(batch_size=32, min_steps=1), plan(batch_size=8, accumulate=4, min_steps=1)):
        windows = Batches(data, JOB.model_copy(update={"train": training})).of(epoch=0)[0]
        Objective(model, data, training, training=True).step(windows, np.random.default_rng(0))
        results.append(gradient(model))
    assert sizes == [32, 8, 8, 8, 8]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-3)


@devices
@pytest.mark.parametrize("task", ["2-1", "3-2"])
def test_a_split_batch_has_the_same_gradients(cache, task, device):
    data, results = windows_of(cache, task, "train", torch.device(device)), []
    model, windows = new_model(data), np.random.default_rng(0).choice(len(data), 40)
    for most in (40, 7):
        objective = Objective(model, data, JOB.train, training=True)
        objective.splitter = Splitter(most)
        results.append((objective.step(windows, np.random.default_rng(0)), gradient(model)))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-3)


def test_running_out_of_memory_halves_the_pieces_and_counts_nothing_twice(cache):
    data = windows_of(cache, "2-1", "train")
    model, windows = new_model(data), np.arange(40)
    objective = Objective(model, data, JOB.train, training=True)
    expected, calls = (objective.step(windows, np.random.default_rng(0)), gradient(model)), []

    def second_piece_fails(module, args):
        calls.append(len(args[0].mask))
        if len(calls) == 2:
            raise torch.OutOfMemoryError

    model.register_forward_pre_hook(second_piece_fails)
    objective.splitter = Splitter(20)
    torch.testing.assert_close((objective.step(windows, np.random.default_rng(0)), gradient(model)), expected)
    assert calls == [20, 20, 10, 10, 10, 10]


def test_the_papers_group_4_batch_is_split(cache):
    data, job = windows_of(cache, "4-1", "train"), load_recipe("default").job("FT-Base", "4-1")
    assert (data.layout.slot_count, job.train.batch_size) == (620, 256)
    assert Splitter.fitting(data, MMT(data.layout, job.model), training=True).most < 16


@devices
@pytest.mark.parametrize(("task", "raw"), [("2-3", False), ("3-2", False), ("4-5", False), ("3-1", True)])
def test_resident_tables_and_replayed_steps_give_the_gradients_of_plain_ones(cache, task, raw, device):
    objectives, rng = [], np.random.default_rng(0)
    for where, room in ((CPU, 0), (torch.device(device), 1 << 30)):
        data = windows_of(cache, task, "train", where, room=room, baseline=raw)
        torch.manual_seed(0)
        model = (CNN(data.layout) if raw else MMT(data.layout, JOB.model)).to(where)
        if raw:
            model.backbone[0].p = 0
        objectives.append(Objective(model, data, plan(target_dropout=0.2), training=True))
        objectives[-1].splitter.most = 100
        assert bool(data.resident) == bool(room)
    for step, count in enumerate([6, 6, 5, 6, 5, 5]):
        windows = rng.choice(len(data), count)
        results = [
            (one.step(windows, np.random.default_rng(step)).cpu(), gradient(one.model).cpu()) for one in objectives
        ]
        for plain, other in zip(*results, strict=True):
            assert (plain - other).norm() < 2e-3 * plain.norm()
    assert device == "cpu" or len(objectives[1].replayed._graphs) == 2


@pytest.mark.parametrize("task", ["2-1", "4-5"])
def test_a_step_on_resident_tables_never_looks_at_their_values(cache, task):
    """As a CUDA graph requires. Tensors on the meta device have shapes alone, so any look would raise."""
    data = windows_of(cache, task, "train", torch.device("meta"), room=1 << 30)
    model, windows = new_model(data), np.arange(4)
    errors = model.errors(model(data.inputs(windows)), data, windows, data.has_target(windows))
    errors.sum().backward()
    assert errors.is_meta and errors.shape == (len(data.layout.task.outputs),)


def test_flat_parameters_learn_as_separate_ones_do(cache):
    data, phase = windows_of(cache, "2-1", "train"), JOB.train.phases[0]
    ours, stock = new_model(data), new_model(data)
    learner = Learner(ours, data, phase, plan(clip=0.1))
    groups = [{"params": block.parameters(), "lr": phase.rates[name]} for name, block in stock.named_children()]
    optimizer = torch.optim.AdamW(groups, weight_decay=JOB.train.weight_decay)
    for step in range(3):
        learner.objective.step(np.arange(step, 200, 9), np.random.default_rng(0))
        for mine, theirs in zip(ours.parameters(), stock.parameters(), strict=True):
            theirs.grad = mine.grad.clone()
        assert nn.utils.clip_grad_norm_(stock.parameters(), 0.1) > 0.1
        optimizer.step()
        learner.update(1.0)
    torch.testing.assert_close(ours.state_dict(), stock.state_dict())


def test_dropout_takes_input_tokens_and_whole_chunks_but_no_actuator(cache):
    model, rng = new_model(windows_of(cache, "4-1", "train")), np.random.default_rng(0)
    tokens, chunks = (model.draw(500, plan(token_dropout=t, chunk_dropout=c), rng) for t, c in ((0.1, 0), (0, 0.1)))
    for keep in (tokens, chunks):
        assert keep[:, 420:].all()
        assert keep[:, :420].mean() == pytest.approx(0.9, abs=0.01)
    assert np.ptp(chunks[:, :420].reshape(500, 14, 30).astype(int), axis=1).max() == 0
    assert np.ptp(tokens[:, :420].reshape(500, 14, 30).astype(int), axis=1).max() == 1


def test_adapters_follow_the_papers_buckets():
    sizes = [load_recipe("default").job("FT-Base", task).model for task in ("1-1", "pretrain")]
    widths = [[size.adapter_width(k) for k in (64, 65, 512, 4096, 8192, 9216)] for size in sizes]
    assert widths == [[0, 32, 32, 64, 128, 192], [0] * 6]


def test_the_rate_warms_up_then_falls_as_a_cosine():
    rates = [schedule(step, 100, plan(warmup=0.04)) for step in (0, 3, 4, 52, 100)]
    assert rates == pytest.approx([0.25, 1, 1, 0.5, 0])
    assert {schedule(step, 100, plan(warmup=0.0, schedule="constant")) for step in (0, 50, 99)} == {1}


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.bfloat16, 0.06)])
def test_attention_with_dropout_has_the_gradient_of_the_plain_formula(dtype, tolerance):
    torch.manual_seed(0)
    q, k, v = leaves = [torch.randn(2, 3, 17, 8, dtype=dtype, requires_grad=True) for _ in range(3)]
    bias, weight = torch.where(torch.rand(2, 1, 1, 17) < 0.8, 0, -torch.inf).to(dtype), torch.randn(8, dtype=dtype)
    found = []
    for mix in (attend, lambda q, k, v, bias, p: dropout((q @ k.mT / 8**0.5 + bias).softmax(dim=-1), p) @ v):
        torch.manual_seed(1)
        mixed = mix(q, k, v, bias, 0.3)
        found.append([mixed, *torch.autograd.grad((mixed * weight).sum(), leaves)])
    torch.testing.assert_close(*found, atol=tolerance, rtol=tolerance)
