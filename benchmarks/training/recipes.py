"""The ways to train a Hugging Face model: ours and the peers'."""

import itertools
from collections.abc import Callable

import torch

from benchmarks.training.workloads import Batch

# A recipe is words joined by "+". Without "bf16" or an apex word, weights are float32 under autocast.
WORDS = {
    "eager": "nothing more",
    "bf16": "plain bfloat16 weights and moments, which lose small updates: a peer at its fastest",
    "compile": "torch.compile of the whole model",
    "blocks": "torch.compile of each block and of the loss, which starts sooner",
    "liger": "Liger-Kernel's patches",
    "ao": "torchao's float8 products, scaled by tensor",
    "by-hand": "apex's norms, loss and optimizer, swapped in by hand",
    "apex": "apex.optimize, with exact float32 masters and bfloat16 moments",
    "fp8": 'with "apex": precision="fp8"',
}


def words_of(recipe: str) -> set[str]:
    words = set(recipe.split("+"))
    if unknown := words - set(WORDS):
        raise ValueError(f"the recipe {recipe} has the unknown words {unknown}; choose from {WORDS}")
    return words


def swap_by_hand(model: torch.nn.Module) -> None:
    from apex.contrib.xentropy import SoftmaxCrossEntropyLoss
    from apex.normalization import FusedLayerNorm, FusedRMSNorm

    for name, old in list(model.named_modules()):
        if type(old).__name__.endswith("RMSNorm"):
            new = FusedRMSNorm(len(old.weight), old.variance_epsilon)
        elif isinstance(old, torch.nn.LayerNorm):
            new = FusedLayerNorm(len(old.weight), old.eps)
        else:
            continue
        model.set_submodule(name, new.to(old.weight))

    def causal_loss(logits, labels, **_):
        shifted = torch.nn.functional.pad(labels[:, 1:], (0, 1), value=-100).flatten()
        return (
            SoftmaxCrossEntropyLoss.apply(logits.flatten(0, 1), shifted, 0.0, -100, True).sum()
            / (shifted != -100).sum()
        )

    model.loss_function = causal_loss


def trained(model: torch.nn.Module) -> list[torch.nn.Parameter]:
    return [p for p in model.parameters() if p.requires_grad]


def prepare(model: torch.nn.Module, words: set[str]) -> tuple[torch.nn.Module, torch.optim.Optimizer, bool]:
    """The model and its optimizer, and whether the step must clip by itself."""
    settings = {"lr": 1e-4, "weight_decay": 0.01}
    if words & {"bf16", "by-hand"}:
        model.bfloat16()
    if "apex" in words:
        import apex

        optimizer = torch.optim.AdamW(trained(model), **settings)
        precision = "fp8" if "fp8" in words else "bf16"
        model, optimizer = apex.optimize(model, optimizer, precision=precision, moments="bf16", clip_grad_norm=1.0)
    elif "by-hand" in words:
        from apex.optimizers import FusedAdam

        swap_by_hand(model)
        moments = {"exp_avg_dtype": torch.bfloat16, "exp_avg_sq_dtype": torch.bfloat16}
        optimizer = FusedAdam(trained(model), clip_grad_norm=1.0, store_param_remainders=True, **moments, **settings)
    else:
        if "liger" in words:
            from liger_kernel.transformers import _apply_liger_kernel_to_instance

            _apply_liger_kernel_to_instance(model=model)
        if "ao" in words:
            from torchao.float8 import convert_to_float8_training

            convert_to_float8_training(
                model, module_filter_fn=lambda _, name: "lm_head" not in name and "cls" not in name
            )
        optimizer = torch.optim.AdamW(trained(model), fused=True, **settings)
    torch._dynamo.reset()
    if "compile" in words:
        model.compile(dynamic=False)
    if "blocks" in words:
        for block in max((m for m in model.modules() if isinstance(m, torch.nn.ModuleList)), key=len):
            block.compile(dynamic=False)
        model.loss_function = torch.compile(model.loss_function, dynamic=False)
    return model, optimizer, not words & {"apex", "by-hand"}


def step_of(model: torch.nn.Module, batches: list[Batch], recipe: str) -> Callable[[], torch.Tensor]:
    """Forward, backward, clipping and AdamW. It returns the loss."""
    words, stream = words_of(recipe), itertools.cycle(batches)
    model, optimizer, clips = prepare(model, words)

    def step() -> torch.Tensor:
        with torch.autocast("cuda", torch.bfloat16, enabled=not words & {"bf16", "by-hand", "apex"}):
            loss = model(**next(stream)).loss
        loss.backward()
        if clips:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad(set_to_none=True)
        return loss.detach()

    return step
