"""The checks and the choice of path for one kind of call, made once and remembered."""

from typing import Any, NamedTuple

from torch import Tensor

from apex._ops.gate import backend, kernels, use_kernel
from apex._ops.precision import autocast_dtype
from apex._ops.row_norm.settings import Settings, settle
from apex._ops.row_norm.twin import row_norm_forward_torch

# Below this many elements, PyTorch's operator has finished before Python could have launched ours.
SMALL = 2**22
MOST_ROUTES = 512

Gradients = tuple[Tensor, Tensor | None, Tensor | None]


class Route(NamedTuple):
    """A `token` stands for the signatures of x, the weight and the bias, and so spares the kernels' replay its own."""

    settings: Settings
    on_kernel: bool
    token: object = None

    @staticmethod
    def once(x: Tensor, weight: Tensor | None, bias: Tensor | None, settings: Settings) -> "Route":
        return Route(settings, use_kernel(x, weight, bias) and x.numel() > 0)

    def forward(self, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> tuple[Tensor, Tensor | None, Tensor]:
        settings = self.settings
        if not self.on_kernel:
            return row_norm_forward_torch(x, weight, bias, settings)
        shape, eps, centred, one_plus, _, round_to, _, dtype = settings
        launch, arguments = kernels("row_norm_forward").forward, (shape, eps, centred, one_plus, round_to, dtype)
        if self.token is None:
            return launch(x, weight, bias, *arguments)
        return launch.under(self.token, x, weight, bias, *arguments)

    def backward(
        self, dy: Tensor, saved: Tensor, weight: Any, bias: Any, mean: Any, rstd: Tensor, parameters: bool
    ) -> Gradients:
        """On the kernels."""
        shape, _, centred, one_plus, memory_efficient, round_to, dtype, _ = self.settings
        least_gain = self.settings.least_gain if memory_efficient else None
        tensors = (dy, saved, weight, bias, mean, rstd)
        launch = kernels("row_norm_backward").backward
        arguments = (*tensors, shape, least_gain, centred, one_plus, round_to, dtype, parameters)
        if self.token is None:
            return launch(*arguments)
        # Autograd fixes shapes and devices. A hook on saved tensors can change the rest.
        layouts = [None if t is None else (t.stride(), t.dtype, t.data_ptr() % 16) for t in tensors]
        return launch.under((self.token, parameters, *layouts), *arguments)


_routes: dict[Any, Route] = {}


def route_for(x: Tensor, weight: Tensor | None, bias: Tensor | None, options: tuple[Any, ...]) -> Route:
    """For plain tensors in eager code. The `options` are those of `settle`."""
    try:
        signatures = [
            None if t is None else (t.shape, t.stride(), t.dtype, t.device, t.data_ptr() % 16)
            for t in (x, weight, bias)
        ]
    except RuntimeError:  # no storage, as in a tensor that has escaped from a transform
        return Route(settle(x, weight, bias, *options), False)
    key = (*signatures, options, autocast_dtype(x), backend())
    route = _routes.get(key)
    if route is None:
        settings, size = settle(x, weight, bias, *options), x.numel()
        on_kernel = size > 0 and use_kernel(x, weight, bias, small=size < SMALL and not settings.memory_efficient)
        if len(_routes) >= MOST_ROUTES:
            _routes.clear()
        route = _routes[key] = Route(settings, on_kernel, object())
    return route
