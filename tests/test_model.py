"""The transformer, its loss, and their masks."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from helpers import CPU, SMALL, windows_of
from tokacore.codecs import Codec
from tokatrain.backbone import Backbone, attend, dropout
from tokatrain.data import Target, draw_dropout
from tokatrain.decode import Decoder
from tokatrain.hardware import Splitter, window_bytes
from tokatrain.loss import Loss, weights
from tokatrain.mmt import MMT
from tokatrain.recipe import load_recipes
from tokatrain.train import Objective, schedule

EXACT = (*SMALL, "model.dropout=0", "model.attention_dropout=0", "train.precision=float32")
RECIPE = load_recipes("default", EXACT)["1-1"]
cuda = pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA"))
devices = pytest.mark.parametrize("device", ["cpu", cuda])


def gradient(model):
    return torch.cat([parameter.grad.ravel() for parameter in model.parameters()])


def new_model(data):
    torch.manual_seed(0)
    return MMT(data.layout, RECIPE.model).to(data.device)


@devices
@pytest.mark.parametrize("seed", range(4))
def test_the_backbone_equals_torchs_encoder(seed, device):
    torch.manual_seed(seed)
    size = RECIPE.model.model_copy(update={"layers": 1 + seed})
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
    mask = torch.tensor([True, True, False, True, True, False])[None, None, None]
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
        Codec(kind="dct3d", shape=(18, 1, 2500), box=(11, 1, 512)),
        Codec(kind="dct3d", shape=(3, 1, 301), box=(3, 1, 301)),
        Codec(kind="dct3d", shape=(65, 65, 5), box=(32, 16, 2), ranked=(0, 3, 17, 1000)),
        Codec(kind="dct3d", shape=(1, 1, 1), box=(1, 1, 1)),
        Codec(kind="identity", shape=(2, 3, 4), box=(2, 3, 4)),
    ],
)
def test_decoding_on_the_device_equals_scipys(codec, device):
    tokens = np.random.default_rng(0).standard_normal((3, codec.size), np.float32)
    decoded = Decoder(codec, torch.device(device))(torch.from_numpy(tokens).to(device))
    np.testing.assert_allclose(decoded.permute(0, 2, 3, 1).cpu(), codec.decode(tokens), atol=1e-5)


@devices
@pytest.mark.parametrize("junk", [torch.nan, torch.inf, 6e4])
@pytest.mark.parametrize("task", ["2-1", "3-1", "3-3"])
def test_masked_tokens_and_the_fill_of_targets_change_neither_loss_nor_gradient(cache, task, junk, device):
    data, rng = windows_of(cache, task, "train", torch.device(device)), np.random.default_rng(0)
    windows, model = rng.choice(len(data), 24), new_model(data)
    inputs, targets = data.inputs(windows, draw_dropout(data.layout, 24, 0.2, 0.2, rng)), data.targets(windows)
    assert not inputs.mask.all() and not all(target.measured.all() for target in targets)

    def run(inputs, targets):
        model.zero_grad()
        loss = Loss(data.layout, data.device)(model(inputs), targets).sum()
        loss.backward()
        return loss.detach(), gradient(model)

    streams = zip(data.layout.streams, inputs.tokens, strict=True)
    tokens = [tokens.masked_fill(~inputs.mask[:, stream.slots, None], junk) for stream, tokens in streams]
    filled = [replace(target, values=target.values.masked_fill(~target.measured, junk)) for target in targets]
    exact = {"atol": 0, "rtol": 0} if device == "cpu" else {}  # a GPU sums in no fixed order
    torch.testing.assert_close(run(replace(inputs, tokens=tokens), filled), run(inputs, targets), **exact)


def test_a_windows_prediction_does_not_depend_on_its_batch(cache):
    data = windows_of(cache, "3-3", "train")
    model, windows = new_model(data), np.array([5, 50])
    keep = draw_dropout(data.layout, 2, 0.5, 0, np.random.default_rng(0))
    keep[1] = True
    alone = data.inputs(windows[:1], keep[:1])
    assert alone.longest < 0.9 * data.layout.slot_count  # so its gaps are closed
    together = model(replace(data.inputs(windows, keep), longest=data.layout.slot_count))
    torch.testing.assert_close(model(alone), [output[:1] for output in together])


@pytest.mark.parametrize("truncated", [False, True])
def test_the_loss_in_signal_space_agrees_with_the_papers(cache, truncated):
    layout = windows_of(cache, "2-3", "train").layout
    codec = layout.targets["equilibrium-psi"] if truncated else Codec.whole((65, 65, 5))
    loss = Loss(layout.model_copy(update={"targets": {"equilibrium-psi": codec}}), CPU)
    torch.manual_seed(0)
    values, prediction = torch.randn(1, 5, 65, 65), torch.randn(1, codec.size, requires_grad=True)
    coefficients = torch.from_numpy(codec.encode(values[0].permute(1, 2, 0).numpy(), np.array([0])))
    one, none, measured = torch.tensor([0]), torch.arange(0), torch.ones_like(values, dtype=bool)
    whole = loss([prediction], [Target(one, coefficients, none, values[:0], measured[:0])])[0]
    partial = loss([prediction], [Target(none, coefficients[:0], one, values, measured)])[0]
    torch.testing.assert_close(whole, nn.functional.mse_loss(prediction, coefficients))
    torch.testing.assert_close(torch.autograd.grad(whole, prediction), torch.autograd.grad(partial, prediction))
    assert partial > whole if truncated else torch.isclose(partial, whole)


def test_each_output_is_averaged_over_the_windows_that_have_it():
    has_target = np.array([[1, 1, 0], [1, 0, 0], [1, 0, 0], [1, 1, 0]], bool)
    assert weights(has_target, CPU).tolist() == [1 / 8, 1 / 4, 0]


@devices
@pytest.mark.parametrize("task", ["2-1", "3-2"])
def test_a_split_batch_has_the_same_gradients(cache, task, device):
    data, rng = windows_of(cache, task, "train", torch.device(device)), np.random.default_rng(0)
    model, windows = new_model(data), rng.choice(len(data), 40)
    keep, results = draw_dropout(data.layout, 40, 0.1, 0.1, rng), []
    for most in (40, 7):
        objective = Objective(model, data, RECIPE, training=True)
        objective.splitter = Splitter(most)
        results.append((objective(windows, keep), gradient(model)))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-3)


def test_running_out_of_memory_halves_the_pieces_and_counts_nothing_twice(cache):
    data = windows_of(cache, "2-1", "train")
    model, windows = new_model(data), np.arange(40)
    objective = Objective(model, data, RECIPE, training=True)
    expected, calls = (objective(windows), gradient(model)), []

    def second_piece_fails(module, args):
        calls.append(len(args[0].mask))
        if len(calls) == 2:
            raise torch.OutOfMemoryError

    model.register_forward_pre_hook(second_piece_fails)
    objective.splitter = Splitter(20)
    torch.testing.assert_close((objective(windows), gradient(model)), expected)
    assert calls == [20, 20, 10, 10, 10, 10]


def test_the_papers_group_4_batch_is_split(cache):
    layout, recipe = windows_of(cache, "4-1", "train").layout, load_recipes("default")["4-1"]
    assert (layout.slot_count, recipe.train.batch_size) == (620, 256)
    assert Splitter.fitting(window_bytes(layout, recipe.model, CPU, training=True), CPU).most < 16


@devices
def test_tables_copied_to_the_device_give_the_same_batches(cache, device):
    mapped = windows_of(cache, "3-2", "train")
    resident = windows_of(cache, "3-2", "train", torch.device(device), resident_bytes=1 << 30)
    windows = np.random.default_rng(0).choice(len(mapped), 30)
    batches = [(data.inputs(windows).tokens, list(map(vars, data.targets(windows)))) for data in (mapped, resident)]
    assert resident._resident and not mapped._resident
    torch.testing.assert_close(*batches, atol=0, rtol=0, equal_nan=True, check_device=False)


def test_dropout_takes_input_tokens_and_whole_chunks_but_no_actuator(cache):
    layout, rng = windows_of(cache, "4-1", "train").layout, np.random.default_rng(0)
    tokens, chunks = (draw_dropout(layout, 500, *shares, rng) for shares in ((0.1, 0), (0, 0.1)))
    for keep in (tokens, chunks):
        assert keep[:, 420:].all()
        assert keep[:, :420].mean() == pytest.approx(0.9, abs=0.01)
    assert np.ptp(chunks[:, :420].reshape(500, 14, 30).astype(int), axis=1).max() == 0
    assert np.ptp(tokens[:, :420].reshape(500, 14, 30).astype(int), axis=1).max() == 1


def test_adapters_follow_the_papers_buckets():
    size = load_recipes("default")["1-1"].model
    assert [size.adapter_width(k) for k in (64, 65, 512, 4096, 8192, 9216)] == [0, 32, 32, 64, 128, 192]


def test_the_rate_warms_up_then_falls_as_a_cosine():
    shares = [schedule(step, 100, 0.04) for step in (0, 3, 4, 52, 100)]
    assert shares == pytest.approx([0.25, 1, 1, 0.5, 0])
