"""TokaMind's multi-modal transformer, in the paper's four blocks."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tokacore.codecs import Codec
from tokacore.layout import Layout
from tokacore.records import fingerprint
from tokatrain.backbone import Backbone
from tokatrain.data import Flags, Index, Inputs, WindowSet
from tokatrain.job import Architecture, Training
from tokatrain.loss import coefficient_error
from tokatrain.model import Model


def _key(name: str, codec: Codec) -> str:
    """Weights are meaningless under another codec, even one of the same size."""
    return f"{name}:{fingerprint(codec)[:8]}"


def _vectors(names: list[str], width: int) -> nn.ParameterDict:
    return nn.ParameterDict({name: nn.Parameter(torch.randn(width)) for name in sorted(set(names))})


def _mlp(*widths: int) -> nn.Sequential:
    layers = [layer for i in range(1, len(widths)) for layer in (nn.ReLU(), nn.Linear(widths[i - 1], widths[i]))]
    return nn.Sequential(*layers[1:])


class TokenEncoder(nn.Module):
    def __init__(self, layout: Layout, width: int) -> None:
        super().__init__()
        self.streams = [(*stream, layout.signals[stream.name].modality) for stream in layout.streams]
        self.projections = nn.ModuleDict(
            {
                f"{role}:{_key(name, layout.tokens[name])}": nn.Linear(layout.tokens[name].size, width)
                for role, name, *_ in self.streams
            }
        )
        self.signal = _vectors([name for _, name, *_ in self.streams], width)
        self.role = _vectors([role for role, *_ in self.streams], width)
        self.modality = _vectors([modality for *_, modality in self.streams], width)
        self.position = nn.Parameter(torch.randn(layout.chunking.max_chunks, width))
        self.cls = nn.Parameter(torch.randn(width))

    def forward(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """(B, 1 + L, d) with the CLS row first, and its mask."""
        rows = [self.cls.expand(len(inputs.mask), 1, -1)]
        for (role, name, slots, modality), tokens, project in zip(
            self.streams, inputs.tokens, self.projections.values(), strict=True
        ):
            tokens = torch.where(inputs.mask[:, slots, None], tokens, 0)  # NaN would pass through a product with 0
            labels = self.signal[name] + self.role[role] + self.modality[modality] + self.position[: tokens.shape[1]]
            rows.append(project(tokens.float()) + labels)
        x, mask = torch.cat(rows, dim=1), F.pad(inputs.mask, (1, 0), value=True)
        if inputs.longest < 0.9 * inputs.mask.shape[1]:  # attention ignores order, so close the gaps
            order = (~mask).argsort(dim=1, stable=True)[:, : 1 + inputs.longest]
            x, mask = x.gather(1, order[..., None].expand(-1, -1, x.shape[2])), mask.gather(1, order)
        return x, mask


class MMT(Model):
    def __init__(self, layout: Layout, size: Architecture) -> None:
        super().__init__(layout)
        self.size, d = size, size.width
        self.modalities = [layout.signals[name].modality for name in layout.task.outputs]
        self.encoder = TokenEncoder(layout, d)
        self.backbone = Backbone(size)
        self.heads = nn.ModuleDict({modality: _mlp(d, d, d, d) for modality in sorted(set(self.modalities))})
        self.adapters = nn.ModuleDict()
        for name in layout.task.outputs:
            codec = layout.targets[name]
            hidden = size.adapter_width(codec.size)
            self.adapters[_key(name, codec)] = _mlp(d, hidden, codec.size) if hidden else _mlp(d, codec.size)

    def forward(self, inputs: Inputs) -> list[Tensor]:
        """Each output's (B, K) coefficients."""
        pooled = self.backbone(*self.encoder(inputs))
        with torch.autocast(pooled.device.type, enabled=False):  # bfloat16's 8 bits would show in the scores
            latents = {modality: head(pooled.float()) for modality, head in self.heads.items()}
            return [adapt(latents[m]) for m, adapt in zip(self.modalities, self.adapters.values(), strict=True)]

    def draw(self, count: int, plan: Training, rng: np.random.Generator) -> Flags:
        """(window, slot), False for input tokens dropped singly or with every other input at their position."""
        signals, positions = len(self.layout.task.inputs), self.layout.chunking.count(self.layout.task, "input")
        kept = rng.random((count, signals, positions)) >= plan.token_dropout
        kept &= rng.random((count, 1, positions)) >= plan.chunk_dropout
        keep = np.ones((count, self.layout.slot_count), bool)
        keep[:, : signals * positions] = kept.reshape(count, signals * positions)
        return keep

    def read(self, data: WindowSet, windows: Index, keep: Flags | None = None) -> Inputs:
        return data.inputs(windows, keep)

    def errors(self, predictions: list[Tensor], data: WindowSet, windows: Index, wanted: Flags) -> Tensor:
        terms = zip(data.coders, predictions, data.targets(windows, wanted), strict=True)
        return torch.stack([coefficient_error(*term) for term in terms])

    def signals(self, predictions: list[Tensor], data: WindowSet) -> list[Tensor]:
        return [coder.decode(tokens) for coder, tokens in zip(data.coders, predictions, strict=True)]

    def activations(self, device: torch.device, *, training: bool) -> int:
        layout, size, rows = self.layout, self.size, 1 + self.layout.slot_count
        layer = rows * (12 * size.width + 2 * size.feedforward)
        if device.type == "cpu":  # attention is not fused there, so its weights take room
            layer += 2 * size.heads * rows**2
        tokens = sum(layout.tokens[name].size * (at.stop - at.start) for _, name, at in layout.streams)
        return layer * (size.layers if training else 1) + 2 * tokens
