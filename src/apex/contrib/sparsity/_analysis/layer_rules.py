"""Rules for the operations that compute. Each takes the ledger, then the operation's own arguments."""

from typing import Any

from apex.contrib.sparsity._analysis.flows import Fact, Flow, Unprovable, only_settings, tensor
from apex.contrib.sparsity._analysis.ledger import Axis, Ledger


def unchanged(ledger: Ledger, input: Any, *settings: Any, **named: Any) -> Flow:
    """An operation that treats all the indices along any axis alike, such as an activation or a softmax."""
    only_settings(settings, named)
    return tensor(input)


def cast(ledger: Ledger, input: Any, *settings: Any, **named: Any) -> Flow:
    """A tensor among the settings lends only its dtype and device."""
    return tensor(input)


def elementwise(ledger: Ledger, *operands: Any, **named: Any) -> Flow | Fact:
    """Ties the axes that broadcasting pairs."""
    values = [*operands, *named.values()]
    if "out" in named:
        raise Unprovable
    if not (flows := [value for value in values if isinstance(value, Flow)]):
        only_settings(values)
        return Fact()
    if not all(isinstance(value, (Flow, Fact, int, float, str, type(None))) for value in values):
        raise Unprovable
    axes = []
    for index in range(-max(len(flow.axes) for flow in flows), 0):
        met = [f.axes[index] if len(f.axes) >= -index else Axis() for f in flows if f.open or len(f.axes) >= -index]
        axis, *others = [axis for axis in met if axis.size != 1] or met[:1]
        for other in others:
            axis = ledger.tie(axis, other)
        axes.append(axis)
    return Flow(axes, any(flow.open for flow in flows))


def reduction(ledger: Ledger, input: Any, dim: Any = None, keepdim: Any = False, *, dtype: Any = None) -> Flow:
    """A sum, mean or extreme, which does not depend on the order along the axes that it removes."""
    x, dims = tensor(input), dim if isinstance(dim, (tuple, list)) else [dim]
    if not dims or not isinstance(keepdim, bool):
        raise Unprovable
    gone = {x.position(dim) for dim in dims}
    if max(dims) >= 0 and any(axis.is_assumed for axis in x.axes):  # without a batch, it would remove other axes
        ledger.pin(*(x.axes[index] for index in gone))
    axes = [(Axis(1), keepdim) if i in gone else (axis, True) for i, axis in enumerate(x.axes, -len(x.axes))]
    return x.like([axis for axis, stays in axes if stays])


def linear(ledger: Ledger, input: Any, weight: Any, bias: Any = None) -> Flow:
    """Ties the input's features to the weight's columns. Its rows are the result's features."""
    x, (produced, read) = tensor(input), _matrix(weight)
    leading, (features,) = x.split(1)
    _read(ledger, features, read)
    return tensor(elementwise(ledger, x.like([*leading, produced]), bias))


def matmul(ledger: Ledger, input: Any, other: Any) -> Flow:
    return linear(ledger, input, Flow(_matrix(other)[::-1]))


def _read(ledger: Ledger, channels: Axis, columns: Axis) -> None:
    """A product fails unless the two are equally long, which tells the size of a model's input."""
    if channels.size is None and channels.channels is None:
        channels.size = columns.size
    ledger.tie(channels, columns)


def _matrix(value: Any) -> list[Axis]:
    if tensor(value).open:
        raise Unprovable
    return value.learn_rank(2)


def embedding(ledger: Ledger, input: Any, weight: Any, *settings: Any, **named: Any) -> Flow:
    only_settings(settings, named)
    entries, features = tensor(weight).learn_rank(2)
    ledger.pin(entries)
    return tensor(input).like([*input.axes, features])


def convolution(
    spatial: int,
    ledger: Ledger,
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Any = 1,
) -> Flow:
    """As `linear`, with the pixels pinned. Groups all take the same order, and their outputs cannot move."""
    x, (produced, read, *kernel) = tensor(input), tensor(weight).learn_rank(spatial + 2)
    only_settings(stride, padding, dilation)
    if type(groups) is not int or read.size is None:
        raise Unprovable
    if x.open and len(x.axes) < spatial + 2:
        x.learn_rank(spatial + 2)[0].is_assumed = True
    leading, (channels, *pixels) = x.split(spatial + 1)
    ledger.pin(*kernel, *pixels)
    if bias is not None:
        produced = ledger.tie(produced, tensor(bias).learn_rank(1)[0])
    if groups == 1:
        _read(ledger, channels, read)
    elif read.size == 1 and produced.size == groups:  # depthwise
        produced = ledger.tie(channels, produced)
    else:
        ledger.pin(produced)
        if channels.size == groups * read.size:
            for start in range(0, groups * read.size, read.size):
                ledger.tie(ledger.part(channels, start, start + read.size), read)
        else:
            ledger.pin(channels, read)
    return Flow([*leading, produced, *(Axis() for _ in pixels)])


def pool(spatial: int, ledger: Ledger, input: Any, *settings: Any, **named: Any) -> Flow:
    """An operation on the last `spatial` axes, which it pins. It treats the indices along all others alike."""
    only_settings(settings, named)
    if named.get("return_indices"):
        raise Unprovable
    leading, pixels = tensor(input).split(spatial)
    ledger.pin(*pixels)
    return input.like([*leading, *(Axis() for _ in pixels)])


def adaptive_pool(spatial: int, ledger: Ledger, input: Any, output_size: Any, return_indices: Any = False) -> Flow:
    result = pool(spatial, ledger, input, output_size, return_indices=return_indices)
    sizes = output_size if isinstance(output_size, (tuple, list)) else [output_size] * spatial
    return result.like([*result.axes[:-spatial], *(Axis(size if type(size) is int else None) for size in sizes)])


def interpolate(ledger: Ledger, input: Any, *settings: Any, **named: Any) -> Flow:
    return pool(-tensor(input).position(2), ledger, input, *settings, **named)


def pad(ledger: Ledger, input: Any, pad: Any, mode: Any = "constant", value: Any = None) -> Flow:
    if not isinstance(pad, (tuple, list)):
        raise Unprovable
    return pool(len(pad) // 2, ledger, input, pad, value)


def per_channel(ledger: Ledger, input: Any, dim: int, *vectors: Any) -> Flow:
    """An operation with an entry of each vector for each index along `dim`, that treats all other indices alike."""
    channels = tensor(input).axis(dim) if any(v is not None for v in vectors) else Axis()
    for vector in vectors:
        if vector is not None:
            ledger.tie(channels, tensor(vector).learn_rank(1)[0])
    return tensor(input)


def batch_norm(
    ledger: Ledger,
    input: Any,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    *settings: Any,
    **named: Any,
) -> Flow:
    """And instance norm."""
    only_settings(settings, named)
    return per_channel(ledger, input, 1, running_mean, running_var, weight, bias)


def prelu(ledger: Ledger, input: Any, weight: Any) -> Flow:
    is_one_slope = not tensor(weight).open and all(axis.size == 1 for axis in weight.axes)
    return per_channel(ledger, input, 1, None if is_one_slope else weight)


def layer_norm(
    ledger: Ledger, input: Any, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: Any = None
) -> Flow:
    """And RMS norm. The statistics do not depend on any order, which leaves the weight and the bias."""
    only_settings(normalized_shape, eps)
    return tensor(elementwise(ledger, tensor(input), weight, bias))
