"""The sums of gradients that a schedule leaves to the trainer."""

from typing import Any

from apex._distributed.collectives import all_reduce
from apex._distributed.flat import flatten, unflatten
from apex.transformer import parallel_state
from apex.transformer.pipeline_parallel.utils import listify_model, unwrap_model


def finish_gradients(model: Any) -> None:
    """Sum the gradients of sequence parallel parameters, and those of the two copies of the word embedding.

    Every rank calls this once between the schedule and the optimizer's step, with what `build_model` returned.
    """
    chunks = unwrap_model(listify_model(model))
    partial = [
        parameter.grad
        for chunk in chunks
        for parameter in chunk.parameters()
        if getattr(parameter, "sequence_parallel_enabled", False) and parameter.grad is not None
    ]
    if partial and parallel_state.get_tensor_model_parallel_world_size() > 1:
        flat = flatten(partial)
        all_reduce(flat, parallel_state.get_tensor_model_parallel_group())
        for grad, total in zip(partial, unflatten(flat, partial)):
            grad.copy_(total)
    for chunk in chunks:
        if chunk.pre_process != chunk.post_process and chunk.words.weight.grad is not None:
            all_reduce(chunk.words.weight.grad, parallel_state.get_embedding_group())
