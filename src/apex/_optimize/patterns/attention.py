"""Attention's mask, laid out so that PyTorch's fused kernels take it.

They need adjacent elements along the keys. A position bias that is looked up for each head, as T5's is, has the heads
adjacent, and PyTorch would then compute the whole matrix of scores in float32.
"""

from torch import Tensor
from torch.fx import Graph

from apex._optimize.patterns.graph import add_call, meta_of, nodes_named, shape_of


def lay_out_masks(graph: Graph) -> None:
    for node in nodes_named(graph, ("scaled_dot_product_attention",)):
        mask = node.args[3] if len(node.args) > 3 else node.kwargs.get("attn_mask")
        if shape_of(mask):
            laid_out = add_call(node, along_keys, mask)
            laid_out.meta.update(tensor=meta_of(mask), name="", owner=node.meta["owner"])
            node.replace_input_with(mask, laid_out)


def along_keys(mask: Tensor) -> Tensor:
    return mask if mask.stride(-1) == 1 else mask.contiguous()
