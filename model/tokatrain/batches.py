"""Batches as users' code gets them: tensors by role and signal, with NaN for whatever was not measured."""

from collections.abc import Mapping
from typing import Literal, NotRequired, TypedDict

import torch
from torch import Tensor

from tokacore.errors import UserError, some
from tokacore.layout import Layout
from tokacore.windows import length
from tokatrain.data import WindowSet
from tokatrain.tables import Numbers

Form = Literal["native", "tokens"]
Shapes = dict[str, dict[str, tuple[int, ...]]]  # of one window, by `inputs`, `actuators` or `targets`, and by signal


class Batch(TypedDict):
    inputs: dict[str, Tensor]
    actuators: dict[str, Tensor]
    targets: NotRequired[dict[str, Tensor]]
    shot: Tensor
    cut: Tensor


def check_form(form: str) -> Form:
    if form != "native" and form != "tokens":
        raise UserError(f"unknown form {form!r}: choose from native, tokens")
    return "native" if form == "native" else "tokens"


def shapes_of(layout: Layout, inputs: Form, targets: Form = "native") -> Shapes:
    shapes: Shapes = {"inputs": {}, "actuators": {}, "targets": {}}
    for role, name, slots in layout.streams:
        native = (length(layout.task, role, layout.signals[name]), *layout.signals[name].shape)
        shapes[f"{role}s"][name] = (
            native if inputs == "native" else (slots.stop - slots.start, layout.tokens[name].size)
        )
    for name, codec in layout.targets.items():
        shapes["targets"][name] = (codec.shape[2], *codec.shape[:2]) if targets == "native" else (codec.size,)
    return shapes


def given(data: WindowSet, windows: Numbers, form: Form) -> Batch:
    """All that a model may see."""
    rows, streams = data.index(windows).numpy(force=True), data.layout.streams
    shot, cut = map(data.tensor, (data.store["shot"][data.shot[rows]], data.store["cut"][rows]))
    batch = Batch(inputs={}, actuators={}, shot=shot, cut=cut)
    if form == "native":
        tensors = [data.values(role, name, windows) for role, name, _ in streams]
    else:
        inputs = data.inputs(windows)
        absent = ~inputs.mask[..., None]
        pairs = zip(inputs.tokens, streams, strict=True)
        tensors = [tokens.float().masked_fill_(absent[:, stream.slots], torch.nan) for tokens, stream in pairs]
    for (role, name, _), tensor in zip(streams, tensors, strict=True):
        batch["inputs" if role == "input" else "actuators"][name] = tensor
    return batch


def truth(data: WindowSet, windows: Numbers, form: Form) -> dict[str, Tensor]:
    """Coefficients are those of the target with the mean in its gaps."""
    names = data.layout.task.outputs
    if form == "native":
        return {name: data.values("output", name, windows) for name in names}
    found = {}
    for name, coder, target in zip(names, data.coders, data.targets(windows), strict=True):
        found[name] = target.coefficients.float().masked_fill_(~target.whole[:, None], torch.nan)
        if target.partial is not None and target.values is not None:
            found[name][target.partial] = coder.encode(target.values.nan_to_num(0))
    return found


def checked(predictions: object, layout: Layout, count: int) -> list[Tensor]:
    """A user's predictions in the order of the outputs. Nothing is broadcast, lest a wrong shape be scored."""
    shapes = shapes_of(layout, "native")["targets"]
    if not isinstance(predictions, Mapping) or shapes.keys() - predictions.keys():
        raise UserError(f"the prediction must be a dict with a tensor for each output: {some(shapes, 20)}")
    tensors = [torch.as_tensor(predictions[name]).float() for name in shapes]
    for (name, shape), tensor in zip(shapes.items(), tensors, strict=True):
        if tensor.shape != (count, *shape):
            raise UserError(
                f"the prediction of {name} must be (window, T, H, W), {(count, *shape)}, not {(*tensor.shape,)}"
            )
    return tensors
