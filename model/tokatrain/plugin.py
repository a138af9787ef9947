"""Another package's network, as a model that the trainer and the evaluator can use."""

import inspect
import math
import sys
from importlib.metadata import entry_points
from typing import Any

import torch
from torch import Tensor

from tokacore.errors import UserError, unknown
from tokacore.layout import Layout
from tokacore.records import fingerprint
from tokacore.terminal import note
from tokatrain.batches import Batch, Form, check_form, checked, given, shapes_of
from tokatrain.data import WindowSet
from tokatrain.job import Network
from tokatrain.model import Model
from tokatrain.recipe import NETWORKS
from tokatrain.tables import Numbers


def _class(network: Network) -> Any:
    offered = entry_points(group=NETWORKS)
    if network.kind not in offered.names:
        others = f"; {unknown('network', network.kind, sorted(offered.names))}" if offered.names else ""
        raise UserError(f"no package offers {network.kind!r} in the entry point group {NETWORKS}: install it{others}")
    return offered[network.kind].load()


def form_of(network: Network) -> Form:
    return check_form(getattr(_class(network), "form", "native"))


def code_of(network: Network) -> str:
    return fingerprint(inspect.getsource(sys.modules[_class(network).__module__]))


class Plugin(Model):
    replayable = False

    def __init__(self, layout: Layout, network: Network) -> None:
        super().__init__(layout)
        self.form, make = form_of(network), _class(network)
        self.shapes = shapes_of(layout, self.form)
        if network.code != code_of(network):
            note(f"The code of {network.kind} has changed since it was trained.")
        try:
            inspect.signature(make).bind(self.shapes, **network.options)
        except TypeError as error:
            raise UserError(f"network.options of {network.kind}: {error}") from None
        self.backbone = make(self.shapes, **network.options)

    def read(self, data: WindowSet, windows: Numbers, keep: Numbers | None = None) -> Batch:
        return given(data, windows, self.form)

    def embed(self, batch: Batch) -> Batch:
        """The network is one piece, and has no embedding."""
        return batch

    def outputs(self, embedding: Batch, batch: Batch) -> list[Tensor]:
        return checked(self.backbone(batch), self.layout, len(batch["cut"]))

    def activations(self, device: torch.device, *, training: bool) -> int:
        """A guess. If a GPU's memory runs out, the pieces are halved."""
        return 8 * sum(math.prod(shape) for shapes in self.shapes.values() for shape in shapes.values())
