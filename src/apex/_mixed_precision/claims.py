"""Whether something already looks after an optimizer's gradients or masters. Only one thing can."""

from typing import Any

from apex._mixed_precision.groups import MODEL_OF


def refuse_sharded(optimizer: Any, user: str, advice: str) -> None:
    """For a `user` that works on `.grad`, where a sharded optimizer leaves nothing, or only this rank's."""
    if getattr(optimizer, "_reduces_gradients", False):
        raise RuntimeError(
            f"{user} cannot take {type(optimizer).__name__}, which keeps its own masters and reduces gradients "
            f"itself. {advice}"
        )


def belongs_to_fp16_optimizer(optimizer: Any) -> bool:
    """Whether it is one, or one has put masters in the place of its parameters."""
    holds_masters = any(p in MODEL_OF for group in optimizer.param_groups for p in group["params"])
    return getattr(optimizer, "_scales_the_loss", False) or (holds_masters and not hasattr(optimizer, "_amp_stash"))


def check_unclaimed(optimizer: Any) -> None:
    """Refuse an optimizer whose gradients or masters someone else looks after: no update would reach the model."""
    if hasattr(optimizer, "_amp_stash"):
        raise RuntimeError("this optimizer is under amp, which already does FP16_Optimizer's job.")
    refuse_sharded(optimizer, "FP16_Optimizer", "Leave it unwrapped, and scale the loss with torch.amp.GradScaler.")
    if belongs_to_fp16_optimizer(optimizer):
        raise RuntimeError("this optimizer is already an FP16_Optimizer, or inside one. Wrap a new optimizer.")
