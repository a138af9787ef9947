"""The stages of one task through the Python interface: ours, and plain baselines of the same work."""

import math
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import nn

from mastprep.dataset import open_dataset
from mastprep.settings import Settings
from mastprep.tune import samples, spectrum_of
from tokacore.cache import Manifest
from tokacore.encode import token_rows, window_rows
from tokatrain.data import WindowSet
from tokatrain.hardware import Splitter, autocast, free_bytes
from tokatrain.mmt import MMT
from tokatrain.objective import Batches
from tokatrain.predictors import trained
from tokatrain.recipe import load_recipe
from tokatrain.scores import score
from tokatrain.train import Trainer

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import reference

CPU_TOKENS = 10_000  # in a batch at most, or plain attention's weights would not fit in a laptop's memory


def timed(work: Callable[[], object], least: float = 0.05) -> float:
    """Seconds a call, over at least that long."""
    calls, began = 0, time.perf_counter()
    while time.perf_counter() - began < least or not calls:
        work()
        calls += 1
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    return (time.perf_counter() - began) / calls


class Ours:
    """Each stage returns its seconds for a shot or a window, or None if it does not apply."""

    sets: tuple[str, ...] = ()

    def __init__(self, cache: Path, task: str, device: torch.device) -> None:
        manifest, self.device, on_cpu = Manifest.load(cache), device, device.type == "cpu"
        room = free_bytes(device) // 4
        sets = {split: WindowSet(cache, path, device, room) for split, path in manifest.tasks[task].items()}
        self.data, self.test, self.layout = sets["train"], sets.get("test"), sets["train"].layout
        self.recipe = load_recipe("default", ("train.min_steps=1", f"train.epochs={1 if on_cpu else 3}", *self.sets))
        self.job = self.recipe.job("FT-Base" if task == "pretrain" else "Scratch", task)
        self.size = self.job.train.batch_size
        if on_cpu:  # an epoch of a few shots, so that it takes seconds
            self.size = min(self.size, CPU_TOKENS // self.layout.slot_count)
            shots = max(1, round(self.size * len(self.data.store["shot"]) / len(self.data)))
            plan = self.job.train.model_copy(update={"batch_size": self.size, "shots": shots})
            self.job = self.job.model_copy(update={"train": plan})
        self.batches, self.rng = Batches(self.data, self.job), np.random.default_rng(0)
        self.scored = np.arange(min(len(self.test), self.size if on_cpu else 16 * self.size)) if self.test else None
        with open_dataset(Settings.parse(manifest.settings, cache), cache) as dataset:
            scorable = self.data.having(self.layout.task.outputs if self.test else ())
            most = np.argsort(-np.bincount(self.data.shot[scorable]), kind="stable")
            self.shot_number = int(most[len(most) // 4])  # a little longer than the median
            self.shot, *_ = dataset.reader.read(dataset.shots["train"][self.shot_number], list(self.layout.signals))
        self.model = self.new_model().to(device)

    def new_model(self) -> nn.Module:
        return MMT(self.layout, self.job.model)

    def tokenise(self, test: bool = False) -> float | None:
        def work() -> None:
            shot, layout = {name: replace(timeline) for name, timeline in self.shot.items()}, self.layout  # uncached
            for name, codec in layout.tokens.items():
                token_rows(layout.protocol, layout.signals[name], layout.chunking, codec, shot[name], test)
            window_rows(layout, shot, test)

        return timed(work)

    def tokenise_test(self) -> float | None:
        return self.tokenise(test=True) if self.test else None

    def tune(self) -> float | None:
        """The pass that chooses the sizes."""

        def work() -> None:
            shot, layout = {name: replace(timeline) for name, timeline in self.shot.items()}, self.layout
            for (task, name), starts in samples(shot, [layout]).items():
                spectrum_of((layout.targets if task else layout.tokens)[name], shot[name], starts)

        return timed(work)

    def assemble(self) -> float | None:
        pieces = math.ceil(self.size / Splitter.fitting(self.data, self.model, training=True).most)

        def work() -> None:
            for windows in np.array_split(self.rng.integers(len(self.data), size=self.size), pieces):
                self.data.inputs(windows, self.model.draw(len(windows), self.job.train, self.rng))
                self.data.targets(windows, self.data.has_target(windows))

        return timed(work) / self.size

    def train(self) -> float | None:
        """The last epoch, as the trainer logs it."""
        with tempfile.TemporaryDirectory() as folder:
            trainer = Trainer(Path(folder), self.job, self.model, self.data, None, self.recipe.options)
            trainer.run("")
        return trainer.state.at.epochs[-1].seconds / len(self.batches.windows)

    def evaluate(self) -> float | None:
        if not self.test:
            return None
        predictors = {"": trained(self.model, self.job.train.precision, self.device)}
        splitter, outputs = Splitter.fitting(self.test, self.model, training=False), self.layout.task.outputs
        return timed(lambda: score(self.test, predictors, splitter, outputs, self.scored)) / len(self.scored)

    def one_window(self) -> float | None:
        batch, model = self.data.inputs(np.array([len(self.data) // 2])), self.model.eval()
        with torch.inference_mode(), autocast(self.device, self.job.train.precision):
            return timed(lambda: model(batch))


class _StockBackbone(nn.Module):
    def __init__(self, size) -> None:
        super().__init__()
        layer = nn.TransformerEncoderLayer(size.width, size.heads, size.feedforward, size.dropout, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, size.layers, enable_nested_tensor=False)

    def forward(self, x: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        return self.encoder(x, src_key_padding_mask=~mask)[:, 0]


class Plain(Ours):
    """The tests' tokeniser, which takes one window at a time, and torch's own encoder in float32 in our trainer."""

    sets = ("train.precision=float32",)

    def new_model(self) -> nn.Module:
        model = super().new_model()
        model.backbone = _StockBackbone(self.job.model)
        return model

    def tokenise(self, test: bool = False) -> float | None:
        """It knows only test windows, and is timed on one in fifty."""
        if not test:
            return None
        layout, count, began = self.layout, 0, time.perf_counter()
        windows = [one for *_, one in reference.windows(layout.task, layout.protocol.name, layout.signals, self.shot)]
        windowing, began = time.perf_counter() - began, time.perf_counter()
        for window in windows[::50]:
            for role, name, slots in layout.streams:
                codec, count = layout.tokens[name], slots.stop - slots.start
                for chunk in reference.chunks(window[role, name], codec.shape[2], codec.shape[2], count):
                    reference.encode(chunk, codec)
        return windowing + (time.perf_counter() - began) * len(windows) / max(1, len(windows[::50]))

    def tune(self) -> float | None:
        return None

    assemble = tune
