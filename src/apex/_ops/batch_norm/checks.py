"""What batch norm asks of its tensors."""

from torch import Tensor

from apex._runtime.operands import check_device, check_floating


def check_input(x: Tensor, **alike: Tensor | None) -> None:
    """The tensors in `alike` have a value for each of the input's."""
    if x.dim() < 2:
        raise ValueError(f"input has shape {tuple(x.shape)}, but needs a batch dimension and a channel dimension.")
    check_floating("input", x)
    for name, tensor in alike.items():
        if tensor is not None:
            check_floating(name, tensor)
            check_device(name, tensor, x)
            if tensor.shape != x.shape:
                raise RuntimeError(f"{name} has shape {tuple(tensor.shape)}, but the input has {tuple(x.shape)}.")


def check_per_channel(x: Tensor, axis: int, **vectors: Tensor | None) -> None:
    for name, vector in vectors.items():
        if vector is not None:
            check_floating(name, vector)
            check_device(name, vector, x)
            if vector.shape != (x.shape[axis],):
                raise RuntimeError(
                    f"{name} has shape {tuple(vector.shape)}, but the input of shape {tuple(x.shape)} has "
                    f"{x.shape[axis]} channels in {'its last dimension' if axis == -1 else 'dimension 1'}."
                )


def one_value_error(x: Tensor) -> ValueError:
    return ValueError(
        f"Expected more than 1 value per channel when training, got input size {tuple(x.shape)}. "
        "Use a larger batch, or drop the last one."
    )
