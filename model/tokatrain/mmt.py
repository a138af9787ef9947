"""TokaMind's multi-modal transformer, in the paper's four blocks."""

from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tokacore.codecs import Codec
from tokacore.layout import Layout
from tokacore.records import fingerprint
from tokatrain.backbone import Backbone
from tokatrain.bottleneck import Bottleneck
from tokatrain.data import Flags, Index, Inputs, WindowSet
from tokatrain.job import Architecture, Training
from tokatrain.loss import coefficient_error, sampled_error
from tokatrain.model import Model, key
from tokatrain.pca import PCA
from tokatrain.readout import Readout
from tokatrain.spans import SpanEncoder, Spans
from tokatrain.tables import Numbers

FEW_TOKENS = 64  # below this, converting the weights to bfloat16 costs a CPU more than it saves


def _key(name: str, codec: Codec) -> str:
    """Weights are meaningless under another codec, even one of the same size."""
    return f"{name}:{fingerprint(codec)[:8]}"


def _vectors(names: list[str], width: int) -> nn.ParameterDict:
    return nn.ParameterDict({name: nn.Parameter(torch.randn(width)) for name in sorted(set(names))})


def _mlp(*widths: int) -> nn.Sequential:
    layers = [layer for i in range(1, len(widths)) for layer in (nn.ReLU(), nn.Linear(widths[i - 1], widths[i]))]
    return nn.Sequential(*layers[1:])


class TokenEncoder(nn.Module):
    terms: Tensor

    def __init__(self, layout: Layout, width: int) -> None:
        super().__init__()
        self.layout, self.slots = layout, layout.slot_count
        self.values = 2 * sum(layout.tokens[name].size * (at.stop - at.start) for _, name, at in layout.streams)
        self.streams = [(*stream, layout.signals[stream.name].modality) for stream in layout.streams]
        self.projections = nn.ModuleDict(
            {
                f"{role}:{_key(name, layout.tokens[name])}": nn.Linear(layout.tokens[name].size, width)
                for role, name, *_ in self.streams
            }
        )
        self.signal = _vectors([key(name) for _, name, *_ in self.streams], width)
        self.role = _vectors([role for role, *_ in self.streams], width)
        self.modality = _vectors([modality for *_, modality in self.streams], width)
        self.position = nn.Parameter(torch.randn(layout.chunking.max_chunks, width))
        self.cls = nn.Parameter(torch.randn(width))

        # A slot's label is the sum of its stream's vectors and its position's, so one product gives every label.
        keys = [(kind, word) for kind, table in enumerate((self.signal, self.role, self.modality)) for word in table]
        terms = torch.zeros(layout.slot_count, len(keys) + len(self.position))
        for role, name, slots, modality in self.streams:
            terms[slots, [keys.index(pair) for pair in enumerate((key(name), role, modality))]] = 1
            terms[slots, len(keys) :] = torch.eye(slots.stop - slots.start, len(self.position))
        self._counts = [slots.stop - slots.start for _, _, slots, _ in self.streams]
        self.register_buffer("terms", terms, persistent=False)

    def draw(self, count: int, plan: Training, rng: np.random.Generator) -> Flags:
        """(window, slot), False for input tokens dropped singly or with every other input at their position."""
        signals, positions = len(self.layout.task.inputs), self.layout.chunking.count(self.layout.task, "input")
        kept = rng.random((count, signals, positions)) >= plan.token_dropout
        kept &= rng.random((count, 1, positions)) >= plan.chunk_dropout
        keep = np.ones((count, self.layout.slot_count), bool)
        keep[:, : signals * positions] = kept.reshape(count, signals * positions)
        return keep

    def read(self, data: WindowSet, windows: Numbers, keep: Numbers | None = None) -> Inputs:
        return data.inputs(windows, keep)

    def forward(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """(B, 1 + L, d) with the CLS row first, and its mask."""
        kind = "cuda" if self.cls.is_cuda else "cpu"
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else torch.float32
        masks = inputs.mask[..., None].split(self._counts, dim=1)
        rows = [
            project(torch.where(mask, tokens, 0).to(dtype))  # NaN times 0 is NaN
            for tokens, mask, project in zip(inputs.tokens, masks, self.projections.values(), strict=True)
        ]
        vectors = torch.stack([*self.signal.values(), *self.role.values(), *self.modality.values()])
        with torch.autocast(kind, enabled=False):
            labels = self.terms @ torch.cat([vectors, self.position])
        x = torch.cat([self.cls.expand(len(inputs.mask), 1, -1), torch.cat(rows, dim=1) + labels], dim=1)
        mask = F.pad(inputs.mask, (1, 0), value=True)
        # Attention ignores order, so gaps can be closed. A GPU would have to be waited for, and gains little.
        if x.is_cpu and (longest := int(mask.sum(dim=1).max())) < 0.97 * mask.shape[1]:
            order = (~mask).argsort(dim=1, stable=True)[:, :longest]
            x, mask = x.gather(1, order[..., None].expand(-1, -1, x.shape[2])), mask.gather(1, order)
        return x, mask


class MMT(Model):
    def __init__(self, layout: Layout, size: Architecture) -> None:
        super().__init__(layout)
        self.size, d = size, size.width
        self.modalities = [layout.signals[name].modality for name in layout.task.outputs]
        self.encoder = SpanEncoder(layout, size.spans, d) if size.spans else TokenEncoder(layout, d)
        self.backbone = Bottleneck(size) if size.bottleneck else Backbone(size)
        self.heads = nn.ModuleDict(
            {
                modality: nn.Identity() if size.bottleneck else _mlp(d, d, d, d)
                for modality in sorted(set(self.modalities))
            }
        )
        self.adapters = nn.ModuleDict()
        for name in layout.task.outputs:
            codec = layout.targets[name]
            hidden = size.adapter_width(codec.size)
            if isinstance(codec, PCA):
                adapter: nn.Module = Readout(codec, d, persists=bool(size.spans) and name in layout.task.inputs)
            else:
                adapter = _mlp(d, hidden, codec.size) if hidden else _mlp(d, codec.size)
            self.adapters[_key(name, codec)] = adapter

    def embed(self, inputs: Inputs | Spans) -> Tensor:
        few = inputs.mask.is_cpu and not self.training and inputs.mask.numel() < FEW_TOKENS
        with torch.autocast("cpu", enabled=False) if few else nullcontext():
            pooled: Tensor = self.backbone(*self.encoder(inputs))
        return pooled

    def outputs(self, pooled: Tensor, inputs: Inputs | Spans) -> list[Tensor]:
        """Each output's (B, K) coefficients."""
        with torch.autocast("cuda" if pooled.is_cuda else "cpu", enabled=False):
            latents = {modality: head(pooled.float()) for modality, head in self.heads.items()}
            streams = inputs.streams if isinstance(inputs, Spans) else {}
            last = {name: encoded.last for (role, name), encoded in streams.items() if role == "input"}
            parts = zip(self.layout.task.outputs, self.modalities, self.adapters.values(), strict=True)
            return [
                adapt(latents[m], last.get(name)) if isinstance(adapt, Readout) else adapt(latents[m])
                for name, m, adapt in parts
            ]

    def draw(self, count: int, plan: Training, rng: np.random.Generator) -> Flags:
        return self.encoder.draw(count, plan, rng)

    def read(self, data: WindowSet, windows: Numbers, keep: Numbers | None = None) -> Inputs | Spans:
        return self.encoder.read(data, windows, keep)

    def calibrate(self, data: WindowSet, windows: Index) -> None:
        if isinstance(self.encoder, SpanEncoder):
            self.encoder.calibrate(data, windows)

    def window_errors(self, predictions: list[Tensor], data: WindowSet, windows: Numbers) -> Tensor:
        terms = zip(data.coders, predictions, self.layout.task.outputs, strict=True)
        return torch.stack([sampled_error(coder, tokens, data, name, windows) for coder, tokens, name in terms], dim=1)

    def errors(self, predictions: list[Tensor], data: WindowSet, windows: Numbers, wanted: Numbers) -> Tensor:
        terms = zip(data.coders, predictions, data.targets(windows, wanted), strict=True)
        return torch.stack([coefficient_error(*term) for term in terms])

    def signals(self, predictions: list[Tensor], data: WindowSet) -> list[Tensor]:
        return [coder.decode(tokens) for coder, tokens in zip(data.coders, predictions, strict=True)]

    def activations(self, device: torch.device, *, training: bool) -> int:
        size, rows = self.size, 1 + self.encoder.slots
        if size.bottleneck:
            return 8 * rows * size.width + size.layers * (12 * size.width + 2 * size.feedforward) + self.encoder.values
        layer = rows * (12 * size.width + 2 * size.feedforward)
        if device.type == "cpu":  # attention is not fused there, so its weights take room
            layer += 2 * size.heads * rows**2
        return layer * (size.layers if training else 1) + self.encoder.values
