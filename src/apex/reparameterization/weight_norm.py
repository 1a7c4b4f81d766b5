"""Weight normalisation (Salimans and Kingma, 2016, arXiv:1602.07868)."""

import warnings

import torch
from torch import Tensor, nn

from apex._ops.weight_norm import norm_except, weight_norm
from apex.reparameterization.reparameterization import Reparameterization


class WeightNorm(Reparameterization):
    """w = g · v / ‖v‖, with the norm over all dimensions but `dim`. The parameters are `NAME_g` and `NAME_v`."""

    def compute_weight(self, module: nn.Module | None = None, name: str | None = None) -> Tensor:
        """g·v/‖v‖, from the parameters `NAME_g` and `NAME_v`."""
        owner, name = self.get_module_and_name(self.module if module is None else module, name or self.name)
        return weight_norm(getattr(owner, f"{name}_v"), getattr(owner, f"{name}_g"), self.dim)

    def reparameterize(self, name: str, weight: Tensor, dim: int | None) -> tuple[list[str], list[nn.Parameter]]:
        """The names and the parameters g and v that take the place of `weight`."""
        if dim is not None and not -weight.dim() <= dim < weight.dim():
            raise ValueError(f"dim is {dim}, but {name!r} has shape {tuple(weight.shape)}.")
        v = weight.detach().clone(memory_format=torch.preserve_format)
        g = norm_except(v, dim).to(v.dtype)
        if not g.is_meta and not g.all():
            warnings.warn(f"{name!r} has a slice of zeros, which weight norm turns into NaN.", stacklevel=2)
        return [f"{name}_g", f"{name}_v"], [nn.Parameter(g), nn.Parameter(v)]
