"""What a training tells the outside, and hears from it: progress, TensorBoard, and requests to stop."""

import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokacore.terminal import progress
from tokatrain import team


@dataclass
class Monitor:
    bar: Any
    board: Any = None
    stop: int = 0  # the signal that was received

    def record(self, step: int, values: dict[str, float]) -> None:
        for name, value in values.items() if self.board else ():
            self.board.add_scalar(name, value, step)


@contextmanager
def monitoring(title: str, folder: Path, steps: int, done: int, *, tensorboard: bool) -> Iterator[Monitor]:
    with ExitStack() as stack:
        monitor = Monitor(stack.enter_context(progress(title, steps, "step", initial=done)))
        if tensorboard and not team.rank():
            from torch.utils.tensorboard import SummaryWriter

            writer = SummaryWriter(folder / "tensorboard", purge_step=done + 1, flush_secs=20)
            monitor.board = stack.enter_context(writer)

        def ask_to_stop(number: int, _: object) -> None:
            monitor.stop = number
            signal.signal(signal.SIGINT, signal.default_int_handler)  # a second Ctrl-C does not wait

        for number in (signal.SIGTERM, signal.SIGINT):
            stack.callback(signal.signal, number, signal.signal(number, ask_to_stop))
        yield monitor
    if monitor.stop:  # it came too late for a checkpoint, but must not be lost
        signal.raise_signal(monitor.stop)
