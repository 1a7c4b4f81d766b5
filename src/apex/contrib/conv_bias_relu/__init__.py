"""A 2-D convolution with the bias, mask, frozen scale and ReLU that follow it."""

from apex.contrib.conv_bias_relu.conv_bias_relu import ConvBias, ConvBiasMaskReLU, ConvBiasReLU, ConvFrozenScaleBiasReLU

__all__ = ["ConvBias", "ConvBiasMaskReLU", "ConvBiasReLU", "ConvFrozenScaleBiasReLU"]
