"""What each input is worth to a trained model: the error that losing it causes."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from tokacore.errors import UserError, unknown
from tokacore.prepare import Floats
from tokacore.terminal import note, progress
from tokatrain import team
from tokatrain.blind import Blind
from tokatrain.evaluation import Evaluator, check_stores, hold, scorable
from tokatrain.hardware import Splitter
from tokatrain.job import chosen
from tokatrain.predictors import trained
from tokatrain.report.sensors import Loss, Sensors
from tokatrain.results import task_folder
from tokatrain.runs import Run
from tokatrain.scores import score


@dataclass(frozen=True)
class Sweep:
    evaluator: Evaluator
    every: int  # one window in this many is scored
    channels: tuple[str, ...]  # signals, or patterns, whose channels are also dropped one by one

    def run(self, model: Path, wanted: str | None) -> dict[str, Sensors]:
        """Write each task's ranking into its folder."""
        cache, split, found = self.evaluator.cache, self.evaluator.split, {}
        root, runs = scorable(cache, model, wanted, split)
        given = sorted({name for run in runs.values() for name in run.layout.tokens})
        for word in self.channels:
            if not chosen(given, (word,)):
                raise UserError(f"--channels: {unknown('input', word, given)}")
        check_stores(cache, [run.stores[split] for run in runs.values() if split in run.stores], root)
        with hold(root):
            for name, run in runs.items():
                if sensors := self._task(run.restored(folder := task_folder(root, name)), folder):
                    team.once(partial(sensors.save, folder))
                    found[name] = sensors
        return found

    def _task(self, run: Run, folder: Path) -> Sensors | None:
        layout, data = run.layout, self.evaluator.open(run.stores, run.layout, raw=run.raw)
        if isinstance(data, str):
            note(f"Task {layout.task.name} has {data}.")
            return None
        model, outputs = run.model(folder), layout.task.outputs
        predictors = {"the model": trained(model, run.job.train.precision, data.device)}
        splitter, windows = Splitter.fitting(data, model, training=False), data.having(outputs)[:: self.every]

        def nrmse(blind: Blind) -> Floats:
            """Of each shot."""
            (scores,) = score(data.without(blind), predictors, splitter, outputs, windows).values()
            return np.asarray(scores.by_shot()[2][..., 0].mean(axis=1))

        blinds = {(name, ""): Blind(signals=(name,)) for name in layout.tokens}
        for name in chosen(layout.tokens, self.channels) if self.channels else ():
            signal = layout.signals[name]
            labels = signal.stored.channels or range(signal.shape[0]) if signal.shape[0] > 1 else ()
            blinds |= {(name, str(label)): Blind(channels={name: (i,)}) for i, label in enumerate(labels)}
        whole = nrmse(Blind())
        bar = progress(f"Sweeping {layout.task.name}", len(blinds), "input", iterable=blinds.items(), delay=2)
        losses = [Loss(signal=name, channel=label, by_shot=nrmse(blind).tolist()) for (name, label), blind in bar]
        return Sensors(
            identity=run.identity,
            caveats=self.evaluator.origin("", data, run).caveats,
            windows=len(windows),
            by_shot=whole.tolist(),
            losses=sorted(losses, key=lambda loss: -sum(loss.by_shot)),
        )
