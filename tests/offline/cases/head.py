import torch

from apex._kernels.row_softmax import head
from apex._ops.head.formula import Formula, head_of
from apex._ops.head.passes import Pull

WIDE = ["row_softmax.head._head_rows", "row_softmax.head._head_rescale"]


def run():
    logits, order = torch.empty(4, 50304, dtype=torch.bfloat16), torch.empty(4, dtype=torch.int32)
    target, results = torch.empty(4, dtype=torch.int64), torch.empty(3, 4)
    plain = head_of(Formula(1.0, 0.0, 0.0, 0.0, False, -100), target, None, 0, 50257, 50257)
    head.survey(target, None, torch.empty(3, len(target)), 50257, -100, False)
    head.finish(logits, order, plain, None, results, Pull(results[0, 0], None, None))
    head.finish(logits, order, plain, head.measure(logits, order, plain), results, Pull(None, results[0], results[1]))
    head.rescale(logits, logits, None, results[0, 0], None)
