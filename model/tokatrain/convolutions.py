"""The CNN's layers, on (B, ..., C) tensors with one to three axes between.

Its kernels are as wide as their stride, so each convolution is a single matrix product. That is quicker than a general
one, and needs no new plan for each size of batch. Parameters have the shapes and first values of torch's layers.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

WIDTH = 3


class Convolution(nn.Module):
    """Kernel 3, stride 3, padding 1."""

    def __init__(self, dims: int, few: int, many: int) -> None:
        super().__init__()
        self.weight, self.bias = (nn.Conv1d, nn.Conv2d, nn.Conv3d)[dims - 1](few, many, WIDTH).parameters()

    def forward(self, x: Tensor) -> Tensor:
        counts, dims = [(n - 1) // WIDTH + 1 for n in x.shape[1:-1]], x.ndim - 2
        ends = [WIDTH * count - n - 1 for count, n in zip(counts, x.shape[1:-1], strict=True)]
        x = F.pad(x, [0, 0, *(side for end in reversed(ends) for side in (1, end))])
        x = x.reshape(len(x), *(n for count in counts for n in (count, WIDTH)), -1)
        patches = x.permute(0, *range(1, 2 * dims, 2), *range(2, 2 * dims + 1, 2), -1).flatten(1 + dims)
        return F.linear(patches, self.weight.movedim(1, -1).flatten(1), self.bias)


class Transposed(nn.Module):
    """Kernel 3, stride 3, padding 1, cut to an `extent`."""

    def __init__(self, many: int, few: int, extent: tuple[int, ...]) -> None:
        super().__init__()
        kinds = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
        self.weight, self.bias = kinds[len(extent) - 1](many, few, WIDTH).parameters()
        self._extent = extent

    def forward(self, x: Tensor) -> Tensor:
        # An axis that is shorter than the kernel uses only some of it.
        taps = [slice(1, 1 + n) if n < WIDTH else slice(None) for n in self._extent]
        weight, dims = self.weight.movedim(1, -1)[:, *taps], x.ndim - 2  # (many, taps, ..., few)
        bias = self.bias.expand(weight.shape[1:]).flatten()
        patches = F.linear(x, weight.flatten(1).T, bias).view(*x.shape[:-1], *weight.shape[1:])
        woven = patches.permute(0, *(axis for i in range(1, 1 + dims) for axis in (i, i + dims)), -1)
        values = woven.reshape(len(x), *(n if n < WIDTH else WIDTH * (n // WIDTH + 1) for n in self._extent), -1)
        cuts = [(0, 0) if n < WIDTH else (-1, n % WIDTH - 2) for n in reversed(self._extent)]
        return F.pad(values, [0, 0, *(side for cut in cuts for side in cut)])  # unlike slices, one pass backwards


class Pool(nn.Module):
    """The maximum, with kernel 2, stride 2 and padding 1."""

    def forward(self, x: Tensor) -> Tensor:
        first = x.movedim(-1, 1)
        if x.ndim == 3:  # only the other two have kernels for this layout
            return F.max_pool2d(first[:, :, None], (1, 2), padding=(0, 1))[:, :, 0].movedim(1, -1)
        return (F.max_pool2d if x.ndim == 4 else F.max_pool3d)(first, 2, padding=1).movedim(1, -1)


class Norm(nn.BatchNorm1d):
    """A lone value has no variance, so it takes the running statistics."""

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1])
        training = self.training and len(rows) > 1
        return F.batch_norm(rows, self.running_mean, self.running_var, self.weight, self.bias, training).view(x.shape)


class InputNorm(nn.BatchNorm1d):
    """Batch norm of one channel, whose running statistics average all batches: no weight before it outdates them.

    The last few small batches can miss a heavy tail, such as STFT power's, and their variance would then blow it up.
    """

    def forward(self, x: Tensor) -> Tensor:
        assert self.running_mean is not None and self.running_var is not None and self.num_batches_tracked is not None
        if not self.training or x.numel() == 1:
            centred, variance = x - self.running_mean, self.running_var
        else:  # by hand, since torch's kernels give each channel to one thread or block
            centred = x - (mean := x.mean())
            variance, share = centred.square().mean(), 1 / self.num_batches_tracked.add_(1)
            self.running_mean.lerp_(mean, share)
            self.running_var.lerp_(variance * (x.numel() / (x.numel() - 1)), share)
        return torch.addcmul(self.bias, centred, self.weight * (variance + self.eps).rsqrt())
