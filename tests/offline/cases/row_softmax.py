import torch

import xentropy_cuda
from apex.contrib.transducer import TransducerJoint, TransducerLoss
from apex.contrib.xentropy import SoftmaxCrossEntropyLoss
from apex.transformer.functional import fused_softmax

WIDE = [
    "row_softmax.cross_entropy._cross_entropy_forward",
    "row_softmax.cross_entropy._cross_entropy_backward",
    "row_softmax.scaled_softmax._scaled_softmax_forward",
    "row_softmax.scaled_softmax._scaled_softmax_backward",
    "transducer.joint._joint_forward",
    "transducer.joint._joint_backward",
    "transducer.loss._transducer_normalise",
    "transducer.loss._transducer_gradient",
]


def leaf(*shape, dtype=torch.float16):
    return torch.empty(shape, dtype=dtype, requires_grad=True)


def backward(output):
    output.backward(torch.empty_like(output))


def run():
    for rows, classes, smoothing in [(64, 50257, 0.1), (2, 131072, 0.0), (64, 1001, 0.1)]:
        backward(SoftmaxCrossEntropyLoss.apply(leaf(rows, classes), torch.ones(rows, dtype=torch.int64), smoothing))
    logits, labels = leaf(8, 1024, dtype=torch.float32)[:, :1000], torch.ones(8, dtype=torch.int64)
    losses, lse = xentropy_cuda.forward(logits, labels, 0.0, False)
    xentropy_cuda.backward(losses, logits, lse, labels, 0.0)

    for length in (2048, 333):
        backward(fused_softmax.ScaledUpperTriangMaskedSoftmax.apply(leaf(1, length, length, dtype=torch.bfloat16), 0.5))
    for keys in (512, 20001):
        mask = torch.empty(2, 1, 4, keys, dtype=torch.bool)
        backward(fused_softmax.scaled_masked_softmax(leaf(2, 3, 4, keys, dtype=torch.bfloat16), mask, 0.5))
    backward(fused_softmax.ScaledSoftmax.apply(leaf(4, 64, dtype=torch.float32), 0.5))

    f_len, y_len = torch.tensor([3, 2], dtype=torch.int32), torch.tensor([1, 2], dtype=torch.int32)
    ends, labels = torch.tensor([6, 12]), torch.ones(2, 200, dtype=torch.int32)
    backward(TransducerLoss()(leaf(2, 3, 3, 1024), labels[:, :2], f_len, y_len, 0))
    backward(TransducerLoss(packed_input=True)(leaf(12, 1025), labels, f_len, y_len, 0, ends, 3))
    f, g = leaf(2, 3, 512), leaf(2, 3, 512)
    backward(TransducerJoint()(f, g, f_len, y_len + 1))
    backward(TransducerJoint(True, True, True, dropout_prob=0.1)(f, g, f_len, y_len + 1, ends, 12))
