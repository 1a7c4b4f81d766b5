"""The causal softmax(scale · input) of square matrices, without autograd. All above the diagonal is 0."""

from torch import Tensor

from apex._ops.scaled_softmax import Scale, scaled_softmax_backward, scaled_softmax_forward

__all__ = ["backward", "forward"]


def forward(input: Tensor, scale: Scale, /) -> Tensor:
    """The probabilities p."""
    return scaled_softmax_forward(input, None, scale, True)


def backward(grad_output: Tensor, probabilities: Tensor, scale: Scale, /) -> Tensor:
    """The gradient of the input, scale·p·(dy − Σ p·dy), as a new tensor."""
    return scaled_softmax_backward(grad_output, probabilities, scale, True)
