"""Where any cut falls among each signal's samples, as `tokacore.windows` works it out for the stored cuts."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from tokacore.layout import Layout
from tokacore.store import Store
from tokacore.windows import length


class Clocks:
    """Results are (window, column), over the columns of `layout`'s task. Cuts are float64 seconds."""

    def __init__(self, layout: Layout, timelines: Mapping[str, Store], device: torch.device) -> None:
        task, self._nearest = layout.task, layout.protocol.sampling == "nearest"
        columns = [(role == "output", layout.signals[name], timelines[name]) for role, name in task.columns]
        tables = (
            # (shot, column): the cut whose nominal time is the first sample's; NaN for an absent signal
            np.stack([store["first_time"] - task.delta * is_output for is_output, _, store in columns], axis=1),
            np.stack([np.diff(store.offsets("values")) for _, _, store in columns], axis=1),
            np.array([signal.dt for _, signal, _ in columns]),
            np.array([0 if is_output else length(task, "input", signal) for is_output, signal, _ in columns]),
        )
        self._origins, self._lengths, self._steps, self._before = (torch.tensor(t, device=device) for t in tables)

    def starts(self, cuts: Tensor, shots: Tensor) -> Tensor:
        places = self._places(cuts, shots).nan_to_num_(0)
        after = places.round_() if self._nearest else (places.floor_() + 1).clamp_(min=0).minimum(self._lengths[shots])
        return (after - self._before).int()

    def offsets(self, cuts: Tensor, shots: Tensor, starts: Tensor) -> Tensor:
        """How many samples later than their nominal times those from `starts` fall; 0 for an absent signal."""
        late = starts + self._before - self._places(cuts, shots) - (0 if self._nearest else 0.5)
        return late.nan_to_num_(0).clamp_(-0.5, 0.5).float()

    def _places(self, cuts: Tensor, shots: Tensor) -> Tensor:
        return (cuts[:, None] - self._origins.index_select(0, shots)) / self._steps
