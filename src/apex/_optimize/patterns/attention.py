"""Attention stays PyTorch's, but is kept from waiting for a plan at each new length."""

from torch.fx import Graph

from apex._ops.attention.any_length import attention_at_any_length, pytorchs_attention


def route_attention(graph: Graph) -> None:
    for node in graph.nodes:
        if node.target is pytorchs_attention:
            node.target = attention_at_any_length
