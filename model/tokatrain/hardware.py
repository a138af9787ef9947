"""Fitting the work to the device: precision, and how many windows go through the model at once."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self, TypeVar

import numpy as np
import torch

from tokacore.errors import UserError
from tokacore.memory import keep_freed_memory
from tokatrain.data import Index, WindowSet
from tokatrain.model import Model

# Small pieces stay in the CPU's caches. A fixed figure also keeps results independent of what else is running.
CPU_BYTES = 256 << 20
MOST_WINDOWS = 8192  # in a piece; well below the 65,535 that bounds a CUDA kernel's grid

T = TypeVar("T")


def pick_device(name: str) -> torch.device:
    keep_freed_memory()
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if "LOCAL_RANK" in os.environ and name.startswith("cuda"):  # under torchrun, a GPU for each process
        if name != "cuda":
            raise UserError(f"--device {name}: under torchrun, choose GPUs with CUDA_VISIBLE_DEVICES")
        name = f"cuda:{os.environ['LOCAL_RANK']}"
    kind, _, number = name.partition(":")
    if name != "cpu" and not (kind == "cuda" and (number or "0").isdecimal()):
        raise UserError(f"unknown device {name!r}: choose from auto, cpu, cuda, cuda:N")
    if kind == "cuda" and int(number or 0) >= torch.cuda.device_count():
        raise UserError(f"--device {name}: PyTorch sees {torch.cuda.device_count()} GPUs; pass --device auto")
    return torch.device(name)


def autocast(device: torch.device, precision: str) -> torch.autocast:
    """Emulated bfloat16 is slower than float32, so `auto` takes it only where the hardware has it."""
    cuda = device.type == "cuda"
    native = torch.cuda.get_device_capability(device)[0] >= 8 if cuda else torch.cpu._is_avx512_bf16_supported()
    return torch.autocast(
        device.type, torch.bfloat16, native if precision == "auto" else precision != "float32", cache_enabled=False
    )


def free_bytes(device: torch.device) -> int:
    """Free GPU memory. The CPU has none of its own: it reads the maps in place."""
    if device.type != "cuda":
        return 0
    torch.cuda.empty_cache()
    return int(torch.cuda.mem_get_info(device)[0])


@dataclass
class Splitter:
    """Cuts a set of windows into pieces that fit in memory."""

    most: int

    @classmethod
    def fitting(cls, data: WindowSet, model: Model | None, *, training: bool) -> Self:
        values = 6 * sum(math.prod(codec.shape) for codec in data.layout.targets.values())
        values += model.activations(data.device, training=training) if model else 0
        room = int(0.5 * (free_bytes(data.device) - data.resident)) if data.device.type == "cuda" else CPU_BYTES
        return cls(min(MOST_WINDOWS, max(1, room // (4 * values))))

    def run(self, count: int, work: Callable[[list[Index]], T], fewest: int = 1) -> T:
        """Call `work` with pieces of `range(count)`. If memory runs out, start it again with smaller ones."""
        while True:
            try:
                return work(np.array_split(np.arange(count), max(1, min(fewest, count), math.ceil(count / self.most))))
            except torch.OutOfMemoryError:
                if min(self.most, count) <= 1:
                    raise UserError("one window does not fit on the GPU: free it, or pass --device cpu") from None
                self.most = min(self.most, count) // 2
