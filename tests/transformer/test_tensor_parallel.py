import copy
import functools
import itertools
import pickle

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from apex.transformer import layers, parallel_state, tensor_parallel, utils
from apex.transformer.tensor_parallel import ColumnParallelLinear as Column
from apex.transformer.tensor_parallel import RowParallelLinear as Row
from apex.transformer.tensor_parallel import VocabParallelEmbedding, mappings, vocab_parallel_cross_entropy
from support import FLOATS, assert_close, saved_tensors
from support.ranks import is_on_nccl, the_device
from support.transformer import check_on_ranks, pretend

WHOLE = {"use_cpu_initialization": True, "keep_master_weight_for_test": True, "params_dtype": torch.float64}


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64).to(the_device())


def leaf(x):
    return x.detach().clone().requires_grad_()


def start(rank):
    """The size of the tensor group, and a function that gives this rank's piece."""
    parallel_state.initialize_model_parallel(size := dist.get_world_size())
    return size, lambda x, dim: x if dim is None else x.chunk(size, dim)[rank]


def each_mapping(rank):
    size, piece = start(rank)
    moves = {
        "keep": lambda xs: xs[rank],
        "sum": lambda xs: xs.sum(0),
        "split columns": lambda xs: piece(xs[rank], -1),
        "split rows": lambda xs: piece(xs[rank], 0),
        "join columns": lambda xs: torch.cat(list(xs), -1),
        "join rows": lambda xs: torch.cat(list(xs)),
        "sum and split": lambda xs: piece(xs.sum(0), 0),
    }
    for function, forward, backward in (
        (mappings.copy_to_tensor_model_parallel_region, "keep", "sum"),
        (mappings.reduce_from_tensor_model_parallel_region, "sum", "keep"),
        (mappings.scatter_to_tensor_model_parallel_region, "split columns", "join columns"),
        (mappings.gather_from_tensor_model_parallel_region, "join columns", "split columns"),
        (mappings.scatter_to_sequence_parallel_region, "split rows", "join rows"),
        (mappings.gather_from_sequence_parallel_region, "join rows", "sum and split"),
        (lambda x: mappings.gather_from_sequence_parallel_region(x, False), "join rows", "split rows"),
        (mappings.reduce_scatter_to_sequence_parallel_region, "sum and split", "join rows"),
    ):
        for xs in (randn(size, 2 * size, 2, size), randn(size, size, 2, 2 * size).transpose(1, 3)):
            y = function(x := leaf(xs[rank]))
            dys = randn(size, *y.shape)
            (dx,) = torch.autograd.grad(y, x, dy := dys[rank].clone())
            assert_close(y, moves[forward](xs))
            assert_close(dx, moves[backward](dys))
            assert torch.equal(x, xs[rank]) and torch.equal(dy, dys[rank])
    flat = randn(size, 5)
    assert torch.equal(utils.gather_split_1d_tensor(utils.split_tensor_into_1d_equal_chunks(flat)), flat.flatten())
    with pytest.raises(AssertionError, match=rf"\(5\).*\({size}\)"):
        mappings.reduce_scatter_to_sequence_parallel_region(randn(5, 2))
    parallel_state.set_tensor_model_parallel_world_size(7)
    with pytest.raises(RuntimeError, match="set to 7"):
        mappings.reduce_from_tensor_model_parallel_region(flat)


def linear_layers(rank):
    size, piece = start(rank)
    split = {"sequence_parallel_enabled": True}
    variants = [  # with the dimensions along which the input and the output are split
        (Column, {}, None, None),
        (Column, {"gather_output": False}, None, -1),
        (Column, {"gather_output": False, **split}, 0, -1),
        (Row, {}, None, None),
        (Row, {"input_is_parallel": True}, -1, None),
        (Row, {"input_is_parallel": True, **split}, -1, 0),
    ]
    for (kind, options, x_dim, y_dim), fused, batch in itertools.product(variants, (False, True), ((), (2,))):
        layer = kind(2 * size, 3 * size, gradient_accumulation_fusion=fused, **options, **WHOLE).to(the_device())
        weight_dim, bias_dim = (0, 0) if kind is Column else (1, None)
        x, w, b = map(leaf, (randn(size, *batch, 2 * size), layer.master_weight.to(the_device()), randn(3 * size)))
        layer.bias.data.copy_(piece(b, bias_dim))
        layer.weight.main_grad = torch.ones_like(layer.weight)
        want = F.linear(x, w, b)
        want.backward(dy := randn(*want.shape))
        got, _ = layer(own_x := leaf(piece(x, x_dim)))
        got.mul_(1.0).backward(piece(dy, y_dim))
        assert_close(got, piece(want, y_dim))
        assert_close(own_x.grad, piece(x.grad, x_dim))
        assert (layer.weight.grad is None) == fused
        assert_close(layer.weight.main_grad - 1 if fused else layer.weight.grad, piece(w.grad, weight_dim))
        if getattr(layer.bias, "sequence_parallel_enabled", False):
            dist.all_reduce(layer.bias.grad)
        assert_close(layer.bias.grad, piece(b.grad, bias_dim))
    layer = Column(2, size, gather_output=False, **split, **WHOLE).to(the_device())
    assert sorted(t.numel() for t in saved_tensors(lambda: layer(leaf(randn(5, 2))))[1]) == [2, 10]  # not gathered
    with torch.autocast(the_device().type, torch.bfloat16):
        (y := layer.float()(randn(5, 2).float())[0]).sum().backward()
    assert (y.dtype, layer.weight.grad.dtype) == (torch.bfloat16, torch.float32)


def embedding(rank):
    size, piece = start(rank)
    whole = leaf(randn(3 * size, 4).float())
    table = VocabParallelEmbedding(3 * size, 4, lambda w: w.copy_(whole), use_cpu_initialization=True).to(the_device())
    ids = torch.randint(3 * size, (7, 2)).to(the_device())
    dy = randn(7, 2, 4).float()
    for y in (got := table(ids), want := F.embedding(ids, whole)):
        y.backward(dy)
    assert torch.equal(got, want)
    assert_close(table.weight.grad, piece(whole.grad, 0))
    assert not table(ids.new_tensor([-1, 3 * size])).any()


def smoothed_loss(logits, target, smoothing):
    """By the definition. Rows whose target is no class have no loss."""
    is_label = target[..., None] == torch.arange(logits.shape[-1], device=target.device)
    weights = torch.full_like(logits, smoothing / (logits.shape[-1] - 1)).masked_fill(is_label, 1 - smoothing)
    return -(weights * logits.log_softmax(-1).masked_fill(weights == 0, 0.0)).sum(-1) * is_label.any(-1)


def cross_entropy(rank):
    size, piece = start(rank)
    for dtype, smoothing, offset in (
        *itertools.product(FLOATS, (0.0, 0.2), (0.0,)),
        (torch.float32, 0.2, 1e4),
        (torch.float64, 0.99, 0.0),
        (torch.float32, 0.0, -torch.inf),
    ):
        values = 3 * randn(3, 2, 5 * size)
        target = torch.randint(5 * size, (3, 2)).to(the_device())
        if offset == -torch.inf:  # a padded vocabulary, which fills the last shard
            values[..., 3 if size == 1 else -5 :] = offset
            target %= 3
        else:
            values += offset
        target[0] = target.new_tensor([-100, 5 * size])
        logits, own = leaf(values.to(dtype).double()), leaf(piece(values.to(dtype), -1))
        want, got = smoothed_loss(logits, target, smoothing), vocab_parallel_cross_entropy(own, target, smoothing)
        want.sum().backward()
        got.sum().backward()
        assert got.dtype == dtype and torch.equal(own, piece(values.to(dtype), -1))
        assert_close(got, want)
        assert_close(own.grad, piece(logits.grad, -1))
    assert vocab_parallel_cross_entropy(leaf(randn(0, 5).float()), target[:0, 0]).shape == (0,)


def a_real_vocabulary(rank):
    """With few rows, several programs share each."""
    size, piece = start(rank)
    for rows, smoothing in itertools.product((3, 600), (0.0, 0.1)):
        values, target = randn(rows, 25_129 * size).bfloat16(), torch.randint(25_129 * size, (rows,)).to(the_device())
        logits, own = leaf(values.double()), leaf(piece(values, -1))
        got, saved = saved_tensors(functools.partial(vocab_parallel_cross_entropy, own, target, smoothing))
        assert [tensor.data_ptr() for tensor in saved if tensor.numel() > rows] == [own.data_ptr()]
        for loss in (got, want := smoothed_loss(logits, target, smoothing)):
            loss.sum().backward()
        assert_close(got, want)
        assert_close(own.grad, piece(logits.grad, -1))


def second_derivatives(rank):
    size, piece = start(rank)
    for x_dim in (None, 0):
        layer = Column(3, 2 * size, False, False, sequence_parallel_enabled=x_dim == 0, **WHOLE).to(the_device())
        x, w = leaf(randn(size, 3)), leaf(layer.master_weight.to(the_device()))
        own_x, target = leaf(piece(x, x_dim)), torch.randint(2 * size, (size,)).to(the_device())
        for loss, inputs in (
            (smoothed_loss(x @ w.t(), target, 0.1), (x, w)),
            (vocab_parallel_cross_entropy(layer(own_x)[0], target, 0.1), (own_x, layer.weight)),
        ):
            grads = torch.autograd.grad(loss.square().sum(), inputs, create_graph=True)
            sum(grad.square().sum() for grad in grads).backward()
        assert_close(own_x.grad, piece(x.grad, x_dim))
        assert_close(layer.weight.grad, piece(w.grad, 0))


def broadcasting(rank):
    start(rank)
    data = {"text": torch.arange(6).view(2, 3).t(), "scalar": torch.tensor(7), "none": torch.ones(0, 2).long(), "x": 1}
    got = tensor_parallel.broadcast_data(["text", "scalar", "none"], None if rank else data, torch.int64)
    assert list(got) == ["text", "scalar", "none"]
    assert all(tensor.device == the_device() and torch.equal(tensor.cpu(), data[key]) for key, tensor in got.items())
    for key, message in (("text", "dtype torch.int64"), ("absent", "no 'absent'"), ("x", "must be a tensor")):
        with pytest.raises(AssertionError, match=message):
            tensor_parallel.broadcast_data([key], None if rank else data, torch.float32)


CHECKS = (each_mapping, linear_layers, embedding, cross_entropy, second_derivatives, broadcasting)


@pytest.mark.parametrize("size", [2, 3])
def test_shards_together_equal_the_unsplit_operation(size):
    check_on_ranks(size, *CHECKS, *[a_real_vocabulary] * is_on_nccl())


def test_on_ranks_that_share_a_gpu(gpu):
    check_on_ranks(2, *CHECKS, a_real_vocabulary, device=gpu)


@pytest.mark.parametrize("check", CHECKS[1:])
def test_on_one_rank(check, one_rank):
    check(0)


def test_the_kernels_serve_a_shard_of_the_classes(kernel_device):
    check_on_ranks(2, cross_entropy, device=kernel_device)


def test_sizes_that_do_not_divide_are_named():
    pretend(tensor=(4, 1))
    for build, message in (
        (lambda: Column(8, 6, **WHOLE), r"output_size \(6\).*\(4\)"),
        (lambda: Row(6, 8, **WHOLE), r"input_size \(6\).*\(4\)"),
        (lambda: Column(8, 8, stride=3, **WHOLE), r"\(2\).*stride \(3\)"),
        (lambda: VocabParallelEmbedding(10, 8), r"num_embeddings \(10\).*\(4\)"),
    ):
        with pytest.raises(AssertionError, match=message):
            build()


def test_bad_input_is_refused():
    pretend()
    x = torch.ones(3, 2, dtype=torch.float64)
    for call, message in (
        (lambda: Column(2, 2, sequence_parallel_enabled=True), "gather_output"),
        (lambda: Row(2, 2, sequence_parallel_enabled=True), "input_is_parallel"),
        (lambda: Row(2, 2), "model_parallel_cuda_manual_seed"),
        (lambda: Row(4, 2, **WHOLE)(x), r"shape \(3, 2\)"),
        (lambda: Row(2, 2, gradient_accumulation_fusion=True, **WHOLE)(x)[0].sum().backward(), "main_grad"),
        (lambda: vocab_parallel_cross_entropy(x, torch.zeros(2).long()), r"target \(2,\)"),
        (lambda: vocab_parallel_cross_entropy(x, torch.zeros(3)), "integers"),
    ):
        with pytest.raises(RuntimeError, match=message):
            call()
    with pytest.raises(AssertionError, match="below 1"):
        vocab_parallel_cross_entropy(x, torch.zeros(3).long(), 1.0)


def test_main_grad_under_autocast_and_a_frozen_weight():
    pretend()
    layer, x = Column(4, 3, gradient_accumulation_fusion=True, use_cpu_initialization=True), torch.randn(5, 4)
    layer.weight.main_grad = torch.zeros(3, 4)
    with torch.autocast("cpu", torch.bfloat16):
        layer(x)[0].sum().backward()
        layer.weight.requires_grad_(False)
        layer(x)[0].sum().backward()
    assert layer.weight.grad is None and layer.bias.grad.tolist() == [10.0] * 3
    assert_close(layer.weight.main_grad, x.bfloat16().double().sum(0).expand(3, 4))


def test_device_initialisation_draws_from_the_ranks_own_stream():
    pretend(tensor=(2, 1))
    tensor_parallel.model_parallel_cuda_manual_seed(5)
    weight = Column(3, 4, init_method=lambda w: w.normal_()).weight
    generator = torch.Generator(the_device()).manual_seed(5 + 2718 + 1)
    assert torch.equal(weight, torch.empty(2, 3, device=the_device()).normal_(generator=generator))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_copies_keep_their_tags(duplicate):
    pretend(tensor=(2, 1))
    row = duplicate(Row(8, 2, input_is_parallel=True, stride=2, sequence_parallel_enabled=True, **WHOLE))
    assert vars(row.weight) == {"tensor_model_parallel": True, "partition_dim": 1, "partition_stride": 2}
    assert vars(row.bias) == {"sequence_parallel_enabled": True}
    for kind in (layers.FusedLayerNorm, layers.MixedFusedLayerNorm, layers.FastLayerNorm):
        assert duplicate(kind(4, sequence_parallel_enabled=True)).bias.sequence_parallel_enabled
    with pytest.raises(AssertionError, match="already has"):
        tensor_parallel.set_tensor_model_parallel_attributes(row.weight, True, 0, 1)


def assigned(module):
    module.load_state_dict({name: value.clone() for name, value in module.state_dict().items()}, assign=True)
    return module


@pytest.mark.parametrize("replace", [assigned, lambda module: module.to("meta").to_empty(device="cpu")])
def test_new_parameters_take_over_the_tags(replace):
    pretend(tensor=(2, 1))
    split = {"sequence_parallel_enabled": True}
    norms = [kind(4, **split) for kind in (layers.FusedLayerNorm, layers.MixedFusedLayerNorm, layers.FastLayerNorm)]
    model = torch.nn.Sequential(Column(2, 4, **WHOLE), Row(4, 2, input_is_parallel=True, **split, **WHOLE), *norms)
    before = [(parameter, dict(vars(parameter))) for parameter in model.parameters()]
    for parameter, (old, tags) in zip(replace(model).parameters(), before, strict=True):
        assert parameter is not old and tags and vars(parameter) == tags
