"""The standalone models give one process's losses and gradients at every topology."""

import dataclasses
import runpy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from apex.transformer import parallel_state, tensor_parallel
from apex.transformer.pipeline_parallel import build_model, get_forward_backward_func, utils
from apex.transformer.testing import BertModel, Config, GPTModel, finish_gradients
from support import ROOT, assert_close
from support.ranks import the_device
from support.transformer import check_on_ranks, pretend

CONFIG = Config(vocab_size=12, max_sequence_length=6, hidden_size=8, num_layers=8, num_attention_heads=2)
MODELS = {"gpt": GPTModel, "bert": BertModel}


def inputs(name, rows):
    tokens, labels = torch.randint(12, (2, rows, 6))
    if name == "gpt":
        return [tokens, labels]
    return [tokens, torch.arange(6) < torch.randint(1, 7, (rows, 1)), tokens % 2, labels.where(labels > 3, -100)]


def equals_one_process(rank, name, tensor, pipeline, microbatches, chunks=None, sequence_parallel=False):
    pretend()
    whole = MODELS[name](CONFIG).to(the_device(), torch.float64)
    replicas = torch.distributed.get_world_size() // (tensor * pipeline)
    batch = [values.to(the_device()) for values in inputs(name, 2 * microbatches * replicas)]
    (want := whole(*batch)).mean().backward()

    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(tensor, pipeline, chunks)
    utils.setup_microbatch_calculator(rank, None, len(want), 2, replicas)
    replica, shard, stage, _ = parallel_state.get_rank_info()
    config = dataclasses.replace(CONFIG, sequence_parallel=sequence_parallel)
    models = build_model(lambda **roles: MODELS[name](config, **roles).double(), True, chunks)
    losses = get_forward_backward_func(chunks, pipeline)(
        lambda batch, model, checkpoint=False: (model(*batch, checkpoint), lambda y: (y.mean(), y.detach())),
        [values.chunk(replicas)[replica] for values in batch],
        models,
        forward_only=False,
        tensor_shape=(6, 2, 8),
        dtype=torch.float64,
        sequence_parallel_enabled=sequence_parallel,
        num_micro_batches_with_partial_activation_checkpoints=1,
    )
    finish_gradients(models)

    assert len(losses) == (microbatches if stage == pipeline - 1 else 0)
    if losses:
        assert_close(torch.cat(losses), want.chunk(replicas)[replica])
    for model in utils.unwrap_model(models):
        for key, parameter in model.named_parameters():
            grad = whole.get_parameter(key).grad
            own = grad.chunk(tensor, parameter.partition_dim)[shard] if parameter.tensor_model_parallel else grad
            assert_close(parameter.grad, own)
    norm = nn.utils.parameters_to_vector(whole.parameters()).norm().item()
    assert utils.calc_params_l2_norm(models, False) == pytest.approx(norm, rel=1e-6)


# Ranks; then the tensor and pipeline sizes, microbatches, chunks and sequence parallelism.
TOPOLOGIES = [
    (2, (2, 1, 2)),
    (2, (2, 1, 2, None, True)),
    (2, (1, 2, 5)),
    (2, (1, 2, 1)),
    (2, (1, 2, 4, 2)),
    (2, (1, 2, 2, 4)),
    (4, (2, 2, 3)),
    (4, (2, 2, 3, None, True)),
    (4, (2, 2, 4, 2, True)),
    (4, (1, 2, 3)),
    (4, (1, 2, 4, 2)),
    (4, (2, 1, 2, None, True)),
    (4, (1, 4, 6)),
    (4, (1, 4, 2)),
    (4, (1, 4, 8, 2)),
]


@pytest.mark.parametrize(("size", "topology"), TOPOLOGIES, ids=str)
def test_gpt(size, topology):
    check_on_ranks(size, (equals_one_process, "gpt", *topology))


def test_bert():
    check_on_ranks(4, (equals_one_process, "bert", 2, 2, 4, 2, True), (equals_one_process, "bert", 1, 2, 3))


def test_on_ranks_that_share_a_gpu(gpu):
    checks = [(equals_one_process, "gpt", *topology) for size, topology in TOPOLOGIES if size == 4]
    check_on_ranks(4, *checks, (equals_one_process, "bert", 2, 2, 4, 2, True), device=gpu)


def test_on_one_rank(one_rank):
    equals_one_process(0, "gpt", 1, 1, 3)


def test_gpt_is_a_causal_pre_norm_transformer():
    pretend()
    model, (tokens, labels) = GPTModel(CONFIG).double(), inputs("gpt", 3)
    x = model.words.weight[tokens] + model.positions
    for layer in model.layers.values():
        q, k, v = F.linear(F.layer_norm(x, (8,)), layer.qkv.weight).view(3, 6, 2, 3, 4).permute(3, 0, 2, 1, 4)
        scores = q @ k.mT / 2 + torch.full((6, 6), -torch.inf).triu(1)
        x = x + F.linear((scores.softmax(-1) @ v).transpose(1, 2).flatten(2), layer.out.weight)
        x = x + F.linear(F.gelu(F.linear(F.layer_norm(x, (8,)), layer.up.weight)), layer.down.weight)
    logits = F.layer_norm(x, (8,)) @ model.words.weight.t()
    assert_close(model(tokens), logits)
    assert_close(model(tokens, labels), F.cross_entropy(logits.mT, labels, reduction="none"))


def test_bert_sees_later_tokens_but_no_padding():
    pretend()
    model, tokens, mask = BertModel(CONFIG).double(), torch.tensor([[1, 2, 3, 4]]), torch.tensor([[1, 1, 1, 0]])
    assert_close(model(tokens, mask)[:, :3], model(tokens[:, :3]))
    assert not torch.allclose(model(tokens)[:, :3], model(tokens[:, :3]))


def dropout_keeps_replicated_gradients_equal(rank):
    parallel_state.initialize_model_parallel(2)
    batch, grads = [values.to(the_device()) for values in inputs("gpt", 2)], []
    for checkpoint in (False, True):
        tensor_parallel.model_parallel_cuda_manual_seed(3)
        model = GPTModel(dataclasses.replace(CONFIG, dropout=0.3)).to(the_device())
        model(*batch, checkpoint).mean().backward()
        grads.append(model.positions.grad)
    assert torch.equal(*grads)
    return grads[0]


def test_dropout():
    assert torch.equal(*check_on_ranks(2, dropout_keeps_replicated_gradients_equal))


@pytest.mark.parametrize("stage", range(4))
def test_every_stage_refuses_a_size_that_does_not_divide(stage):
    pretend(tensor=(2, 0), pipeline=(4, stage))
    for name, size in (("vocab_size", 13), ("num_layers", 6), ("num_attention_heads", 1), ("hidden_size", 9)):
        with pytest.raises(AssertionError, match=rf"{name} \({size}\)"):
            GPTModel(dataclasses.replace(CONFIG, **{name: size}), stage == 0, stage == 3)


def example_losses(rank, arguments):
    example = runpy.run_path(str(ROOT / "examples" / "train_gpt_parallel.py"))
    small = "--width 16 --context 8 --batch 8 --micro-batch 2 --steps 12"
    losses = example["train"](example["parse_arguments"](f"{small} {arguments}".split()))
    return [loss.item() for loss in losses if loss is not None]


def test_the_example_learns_the_same_at_every_topology():
    (want,) = check_on_ranks(1, (example_losses, ""))
    assert want[-1] < want[0] - 0.5
    for arguments in ("--tensor 2 --pipeline 2 --sequence-parallel", "--pipeline 2 --chunks 2"):
        assert check_on_ranks(4, (example_losses, arguments))[-1] == pytest.approx(want, rel=1e-4)
