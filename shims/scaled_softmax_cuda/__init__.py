"""softmax(scale · input) over the last dimension, without autograd."""

from torch import Tensor

from apex._ops.scaled_softmax import Scale, scaled_softmax_backward, scaled_softmax_forward

__all__ = ["backward", "forward"]


def forward(input: Tensor, scale: Scale, /) -> Tensor:
    """The probabilities p."""
    return scaled_softmax_forward(input, None, scale, False)


def backward(grad_output: Tensor, probabilities: Tensor, scale: Scale, /) -> Tensor:
    """The gradient of the input, scale·p·(dy − Σ p·dy), as a new tensor."""
    return scaled_softmax_backward(grad_output, probabilities, scale, False)
