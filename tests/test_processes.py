"""Two CPU processes under `torchrun`, against one."""

import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from helpers import BRIEF, CPU, digests, gradient, read_csv, sets, tokatrain, weights, windows_of
from tokatrain import team
from tokatrain.cnn import CNN
from tokatrain.mmt import MMT
from tokatrain.objective import Objective
from tokatrain.recipe import load_recipe

EXACT = (*BRIEF, "model.dropout=0", "model.attention_dropout=0", "train.precision=float32", "train.target_dropout=0.3")


def torchrun(*args):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = ["--master-addr", "127.0.0.1", "--master-port", probe.getsockname()[1]]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2, *address, *args]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    return subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True, env=environment)


def wait_for(process, path):
    while process.poll() is None and not path.exists():
        time.sleep(0.005)


def gradients(cache):
    """Of uneven batches, in pieces, whose windows lack various targets; and of a batch too small to share."""
    data, job, found = windows_of(cache, "2-1", "train"), load_recipe("default", EXACT).job("Scratch", "2-1"), {}
    torch.manual_seed(0)
    for name, model in {"MMT": MMT(data.layout, job.model), "CNN": CNN(data.layout)}.items():
        objective = Objective(model, data, job.train, training=True)
        objective.splitter.most = 8 if team.size() > 1 else 100
        if name == "CNN":  # batch norm and dropout depend on the piece by design
            model.train = lambda _: None
            for child in model.children():
                child.eval()
        for count in (41, 1):
            objective.step(np.random.default_rng(count).choice(len(data), count), np.random.default_rng(0))
            found[f"{name} {count}"] = gradient(model)
    job = load_recipe("plus", EXACT).job("Plus", "2-1")
    objective = Objective(model := MMT(data.layout, job.model), data, job.train, training=True)
    for epoch in range(2):  # the second weighs each shot by its errors in the first
        data.shift(rng := np.random.default_rng(epoch))
        objective.step(rng.choice(len(data), 41), rng)
        found[f"Plus {epoch}"], found[f"scores {epoch}"] = gradient(model), objective.shots.end_epoch()
    return found


def test_two_processes_have_the_gradient_of_one_on_the_joint_batch(cache, tmp_path):
    with torchrun(__file__, cache, tmp_path) as process:
        assert process.wait() == 0
    expected = gradients(cache)
    assert all(value.any() for value in expected.values())
    for rank in (0, 1):
        torch.testing.assert_close(load_file(tmp_path / str(rank)), expected, atol=1e-5, rtol=1e-3)


def test_a_run_speaks_once_scores_each_window_once_and_survives_signals(cache, tmp_path):
    options = [
        *sets(*EXACT, "train.epochs=4", "train.min_steps=8", "cnn.epochs=9"),
        "--tasks",
        "2-2",
        "--cache",
        cache,
        "--device",
        "cpu",
        "--out",
    ]
    with torchrun("-m", "tokatrain", "run", *options, tmp_path / "two") as process:
        assert process.communicate()[0].count("lower is better") == 1 and process.returncode == 0

    tokatrain("run", *options, tmp_path / "one")
    one, two = (weights(tmp_path / name / "default/FT-Base/task_2-2") for name in ("one", "two"))
    torch.testing.assert_close(two, one, atol=2e-3, rtol=0)
    for model in ("FT-Base", "CNN"):
        folder = tmp_path / "two/default" / model
        tokatrain("evaluate", "--model", folder, "--cache", cache, "--device", "cpu", "--out", tmp_path / model)
        shared, alone = (read_csv(at / "task_2-2/shots_metrics.csv") for at in (folder, tmp_path / model))
        assert [row["n_windows"] for row in shared] == [row["n_windows"] for row in alone]
        assert [float(row["NRMSE_mean"]) for row in shared] == pytest.approx(
            [float(row["NRMSE_mean"]) for row in alone], rel=1e-4
        )

    folder = tmp_path / "stopped/default/CNN/task_2-2"
    with torchrun("-m", "tokatrain", "run", *options, tmp_path / "stopped") as process:
        wait_for(process, folder.parents[1] / "FT-Base/task_2-2/log.jsonl")
        process.send_signal(signal.SIGTERM)
    assert (folder.parents[1] / "FT-Base/task_2-2/checkpoint.safetensors").exists()
    with torchrun("-m", "tokatrain", "run", *options, tmp_path / "stopped") as process:
        wait_for(process, folder / "run.json")
        process.kill()
        assert "lower is better" not in process.stdout.read()  # which ends when the workers have
    with torchrun("-m", "tokatrain", "run", *options, tmp_path / "stopped") as process:
        assert process.wait() == 0
    assert digests(tmp_path / "stopped", "**/weights.*") == digests(tmp_path / "two", "**/weights.*")


if __name__ == "__main__":
    with team.joined(CPU):
        save_file(gradients(Path(sys.argv[1])), Path(sys.argv[2]) / str(team.rank()))
