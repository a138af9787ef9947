"""Working as one of the processes that `torchrun` started. Alone, each function does the plain thing."""

import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch import distributed as dist

from tokacore.errors import UserError

T = TypeVar("T")


def rank() -> int:
    return dist.get_rank() if size() > 1 else 0


def size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


@contextmanager
def joined(device: torch.device) -> Iterator[None]:
    """Join the others, if there are any. Only the first process speaks."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or not dist.is_torchelastic_launched():
        yield
        return
    threading.Thread(target=_die_with, args=[os.getppid()], daemon=True).start()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    # Flags travel by gloo, so that agreeing never waits for a GPU. The others wait while the first fits codecs.
    dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo", timeout=timedelta(hours=2))
    with ExitStack() as stack:
        if rank():
            silence = stack.enter_context(open(os.devnull, "w"))
            stack.enter_context(redirect_stdout(silence))
            stack.enter_context(redirect_stderr(silence))
        yield
    dist.destroy_process_group()  # not after an error, when it could wait for those who wait for us


def _die_with(launcher: int) -> None:
    """A killed torchrun leaves its workers running, and they would keep the GPUs and the run's lock."""
    while os.getppid() == launcher:
        time.sleep(0.2)
    os._exit(1)


def once(work: Callable[[], T]) -> T:
    """Run `work`, which writes files or decides from them, in the first process. All get its result or its error."""
    if size() == 1:
        return work()
    outcome: list[Any] = [None, None]
    if not rank():
        try:
            outcome[0] = work()
        except (UserError, OSError) as error:
            outcome[1] = error
    dist.broadcast_object_list(outcome, device=torch.device("cpu"))
    result: T = outcome[0]
    if outcome[1]:
        raise outcome[1]
    return result


def total(values: Tensor) -> Tensor:
    """The sum over the processes, in place."""
    if size() > 1:
        dist.all_reduce(values)
    return values


def anyone(*flags: bool) -> list[bool]:
    """Whether each flag is set in some process."""
    return [bool(count) for count in (total(torch.tensor(flags, dtype=torch.int32)).tolist() if size() > 1 else flags)]


def share(tensors: Iterable[Tensor]) -> None:
    """Give everyone the first process's values."""
    for tensor in tensors if size() > 1 else ():
        dist.broadcast(tensor, 0)
