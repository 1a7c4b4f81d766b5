"""Which products gain by 8 bits, and from how many tokens on. docs/reference/benchmarks.md has the measurements."""

import math
import warnings
from collections.abc import Sequence

import torch
from torch import nn

from apex._ops.float8.products import MULTIPLE, has_products
from apex._ops.weight_gradient import LARGEST_OPERAND
from apex._optimize.layers import shape_of_linear
from apex.nn import Float8Linear

# Picoseconds on an H100, forward and backward.
SAVED = 0.0032  # for each token and weight
CAST_OF_ACTIVATION = 1.55  # for each element of the input and of the output
CAST_OF_WEIGHT = 2.3
LAUNCHES = 150e6  # for each layer or set of joined layers. Mostly the host's time, for which forward passes wait

USUAL_TOKENS = 8192  # a layer that needs more is left alone


def gaining_tokens(layers: Sequence[Sequence[int]]) -> tuple[int, int]:
    """The least and the most, for one layer or the two of an MLP, each as (outputs, features)."""
    weights, edges = sum(map(math.prod, layers)), layers[0][1] + layers[-1][0]
    for_each_token = weights * SAVED - edges * CAST_OF_ACTIVATION
    fixed = weights * CAST_OF_WEIGHT + len(layers) * LAUNCHES
    least = math.ceil(fixed / for_each_token) if for_each_token > 0 else LARGEST_OPERAND
    return least, LARGEST_OPERAND // max(map(max, layers))


def why_not(layers: Sequence[Sequence[int]], parts: Sequence[int] = ()) -> str:
    """Or "". `parts` are the outputs of those that the first layer joins."""
    if any(size % MULTIPLE or not size for sizes in (*layers, parts) for size in sizes):
        return f"fp8 needs sizes that are multiples of {MULTIPLE}"
    return "it is too narrow to gain by fp8" if gaining_tokens(layers)[0] > USUAL_TOKENS else ""


def is_wide_linear(module: nn.Module) -> bool:
    """The rule for one layer is the same either way round."""
    shape = shape_of_linear(module)
    return shape is not None and not isinstance(module, Float8Linear) and not why_not([shape])


def can_have_products(model: nn.Module) -> bool:
    """Warns if not. A model on the CPU may yet be moved to a GPU, as trainers do."""
    devices = {p.device for p in model.parameters()} or {torch.device("cpu")}
    gpus = {torch.device("cuda", index) for index in range(torch.cuda.device_count())}
    if not (can := any(map(has_products, devices if devices & gpus else devices | gpus))):
        warn_of_no_products(min(devices, key=str))
    return can


def warn_of_no_products(device: torch.device) -> None:
    warnings.warn(f'precision="fp8" trains in bfloat16, since {device} has no fp8 products.', stacklevel=4)
