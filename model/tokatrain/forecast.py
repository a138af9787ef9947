"""How long a plan will take, from timing a few steps of each training."""

import math
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from tokacore.store import Store
from tokatrain import team
from tokatrain.coders import has_gradient
from tokatrain.data import WindowSet
from tokatrain.hardware import Splitter
from tokatrain.job import Codecs
from tokatrain.pca import PCA
from tokatrain.plan import Item
from tokatrain.predictors import trained
from tokatrain.train import Learner

SHORT_STEPS = 100  # a plan with fewer is over about as soon as it could be timed


def forecast(items: list[Item], cache: Path, device: torch.device, *, scoring: bool) -> str:
    seconds: dict[str, float] = {}
    for item in items:
        seconds[item.model] = seconds.get(item.model, 0) + _seconds(item, cache, device, scoring)
    shares = ", ".join(f"{model} {_duration(value)}" for model, value in seconds.items())
    extra = ", and the time to fit codecs" * any(item.run.job.codecs != Codecs() for item in items)
    return f"Expect about {_duration(sum(seconds.values()))} ({shares}){extra}; less if trainings stop early."


def _seconds(item: Item, cache: Path, device: torch.device, scoring: bool) -> float:
    """The recipe's codecs are not fitted yet, so it is timed with the cache's, or with a stand-in."""
    run, plan = item.run, item.run.job.train
    layout = run.job.signals.of(WindowSet(cache, run.stores["train"], device).stored)
    if plan.loss == "score":  # which needs no table of coefficients
        stand_ins = {name: codec.largest() for name, codec in run.layout.targets.items() if isinstance(codec, PCA)}
        layout = layout.model_copy(update={"targets": layout.targets | stand_ins})
    data = WindowSet(cache, run.stores["train"], device, layout=layout, baseline=run.job.is_cnn)
    if not all(map(has_gradient, layout.targets.values())):
        plan = plan.model_copy(update={"loss": "squared"})
    model = run.model_copy(update={"layout": layout}).new_model().to(device)
    learner, rng = Learner(model, data, plan.phases[-1], plan), np.random.default_rng(0)
    objective = learner.objective

    batch = math.ceil(item.windows * plan.epochs / item.steps)
    piece = rng.choice(len(data), math.ceil(batch / math.ceil(batch / (objective.splitter.most * team.size()))))
    step = _timed(lambda: objective.step(piece, rng), device) * batch / len(piece) + _timed(
        lambda: learner.update(0), device
    )

    some = np.arange(min(len(data), batch, Splitter.fitting(data, model, training=False).most))
    predict = trained(model, plan.precision, device)
    with torch.no_grad():
        each = _timed(lambda: predict(data, some), device) / len(some) / team.size()
    counts = {split: len(Store(cache / path)["cut"]) for split, path in run.stores.items()}
    validation = counts.get("val", 0) * len(data) / max(1, counts["train"])  # the CNN's are at another stride
    epoch = step * item.steps / plan.epochs + each * validation
    return epoch * (plan.epochs - item.done) + each * counts.get("test", 0) * scoring


def _timed(work: Callable[[], object], device: torch.device) -> float:
    """The second call, since the first pays for reading and for choosing kernels."""
    for _ in range(2):
        began = time.perf_counter()
        work()
        torch.get_device_module(device).synchronize(device)
    return time.perf_counter() - began


def _duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"
