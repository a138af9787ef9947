"""The parameters that learn, laid end to end, so that exchanging, clipping and updating them take a few calls."""

import torch
from torch import Tensor, nn

ALIGNMENT = 64  # values; matrix kernels want aligned operands


class Flat:
    """Makes each parameter that requires a gradient, and that gradient, a view of one long tensor."""

    def __init__(self, model: nn.Module) -> None:
        blocks = {name: [p for p in block.parameters() if p.requires_grad] for name, block in model.named_children()}
        self._parameters = [parameter for block in blocks.values() for parameter in block]
        values = self._parameters[0].new_zeros(sum(map(_room, self._parameters)))
        self.gradient, self._views, end = torch.zeros_like(values), list[Tensor](), 0
        self.blocks: dict[str, Tensor] = {}  # for an optimiser
        for name, block in blocks.items():
            first = end
            for parameter in block:
                place, end = slice(end, end + parameter.numel()), end + _room(parameter)
                parameter.data = values[place].view_as(parameter).copy_(parameter.data)
                parameter.grad = self.gradient[place].view_as(parameter)
                self._views.append(parameter.grad)
            if block:
                self.blocks[name] = values[first:end]
                self.blocks[name].grad = self.gradient[first:end]

    def add_gradient(self, loss: Tensor) -> None:
        torch._foreach_add_(self._views, torch.autograd.grad(loss, self._parameters, materialize_grads=True))

    def clip(self, most: float) -> None:
        self.gradient.mul_((most / (self.gradient.dot(self.gradient).sqrt() + 1e-6)).clamp(max=1))


def _room(parameter: Tensor) -> int:
    return -(-parameter.numel() // ALIGNMENT) * ALIGNMENT
