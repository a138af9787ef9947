"""TokaMark's baseline."""

import numpy as np
import pytest
import torch

from helpers import BRIEF, CPU, devices, mastprep, nrmse, sets, tokatrain, windows_of
from tokacore.catalogue import protocols, signals
from tokacore.chunks import Chunking
from tokacore.layout import Layout
from tokacore.tasks import select, tasks
from tokacore.windows import length
from tokatrain.cnn import CNN
from tokatrain.convolutions import Convolution, InputNorm, Pool, Transposed
from tokatrain.objective import Batches
from tokatrain.recipe import load_recipe

PARAMETERS = [342_799, 239_362, 256_961, 435_958, 277_126, 294_725, 158_046, 761_685, 336_095]
PARAMETERS += [1_518_358, 1_571_578, 672_277, 687_509, 4_741_014]
TASKS = select("group1,group2,group3,group4")


def new_cnn(task, protocol):
    protocol = protocols()[protocol]
    return CNN(
        Layout(
            task=tasks()[task], protocol=protocol, chunking=Chunking(), signals=signals(protocol), tokens={}, targets={}
        )
    )


def test_parameter_counts_are_the_published_ones():
    assert [sum(p.numel() for p in new_cnn(task, "paper").parameters()) for task in TASKS] == PARAMETERS


@devices
@pytest.mark.parametrize("protocol", ["revised", "paper"])
def test_every_task_trains_on_a_single_window(protocol, device):
    for task in TASKS:
        model = new_cnn(task, protocol).to(device)
        layout = model.layout
        outputs = model([torch.randn(1, *model.extents[column], 1, device=device) for column in layout.task.given])
        for name, output in zip(layout.task.outputs, outputs, strict=True):
            assert output.shape == (1, length(layout.task, "output", layout.signals[name]), *layout.signals[name].shape)
        sum(output.square().mean() for output in outputs).backward()
        assert all(p.grad.isfinite().all() for p in model.parameters())


@pytest.mark.parametrize("extent", [(1,), (20,), (21,), (22,), (5, 18), (7, 1), (5, 9, 4), (1, 6, 2)])
def test_the_layers_equal_torchs(extent):
    torch.manual_seed(0)
    x, dims, functions = torch.randn(2, *extent, 4), len(extent), torch.nn.functional
    down, wider = Convolution(dims, 4, 6), tuple(3 * n - 1 - n % 2 for n in extent)
    up, first = Transposed(4, 6, wider), x.movedim(-1, 1)
    expected = [
        getattr(functions, f"conv{dims}d")(first, down.weight, down.bias, 3, 1),
        getattr(functions, f"conv_transpose{dims}d")(first, up.weight, up.bias, 3, 1, 1)[(..., *map(slice, wider))],
        getattr(functions, f"max_pool{dims}d")(first, 2, 2, 1),
    ]
    torch.testing.assert_close([layer(x).movedim(-1, 1) for layer in (down, up, Pool())], expected)


@pytest.mark.parametrize("n", range(1, 8))
def test_a_transposed_convolution_is_cut_to_any_length(n):
    x, up = torch.randn(2, n // 3 + 1, 4), Transposed(4, 6, (n,))
    expected = torch.nn.functional.conv_transpose1d(x.mT, up.weight, up.bias, 3, 1, 1)[..., :n]
    torch.testing.assert_close(up(x).mT, expected)


def test_an_inputs_statistics_remember_a_rare_burst():
    torch.manual_seed(0)
    norm, batches = InputNorm(1), 1e-3 * torch.randn(200, 4, 1, 50)
    batches[3, 0, 0, 0] = 300
    for batch in batches:
        torch.testing.assert_close(norm(batch), torch.nn.BatchNorm1d(1)(batch))
    assert norm.eval()(batches.flatten(0, 1)).std().item() == pytest.approx(1, abs=0.01)


def test_a_long_history_is_cut_to_its_last_50_ms(cache):
    data, windows = windows_of(cache, "4-4", "test"), np.array([0, 100])
    model = CNN(data.layout)
    batch = dict(zip(data.layout.task.given, model.read(data, windows), strict=True))
    for column, samples in {("input", "summary-ip"): 200, ("actuator", "summary-power_nbi"): 600}.items():
        assert torch.equal(batch[column][..., 0], data.values(*column, windows)[:, -samples:, 0, 0].nan_to_num(0))


@pytest.mark.parametrize(("task", "samples"), [("2-1", 20), ("4-4", 100)])
def test_it_trains_at_its_own_stride_on_windows_that_pass_the_test_filter(cache, task, samples):
    data = windows_of(cache, task, "train", CPU, baseline=True)
    windows = np.arange(len(data))
    assert np.median(np.diff(data.slices("output", "summary-ip", windows).start)) == samples
    for name in data.layout.task.outputs:
        assert data.values("output", name, windows).isfinite().flatten(1).any(dim=1).all()


def test_a_batch_is_all_the_windows_of_its_shots_unless_it_must_shrink(cache):
    data = windows_of(cache, "2-2", "train", CPU, baseline=True)
    for min_steps, mixed in ((1, False), (32, True)):
        job = load_recipe("default", ("cnn.batch_size=4", f"cnn.min_steps={min_steps}")).job("CNN", "2-2")
        batches = Batches(data, job).of(epoch=0)
        assert sorted(np.concatenate(batches)) == list(range(len(data)))
        shots = [len(set(data.shot[batch])) for batch in batches]
        assert min(shots) > 4 if mixed else max(shots) == 4 and sum(shots) == len(set(data.shot))


def test_it_beats_the_mean_on_held_out_shots(cache, tmp_path):
    tokatrain("run", "--recipe", "demo", "--models", "CNN", "--tasks", "1-2,3-1", "--cache", cache, "--out", tmp_path)
    model, mean = nrmse(tmp_path / "demo/CNN"), nrmse(tmp_path / "demo/mean")
    assert all(model[task] < 0.75 * mean[task] for task in mean), (model, mean)


def test_the_whole_experiment_runs_under_the_paper_protocol(few, tmp_path):
    mastprep("build", "--tasks", "1-3,4-5,pretrain", "--protocol", "paper", "--source", few, "--cache", tmp_path)
    tokatrain("run", *sets(*BRIEF, "train.epochs=1"), "--cache", tmp_path, "--out", tmp_path / "runs")
    assert {"task_1-3", "task_4-5"} <= nrmse(tmp_path / "runs/default/CNN").keys()
    assert "0.2552" in (tmp_path / "runs/default/report/table2.md").read_text()  # the CNN's published score on 1-3
