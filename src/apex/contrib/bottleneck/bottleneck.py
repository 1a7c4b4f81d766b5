"""ResNet's bottleneck block with frozen batch norms, as detection models use it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from apex._distributed.collectives import rank_and_world
from apex._runtime.precision import autocast_off, compute_dtype
from apex.contrib.bottleneck.halo_exchangers import HaloExchangerAllGather, HaloPadder

torch.fx.wrap("_check_channels")  # it cannot be traced symbolically


class FrozenBatchNorm2d(nn.Module):
    """(x − running_mean) / sqrt(running_var) · weight + bias, in either mode. All four are buffers; there is no eps."""

    weight: Tensor
    bias: Tensor
    running_mean: Tensor
    running_var: Tensor

    def __init__(self, n: int) -> None:
        super().__init__()
        for name, value in (("weight", 1.0), ("bias", 0.0), ("running_mean", 0.0), ("running_var", 1.0)):
            self.register_buffer(name, torch.full((n,), value))

    def get_scale_bias(self, nhwc: bool) -> tuple[Tensor, Tensor]:
        """The norm as x·scale + shift, shaped for (N, H, W, C) if `nhwc` and otherwise for (N, C, H, W)."""
        scale = self.weight * self.running_var.to(compute_dtype(self.running_var)).rsqrt()
        shift = self.bias - self.running_mean * scale
        shape = (1, 1, 1, -1) if nhwc else (1, -1, 1, 1)
        return scale.to(self.weight.dtype).view(shape), shift.to(self.weight.dtype).view(shape)

    def forward(self, x: Tensor) -> Tensor:
        scale, shift = self.get_scale_bias(False)
        _check_channels(x, scale.shape[1])
        return torch.addcmul(shift, x, scale)


def _check_channels(x: Tensor, channels: int) -> None:
    """Any other shape might broadcast, to a result of another size."""
    if not torch.jit.is_tracing() and (x.dim() not in (3, 4) or x.shape[-3] != channels):
        raise RuntimeError(f"x has shape {tuple(x.shape)}, but must be (N, {channels}, H, W).")


class Bottleneck(nn.Module):
    """relu(bn3(conv3(relu(bn2(conv2(relu(bn1(conv1(x)))))))) + shortcut(x)), with the stride on conv1.

    With `explicit_nhwc`, x is (N, H, W, C) and the weights are stored as (out, kH, kW, in).
    """

    def __init__(
        self,
        in_channels: int,
        bottleneck_channels: int,
        out_channels: int,
        stride: int = 1,
        groups: int = 1,
        dilation: int = 1,
        norm_func: Any = None,
        use_cudnn: bool = False,
        explicit_nhwc: bool = False,
    ) -> None:
        super().__init__()
        if groups != 1 or dilation != 1 or norm_func is not None:
            raise RuntimeError(
                f"groups is {groups}, dilation {dilation} and norm_func {norm_func}, but they must be 1, 1 and None."
            )
        self.stride, self.use_cudnn, self.explicit_nhwc = stride, use_cudnn, explicit_nhwc
        self.downsample = None
        if stride != 1 or in_channels != out_channels:
            self.downsample = nn.Sequential(
                self._new_conv(in_channels, out_channels, 1, stride), FrozenBatchNorm2d(out_channels)
            )
        self.conv1 = self._new_conv(in_channels, bottleneck_channels, 1, stride)
        self.conv2 = self._new_conv(bottleneck_channels, bottleneck_channels, 3, 1)
        self.conv3 = self._new_conv(bottleneck_channels, out_channels, 1, 1)
        self.relu = nn.ReLU(inplace=True)
        self.bn1, self.bn2, self.bn3 = map(FrozenBatchNorm2d, (bottleneck_channels, bottleneck_channels, out_channels))
        self.w_scale: list[Tensor] | None = None
        self.w_bias: list[Tensor] | None = None

    @property
    def w_conv(self) -> list[Tensor]:
        """The weights of conv1, conv2, conv3 and, if there is one, the shortcut."""
        return [conv.weight for conv, _ in self._pairs()]

    def get_scale_bias_callable(self) -> Callable[[], None]:
        """Keep the norms as the lists `w_scale` and `w_bias`, and return a function that refills them in place.

        With `use_cudnn`, forward reads those lists from now on. Call the function after loading weights.
        """
        norms = [norm for _, norm in self._pairs()]
        self.w_scale, self.w_bias = map(list, zip(*(norm.get_scale_bias(self.explicit_nhwc) for norm in norms)))
        return self._refill

    def forward(self, x: Tensor) -> Tensor:
        if x.dim() != 4 or x.shape[3 if self.explicit_nhwc else 1] != self.conv1.in_channels:
            layout = "(N, H, W, {})" if self.explicit_nhwc else "(N, {}, H, W)"
            raise RuntimeError(f"x has shape {tuple(x.shape)}, but must be {layout.format(self.conv1.in_channels)}.")
        x = self._as_nchw(x)
        y = self._convolve(0, x).relu_()
        y = self._convolve_3x3(y).relu_()
        y = (self._convolve(2, y) + (x if self.downsample is None else self._convolve(3, x))).relu_()
        return self._as_stored(y).contiguous() if self.explicit_nhwc else y

    def _convolve_3x3(self, x: Tensor) -> Tensor:
        return self._convolve(1, x)

    def _convolve(self, index: int, x: Tensor, padding: tuple[int, int] | None = None) -> Tensor:
        """One convolution and its norm."""
        conv, norm = self._pairs()[index]
        y = F.conv2d(x, self._as_nchw(conv.weight), None, conv.stride, padding or conv.padding)
        if self.use_cudnn and self.w_scale is not None and self.w_bias is not None:
            scale, shift = self.w_scale[index], self.w_bias[index]
        else:
            scale, shift = norm.get_scale_bias(False)
        with autocast_off(y):
            return torch.addcmul(shift.to(y).view(-1, 1, 1), y, scale.to(y).view(-1, 1, 1))

    def _refill(self) -> None:
        for (_, norm), *kept in zip(self._pairs(), self.w_scale or (), self.w_bias or ()):
            for tensor, values in zip(kept, norm.get_scale_bias(self.explicit_nhwc)):
                tensor.copy_(values)

    def _pairs(self) -> list[Any]:
        pairs = [(self.conv1, self.bn1), (self.conv2, self.bn2), (self.conv3, self.bn3)]
        return pairs if self.downsample is None else [*pairs, tuple(self.downsample)]

    def _new_conv(self, in_channels: int, out_channels: int, size: int, stride: int) -> nn.Conv2d:
        conv = nn.Conv2d(in_channels, out_channels, size, stride, size // 2, bias=False)
        nn.init.kaiming_uniform_(conv.weight, nonlinearity="linear")
        conv.weight = nn.Parameter(self._as_stored(conv.weight.detach()).clone(memory_format=torch.contiguous_format))
        return conv

    def _as_nchw(self, x: Tensor) -> Tensor:
        return x.permute(0, 3, 1, 2) if self.explicit_nhwc else x

    def _as_stored(self, x: Tensor) -> Tensor:
        return x.permute(0, 2, 3, 1) if self.explicit_nhwc else x


class SpatialBottleneck(Bottleneck):
    """`Bottleneck` on this rank's band of rows. The gradients of the weights are partial: sum them over the group.

    `spatial_parallel_args` is None, or (group size, rank in the group, communicator, halo exchanger, method,
    use_delay_kernel), of which the exchanger does the work. Given `spatial_group_size` or `communicator` instead, the
    block makes its own exchanger, for a run of that many ranks or for that process group.
    """

    def __init__(
        self,
        in_channels: int,
        bottleneck_channels: int,
        out_channels: int,
        stride: int = 1,
        groups: int = 1,
        dilation: int = 1,
        norm_func: Any = None,
        use_cudnn: bool = False,
        explicit_nhwc: bool = False,
        spatial_parallel_args: tuple[Any, ...] | None = None,
        *,
        spatial_group_size: int = 1,
        communicator: dist.ProcessGroup | None = None,
    ) -> None:
        channels = (in_channels, bottleneck_channels, out_channels)
        super().__init__(*channels, stride, groups, dilation, norm_func, use_cudnn, explicit_nhwc)
        if spatial_group_size != 1 or communicator is not None:
            if spatial_parallel_args is not None:
                raise ValueError("pass either spatial_parallel_args, or spatial_group_size and communicator.")
            spatial_parallel_args = _arguments_for(spatial_group_size, communicator)
        self.spatial_parallel_args = spatial_parallel_args
        self._exchanger()

    def forward(self, x: Tensor) -> Tensor:
        if self._exchanger() is not None and x.dim() == 4 and (rows := self._as_nchw(x).shape[2]) % self.stride:
            raise RuntimeError(f"the band has {rows} rows, which is not divisible by the stride ({self.stride}).")
        return super().forward(x)

    def _convolve_3x3(self, x: Tensor) -> Tensor:
        if (exchanger := self._exchanger()) is None:
            return self._convolve(1, x)
        padded = HaloPadder(exchanger)(self._as_stored(x), 1, self.explicit_nhwc, True)
        return self._convolve(1, self._as_nchw(padded), padding=(0, 1))

    def _exchanger(self) -> Any:
        """None if this rank has the whole image. Callers reassign the arguments, so they are read at each use."""
        if (arguments := self.spatial_parallel_args) is None:
            return None
        if not isinstance(arguments, (tuple, list)) or len(arguments) < 4:
            raise ValueError(
                f"spatial_parallel_args is {arguments!r}, but must be None or "
                "(group size, rank in group, communicator, halo exchanger, method, use_delay_kernel)."
            )
        size, rank, _, exchanger = arguments[:4]
        if size == 1:
            return None
        if exchanger is None:
            raise ValueError(f"spatial_parallel_args has a group of {size} ranks, but no halo exchanger.")
        if (own := (getattr(exchanger, "group_size", size), getattr(exchanger, "rank_in_group", rank))) != (size, rank):
            raise ValueError(
                f"spatial_parallel_args has the size and rank {(size, rank)}, but its exchanger has {own}."
            )
        return exchanger


def _arguments_for(size: int, communicator: dist.ProcessGroup | None) -> tuple[Any, ...]:
    rank, world = rank_and_world()
    if communicator is not None:
        ranks = dist.get_process_group_ranks(communicator)
        if size not in (1, len(ranks)):
            raise RuntimeError(f"spatial_group_size is {size}, but communicator has {len(ranks)} ranks.")
    elif size < 1 or world % size:
        raise RuntimeError(f"the world size ({world}) is not divisible by spatial_group_size ({size}).")
    else:
        ranks = list(range(rank - rank % size, rank - rank % size + size))
    index = ranks.index(rank)
    return len(ranks), index, communicator, HaloExchangerAllGather(ranks, index, communicator), 1, False
