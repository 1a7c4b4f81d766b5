"""The parts of NVIDIA Apex that we leave out. They are absent like any other name, but importing one says why."""

import fnmatch
import itertools
import sys
import traceback
from typing import NamedTuple


class Omission(NamedTuple):
    names: str  # separated by spaces. * stands for whatever does not exist
    reason: str
    instead: str


_WRAPPED = "Only the module that wraps it was seen to call it"

OMISSIONS = [
    Omission(
        "apex.contrib.nccl_allocator _apex_nccl_allocator",
        "Memory that is registered with NCCL has an effect only on several linked GPUs, where we cannot test it",
        "`torch.cuda.MemPool` with NCCL's allocator, or Megatron's own `nccl_allocator`",
    ),
    Omission(
        "apex.contrib.gpu_direct_storage _apex_gpu_direct_storage",
        "It needs cuFile and storage that supports it, and plain file access under its name would mislead",
        "`torch.cuda.gds`",
    ),
    Omission("apex.contrib.torchsched", "It is tied to the insides of Inductor", "`torch.compile`"),
    Omission(
        "apex.amp.wrap apex.amp._process_optimizer apex.amp._initialize.* apex.amp.utils.* apex.amp.compat.* "
        "apex.amp.rnn_compat.*",
        "It is machinery for patching PyTorch, and our amp stands on autocast",
        "`amp.initialize`, and `amp.half_function` and its siblings",
    ),
    Omission(
        "apex.transformer.testing.arguments apex.transformer.testing.global_vars "
        "apex.transformer.testing.standalone_transformer_lm apex.transformer.testing.commons.*",
        "It serves Megatron's command line, which only NVIDIA's own tests use",
        "`Config` and the models of `apex.transformer.testing`, and `torch.distributed.init_process_group`",
    ),
    Omission(
        "apex.pyprof.parse.* apex.pyprof.prof.*",
        "It is an inner part of the tools for nvprof's databases, and we read `torch.profiler` traces",
        "`python -m apex.pyprof`",
    ),
    Omission(
        "apex._extensions apex._custom_ops apex.contrib.openfold_triton._*kernel*",
        "It is private to NVIDIA's kernels",
        "the public module that called it",
    ),
    Omission(
        "apex.contrib.test apex.contrib.examples apex.contrib.bottleneck.*test apex.pyprof.examples",
        "It is one of NVIDIA's tests and examples",
        "`tests` and `examples` in our repository",
    ),
    Omission(
        "fused_adam_cuda.reversible_adam fused_adam_cuda.maybe_adam_undo",
        "It serves to undo a step that has overflowed, and we skip such a step",
        "`fused_adam_cuda.adam`, after a look at the gradients",
    ),
    Omission("fast_*multihead_attn* fast_*mask_softmax_dropout", _WRAPPED, "`apex.contrib.multihead_attn`"),
    Omission("distributed_adam_cuda distributed_lamb_cuda", _WRAPPED, "`apex.contrib.optimizers`"),
    Omission("group_norm_v2_cuda", _WRAPPED, "`apex.contrib.group_norm`, in the place of a copy of it"),
    Omission("instance_norm_nvfuser_cuda.*", _WRAPPED, "`apex.normalization.instance_norm`"),
    Omission("bnp cudnn_gbn_lib", _WRAPPED, "`apex.contrib.groupbn` or `apex.contrib.cudnn_gbn`"),
    Omission("focal_loss_cuda", _WRAPPED, "`apex.contrib.focal_loss`"),
    Omission("transducer_joint_cuda transducer_loss_cuda", _WRAPPED, "`apex.contrib.transducer`"),
    Omission("fused_index_mul_2d", _WRAPPED, "`apex.contrib.index_mul_2d`"),
    Omission(
        "fast_bottleneck nccl_p2p_cuda peer_memory_cuda",
        _WRAPPED,
        "`apex.contrib.bottleneck` or `apex.contrib.peer_memory`",
    ),
    Omission("permutation_search_cuda", _WRAPPED, "`apex.contrib.sparsity.permutation_search_kernels`"),
]


class _Explainer:
    """The last finder, so it is asked only about what is absent.

    Python asks finders about `from module import name` only if the module has a `__path__`, so some have an empty one.
    """

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        for names, reason, instead in OMISSIONS:
            if any(fnmatch.fnmatchcase(name, pattern) for pattern in names.split()):
                _raise_if_importing(name, f"Reapex does not provide it. {reason}. Use {instead}.")


def _raise_if_importing(name: str, why: str) -> None:
    """A probe by `importlib.util.find_spec` must get None, and only the callers tell it from an import."""
    callers = [frame.f_code.co_name for frame, _ in itertools.islice(traceback.walk_stack(sys._getframe(2)), 5)]
    if callers[1:2] != ["_find_and_load_unlocked"]:
        return
    if callers[4:] == ["_handle_fromlist"]:  # which would put its own error in the place of a ModuleNotFoundError
        package, _, last = name.rpartition(".")
        raise ImportError(f"cannot import name {last!r} from {package!r}: {why}", name=package)
    raise ModuleNotFoundError(f"No module named {name!r}: {why}", name=name)


sys.meta_path.append(_Explainer())
