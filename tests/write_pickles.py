"""`python tests/write_pickles.py VERSION` writes what `test_stored_pickles.py` reads.

The expected results come from the objects that were pickled, not from copies. Run it on the oldest Python and PyTorch
that are supported, whose pickles the newer ones open.
"""

import functools
import gzip
import io
import math
import operator
import os
import pickle
import sys
import tempfile
import types
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict

from apex import RNN, amp, fp16_utils, fused_dense, mlp, normalization, parallel, transformer
from apex.amp.handle import AmpHandle
from apex.contrib import bottleneck, cudnn_gbn, fmha, group_norm, groupbn, layer_norm, multihead_attn, transducer
from apex.contrib.bottleneck.bottleneck import FrozenBatchNorm2d
from apex.contrib.sparsity import ASP
from apex.contrib.sparsity.semi_structured import SemiStructuredLinear
from apex.parallel.LARC import LARC
from apex.reparameterization import apply_weight_norm
from apex.RNN.cells import mLSTMRNNCell
from apex.transformer import tensor_parallel, testing
from apex.transformer.functional.fused_softmax import FusedScaleMaskSoftmax, GenericFusedScaleMaskSoftmax
from support.amp import forget_amp
from support.optimizers import OPTIMIZERS
from support.ranks import join
from test_stored_formats import WRAPPERS
from test_stored_pickles import DATA, backward, bfloat16_run, call, pattern, predict, train

BF16 = torch.bfloat16
INNER = {"fused": OPTIMIZERS["adamw"].make, "torch": functools.partial(torch.optim.AdamW, lr=0.05, eps=0.01)}
LEVELS = {level: {"opt_level": level} for level in ("O0", "O1", "O2", "O3")}
LEVELS["O2-bfloat16"] = {"opt_level": "O2", "cast_model_type": BF16}
STORAGE = {
    "remainders": {"store_param_remainders": True},
    "stochastic": {"stochastic_rounding": True, "rounding_seed": 7},
    "bfloat16-moments": {"exp_avg_dtype": BF16, "exp_avg_sq_dtype": BF16, "rounding_seed": 7},
    "clipped": {"clip_grad_norm": 0.5},
}


def dumps(value):
    """`pickle.dumps`, but views go on sharing their memory, as they do in `torch.save`."""
    storages = {}

    class Pickler(pickle.Pickler):
        def reducer_override(self, item):
            if isinstance(item, torch.TypedStorage):
                first = storages.setdefault(item.data_ptr(), item)
                return NotImplemented if first is item else (operator.getitem, ([first], 0))
            return NotImplemented

    Pickler(file := io.BytesIO(), protocol=4).dump(value)
    return file.getvalue()


def mid_run(model, optimizer):
    """Three steps and, if the loss is scaled, an overflow that moves the scale from where it starts."""
    if train(model, optimizer, [0])["scale 0"] > 1:
        backward(model, optimizer, 1, factor=math.inf)
        optimizer.step()
        optimizer.zero_grad()
    train(model, optimizer, [2, 3])


def unstepped(model, optimizer):
    pass


def loaded(model, optimizer):
    """The model is loaded last, so the low bits that were loaded have yet to reach the masters."""
    mid_run(model, optimizer)
    states = pickle.loads(pickle.dumps([optimizer.state_dict(), model.state_dict()]))
    train(model, optimizer, [4])
    optimizer.load_state_dict(states[0])
    model.load_state_dict(states[1])


def overflowed(model, optimizer):
    mid_run(model, optimizer)
    backward(model, optimizer, 4, factor=math.inf)
    model.zero_grad()  # so that nothing but the optimizer knows of it
    for master in amp.master_params(optimizer):
        master.grad = None


def delayed(model, optimizer):
    mid_run(model, optimizer)
    backward(model, optimizer, 4, delay_unscale=True)


def run(make, dtype=torch.float32, prepare=mid_run, settings=None, has_own_forward=False):
    """The entry of a model whose Linear has `dtype` and whose norm is float32, under amp if there are `settings`."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 6).to(dtype), nn.BatchNorm1d(6)).eval()
    if has_own_forward:
        model.forward = functools.partial(nn.Sequential.forward, model)
    optimizer = make(model.parameters())
    if settings:
        amp.initialize(model, optimizer, verbosity=0, **settings)
    prepare(model, optimizer)
    entry = {"pickle": dumps((model, optimizer)), "amp": settings, "amp_state": amp.state_dict()}
    entry["grads"] = [p.grad.clone() for p in model.parameters()] if prepare is delayed else []
    entry["output"] = predict(model) if settings else None
    entry |= {"after": train(model, optimizer), "amp_state_after": amp.state_dict()}
    forget_amp()
    return entry


def around(make, wrapper, **options):
    return lambda params: wrapper(make(params), **options)


def runs():
    half, o2 = torch.float16, LEVELS["O2"]
    scaling = {"dynamic_loss_scale": True, "dynamic_loss_args": {"init_scale": 64.0, "scale_window": 3}}
    for inner, make in INNER.items():
        for level, settings in LEVELS.items():
            yield f"{level}-{inner}", run(make, settings=settings)
        for moment in (unstepped, loaded, overflowed, delayed):
            yield f"O2-{moment.__name__}-{inner}", run(make, prepare=moment, settings=o2)
        yield f"O2-larc-{inner}", run(around(make, LARC), settings=o2)
        yield f"larc-{inner}", run(around(make, LARC, trust_coefficient=0.01))
        yield f"OptimWrapper-{inner}", run(around(make, AmpHandle().wrap_optimizer))
        for name, wrapper in WRAPPERS.items():
            yield f"FP16_Optimizer-{name}-{inner}", run(around(make, wrapper, verbose=False, **scaling), half)
    yield "O2-instance-forward", run(INNER["fused"], settings=o2, has_own_forward=True)
    for name, declaration in OPTIMIZERS.items():
        yield name, run(declaration.make, half)
    for name in ("adamw", "adam-capturable", "lamb-mixed"):
        yield f"{name}-unstepped", run(OPTIMIZERS[name].make, half, unstepped)
    yield "adamw-masters", run(functools.partial(INNER["fused"], master_weights=True), BF16)
    for name in ("adamw", "lamb"):
        for mode, options in STORAGE.items():
            yield f"{name}-{mode}", run(functools.partial(OPTIMIZERS[name].make, **options), BF16)


def pruned():
    model = nn.Sequential(nn.Linear(16, 8))
    ASP.init_model_for_pruning(model, verbosity=0, allow_recompute_mask=True, allow_permutation=False)
    ASP.compute_sparse_masks()
    ASP.reset()
    return model


def layers():
    """For each kind of input, the layers that take it."""
    x, image = pattern((3, 2, 4), 0), pattern((2, 4, 3, 3), 1)
    tokens, lengths = torch.tensor([[1, 2], [3, 1]]), torch.tensor([3, 2], dtype=torch.int32)
    config = testing.Config(vocab_size=4, max_sequence_length=2, hidden_size=4, num_layers=1, num_attention_heads=2)
    bert = types.SimpleNamespace(attention_probs_dropout_prob=0.0, num_attention_heads=2, hidden_size=4)
    on_cpu, causal = {"use_cpu_initialization": True}, transformer.AttnMaskType.causal
    norms = [normalization.FusedLayerNorm, normalization.FusedRMSNorm, layer_norm.FastLayerNorm]
    norms += [normalization.MixedFusedLayerNorm, normalization.MixedFusedRMSNorm, transformer.layers.FastLayerNorm]
    norms += [transformer.layers.FusedLayerNorm, transformer.layers.MixedFusedLayerNorm]
    yield (x,), [kind(4, eps=0.1) for kind in norms]
    yield (x,), [mlp.MLP([4, 3, 2], activation="sigmoid"), SemiStructuredLinear(4, 2)]
    yield (x,), [fused_dense.FusedDense(4, 2), fused_dense.FusedDenseGeluDense(4, 3, 2)]
    yield (x,), [fp16_utils.tofp16(), fp16_utils.FP16Model(nn.Linear(4, 2))]
    yield (x,), [apply_weight_norm(nn.Linear(4, 2)), parallel.DistributedDataParallel(nn.Linear(4, 2))]
    yield (x,), [kind(4, 2, 1) for kind in (RNN.LSTM, RNN.GRU, RNN.ReLU, RNN.Tanh, RNN.mLSTM)]
    yield (x,), [RNN.LSTM(4, 3, 1, bidirectional=True, output_size=2)]
    yield (x[0],), [RNN.GRU(4, 2, 1).rnns[0], mLSTMRNNCell(4, 2)]
    yield (
        (x,),
        [tensor_parallel.ColumnParallelLinear(4, 2, **on_cpu), tensor_parallel.RowParallelLinear(4, 2, **on_cpu)],
    )
    yield (tokens,), [tensor_parallel.VocabParallelEmbedding(4, 2, **on_cpu)]
    yield (tokens,), [testing.GPTModel(config), testing.BertModel(config)]
    yield (pattern((2, 16), 0),), [pruned()]
    yield (image,), [parallel.SyncBatchNorm(4, momentum=0.3, fuse_relu=True), cudnn_gbn.GroupBatchNorm2d(4, 1)]
    yield (image,), [group_norm.GroupNorm(2, 4, act="silu"), FrozenBatchNorm2d(4)]
    yield (image,), [bottleneck.Bottleneck(4, 2, 3), bottleneck.SpatialBottleneck(4, 2, 4)]
    yield (image,), [groupbn.BatchNorm2d_NHWC(3, fuse_relu=True)]
    yield (image[..., None],), [normalization.InstanceNorm3dNVFuser(4, affine=True, track_running_stats=True)]
    yield (x, x, x), [multihead_attn.SelfMultiheadAttn(4, 2, bias=True, include_norm_add=True)]
    yield (x, x, x), [multihead_attn.EncdecMultiheadAttn(4, 2)]
    yield (pattern((3, 12), 0), torch.tensor([0, 1, 3], dtype=torch.int32), 2), [fmha.FMHA(bert)]
    yield (image, None), [FusedScaleMaskSoftmax(False, False, causal, True, None, True, 2.0)]
    yield (image, image[:, :1] > 0.3), [GenericFusedScaleMaskSoftmax(False, False, True, None, True, 2.0)]
    yield (image[..., 0].mT, image[..., 1].mT, lengths, lengths), [transducer.TransducerJoint(relu=True)]
    yield (image.movedim(1, 3), tokens.int(), lengths, lengths - 1, 0), [transducer.TransducerLoss()]


def called_layers():
    torch.manual_seed(0)
    for index, (inputs, layer) in enumerate([(inputs, layer) for inputs, group in layers() for layer in group]):
        for tensor in layer.state_dict().values():
            if tensor.is_floating_point():
                tensor.mul_(torch.rand_like(tensor) + 0.5) if tensor.any() else tensor.uniform_(0, 0.5)
        layer(*inputs)
        entry = {"pickle": dumps(layer), "inputs": inputs}
        yield f"{index}-{type(layer).__name__}", entry | {"after": call(layer, inputs)}


def distributed_checkpoint():
    torch.manual_seed(0)
    model, optimizer = bfloat16_run()
    mid_run(model, optimizer)
    dcp.save(dict(zip(("model", "optimizer"), get_state_dict(model, optimizer))), checkpoint_id="checkpoint")
    files = {file.name: file.read_bytes() for file in Path("checkpoint").iterdir()}
    return {"files": files, "after": train(model, optimizer)}


if __name__ == "__main__":
    target = DATA.resolve() / f"pickles-{sys.argv[1]}.pickle.gz"
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)  # a distributed checkpoint records its path
        entries = {"runs": dict(runs()), "folders": {"adam-masters": distributed_checkpoint()}}
        join(Path(folder))
        transformer.parallel_state.initialize_model_parallel()
        entries["layers"] = dict(called_layers())
        torch.distributed.destroy_process_group()
    with target.open("xb") as file:
        file.write(gzip.compress(pickle.dumps(entries, protocol=4), mtime=0))
