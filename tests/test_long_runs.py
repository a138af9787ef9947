"""Stopping, being killed, diverging, and logging."""

import json
import random
import signal
import subprocess
import sys
import time

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from helpers import BRIEF, digests, invoke, refusal, sets, tokatrain, weights
from tokatrain.checkpoint import Checkpoint
from tokatrain.objective import Objective
from tokatrain.train import Trainer


def on_one_task(cache, out):
    return ["--tasks", "1-2", "--cache", cache, "--out", out]


def position(folder):
    with safe_open(folder / "checkpoint.safetensors", "pt") as file:
        return json.loads(file.metadata()["position"])


def log(folder):
    return [json.loads(line) | {"seconds": 0} for line in (folder / "log.jsonl").read_text().splitlines()]


def results(out):
    logs = [log(path.parent) for path in sorted(out.glob("**/log.jsonl"))]
    return digests(out, "**/*.safetensors"), digests(out, "**/*.csv"), logs


def test_after_kill_9_at_any_moment_the_same_command_ends_as_an_unbroken_one(cache, tmp_path):
    options = sets(*BRIEF, "train.epochs=4", "train.min_steps=8", "pretrain.epochs=2", "run.checkpoint_seconds=0.01")
    command = ["run", *options, "--tasks", "2-2", "--cache", cache, "--device", "cpu", "--out"]
    command = [sys.executable, "-m", "tokatrain", *command]  # always so, since sums depend on the number of threads
    subprocess.run([*command, tmp_path / "unbroken"], check=True)
    rng, run, killed = random.Random(0), tmp_path / "broken/default", 0
    for folder in ("FT-Base/task_pretrain", "FT-Base/task_2-2", "FT-Base/task_2-2", "CNN/task_2-2"):
        marks = [run / folder / name for name in ("checkpoint.safetensors", "weights.safetensors")]
        began = time.time()
        with subprocess.Popen([*command, tmp_path / "broken"]) as process:
            while process.poll() is None and not marks[1].exists() and not saved_since(marks[0], began):
                time.sleep(0.005)
            time.sleep(rng.uniform(0, 0.15))
            process.kill()
        killed += marks[0].exists()
    subprocess.run([*command, tmp_path / "broken"], check=True)
    assert killed
    assert results(tmp_path / "broken") == results(tmp_path / "unbroken")


def saved_since(path, moment):
    try:
        return path.stat().st_mtime > moment
    except FileNotFoundError:
        return False


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.parametrize("model", ["FT-Base", "CNN", "Plus"])
def test_a_signal_saves_at_once_and_no_step_is_taken_twice(cache, tmp_path, monkeypatch, model, number):
    command = ["run", "--recipe", "plus", *sets(*BRIEF), "--models", model, "--tasks", "1-2", "--cache", cache]
    command += ["--device", "cpu", "--out"]
    tokatrain(*command, tmp_path / "unbroken")
    steps, step, total = [], Objective.step, {"FT-Base": 9, "CNN": 6, "Plus": 6}[model]

    def interrupted(self, *args):
        steps.append(self)
        signal.raise_signal(number)
        return step(self, *args)

    monkeypatch.setattr(Objective, "step", interrupted)
    for _ in range(total):
        stopped = invoke("tokatrain", *command, tmp_path / "broken")
        assert stopped.exit_code == 128 + number and "Repeat the command to carry on" in stopped.stderr
    tokatrain(*command, tmp_path / "broken")
    assert len(steps) == total
    assert results(tmp_path / "broken") == results(tmp_path / "unbroken")


@pytest.mark.parametrize(("seconds", "saved"), [(300, (1, 0)), (1e-6, (1, 1))])
def test_a_non_finite_loss_names_the_step_and_signal_and_keeps_the_last_good_checkpoint(
    cache, tmp_path, monkeypatch, seconds, saved
):
    steps, step = [], Objective.step

    def fifth_diverges(self, *args):
        steps.append(self)
        if len(steps) == 5:
            list(self.model.adapters.values())[1][-1].bias.data.fill_(torch.inf)
        return step(self, *args)

    monkeypatch.setattr(Objective, "step", fifth_diverges)
    options = [*sets(*BRIEF, f"run.checkpoint_seconds={seconds}"), *on_one_task(cache, tmp_path)]
    assert "the loss of equilibrium-lcfs_z is not finite at step 5" in refusal(
        "tokatrain", "run", "--models", "Scratch", *options
    )
    folder = tmp_path / "default/Scratch/task_1-2"
    assert (len(position(folder)["epochs"]), position(folder)["steps"]) == saved
    assert all(value.isfinite().all() for value in load_file(folder / "checkpoint.safetensors").values())


def test_weights_that_a_step_spoiled_are_never_saved(cache, tmp_path, monkeypatch):
    step = Objective.step

    def infinite_gradient(self, *args):
        loss = step(self, *args)
        self.model.encoder.cls.grad.fill_(torch.inf)
        return loss

    monkeypatch.setattr(Objective, "step", infinite_gradient)
    options = [*sets(*BRIEF, "run.checkpoint_seconds=1e-6"), *on_one_task(cache, tmp_path)]
    assert "weights are not finite after step 1" in refusal("tokatrain", "run", "--models", "Scratch", *options)
    assert not digests(tmp_path, "**/*.safetensors")


def test_each_stage_stops_early_and_the_best_weights_of_all_are_kept(cache, tmp_path, monkeypatch):
    options = [*sets(*BRIEF, "finetune.epochs=20", "train.patience=2"), "--cache", cache, "--out", tmp_path]
    tokatrain("pretrain", *options)
    losses, seen, end = iter([3.0, 2.0, 4.0, 4.0, 5.0, 1.0, 2.0, 1.0]), [], Checkpoint.end_epoch

    def remember(self, loss):
        seen.append({name: value.cpu().clone() for name, value in self._model.state_dict().items()})
        return end(self, loss)

    monkeypatch.setattr(Trainer, "_validate", lambda *_: next(losses))
    monkeypatch.setattr(Checkpoint, "end_epoch", remember)
    tokatrain("train", "--models", "FT-Base", "--tasks", "1-2", *options)
    folder = tmp_path / "default/FT-Base/task_1-2"
    assert [epoch["stage"] for epoch in log(folder)] == [1] * 4 + [2] * 4
    torch.testing.assert_close(weights(folder), seen[5], atol=0, rtol=0)


def test_tensorboard_gets_the_losses_of_the_log(cache, tmp_path):
    tokatrain("train", *sets(*BRIEF), "--models", "CNN", "--tensorboard", *on_one_task(cache, tmp_path))
    folder = tmp_path / "default/CNN/task_1-2"
    events = EventAccumulator(str(folder / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("loss")] == [1, 2, 3, 4, 5, 6]
    assert [event.value for event in events.Scalars("val_loss")] == pytest.approx([e["val_loss"] for e in log(folder)])
