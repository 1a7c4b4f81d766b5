"""A multi-layer perceptron whose biases and activations are fused around the matrix products."""

from apex.mlp.mlp import MLP, MlpFunction, mlp_function

__all__ = ["MLP", "MlpFunction", "mlp_function"]
