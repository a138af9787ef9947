"""Replaying a function as a CUDA graph. A small model's kernels take less time to run than Python takes to launch."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

MOST_GRAPHS = 8


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    arguments: list[Tensor]
    result: Tensor


class Replayed:
    """For each set of shapes, the first call is plain, and the second is recorded for all later ones.

    The function must launch the same kernels for the same shapes, and never wait for the device.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)
        self._graphs: dict[tuple[torch.Size, ...], _Graph] = {}
        self._seen: set[tuple[torch.Size, ...]] = set()

    def __call__(self, function: Callable[..., Tensor], *arguments: Tensor) -> Tensor:
        """`function` must always be the same. Kept here, a method would hold its object's memory in a cycle."""
        shapes = tuple(argument.shape for argument in arguments)
        with torch.cuda.device(self._device):
            if shapes not in self._graphs:
                if shapes not in self._seen or len(self._graphs) == MOST_GRAPHS:
                    self._seen.add(shapes)
                    return self._plainly(function, arguments)
                self._graphs[shapes] = self._record(function, arguments)
            graph, recorded, result = self._graphs[shapes]
            for there, argument in zip(recorded, arguments, strict=True):
                there.copy_(argument)
            graph.replay()
            return result.clone()  # the graphs share their memory

    def _plainly(self, function: Callable[..., Tensor], arguments: tuple[Tensor, ...]) -> Tensor:
        """On the stream that will record, so that libraries set up their workspaces for it."""
        self._stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self._stream):
                return function(*arguments)
        finally:
            self._stream.synchronize()

    def _record(self, function: Callable[..., Tensor], arguments: tuple[Tensor, ...]) -> _Graph:
        graph, recorded = torch.cuda.CUDAGraph(), [argument.clone() for argument in arguments]
        pool = next((other.graph.pool() for other in self._graphs.values()), None)
        # Thread-local, or NCCL's watchdog would spoil the recording.
        with torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local"):
            return _Graph(graph, recorded, function(*recorded))
