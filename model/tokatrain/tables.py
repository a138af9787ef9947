"""A store's tables as tensors: the maps themselves, or copies on the device."""

import warnings
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

BLOCK_BYTES = 64 << 20  # copied at once

Numbers = NDArray[Any] | Tensor


def table_on(device: torch.device, array: NDArray[Any]) -> Tensor:
    """It has at least one row, so that there is something to read and mask."""
    with warnings.catch_warnings(action="ignore"):  # that the map is read-only; nothing writes to it
        mapped = torch.from_numpy(array)
    if not len(mapped):
        return mapped.new_zeros(1, *mapped.shape[1:], device=device)
    if device.type == "cpu":
        return mapped
    copy, block = torch.empty_like(mapped, device=device), max(1, BLOCK_BYTES // array[:1].nbytes)
    for there, here in zip(copy.split(block), mapped.split(block), strict=True):
        there.copy_(here)
    return copy


def sent(device: torch.device, numbers: Numbers) -> Tensor:
    """Through pinned memory, so that the host does not wait for the device's queue."""
    tensor = torch.as_tensor(numbers)
    if tensor.is_cpu and device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def take(table: Tensor, rows: Tensor) -> Tensor:
    """Rows that do not exist give those of others, which callers mask."""
    return table.index_select(0, rows.clamp(0, len(table) - 1).view(-1)).view(*rows.shape, *table.shape[1:])


def stretches(table: Tensor, starts: Tensor, count: int) -> Tensor:
    """(len(starts), count, ...), each in one copy. The same goes for those that pass the table's ends."""
    every = table.view(-1).unfold(0, count * table[0].numel(), table[0].numel())
    return take(every, starts).view(len(starts), count, *table.shape[1:])


def within(table: Tensor, samples: Tensor, start: Tensor, first: Tensor, end: Tensor) -> Tensor:
    """(len(start), len(samples), ...): those samples from each start, and NaN outside its rows `first` to `end`."""
    rows = start[:, None] + samples
    outside = (rows < first[:, None]) | (rows >= end[:, None])
    return take(table, rows).masked_fill_(outside[..., None, None], torch.nan)
