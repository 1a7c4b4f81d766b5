"""Train the example's GPT in each of FusedAdam's storage modes, and with PyTorch's AdamW in float32 and bfloat16."""

import dataclasses
import sys
from pathlib import Path

import torch

from apex.optimizers import FusedAdam
from benchmarks.harness.curves import compare, train_side_by_side
from benchmarks.harness.results import Figures, Results, record

sys.path.append(str(Path(__file__).parents[2] / "examples"))
import train_gpt

BF16, FP32 = torch.bfloat16, torch.float32
MOMENTS = {"exp_avg_dtype": BF16, "exp_avg_sq_dtype": BF16}
MODES = {  # None is torch.optim.AdamW
    "AdamW, float32": (FP32, None),
    "AdamW, bfloat16": (BF16, None),
    "float32": (FP32, {}),
    "float32, bfloat16 moments": (FP32, MOMENTS),
    "remainders": (BF16, {"store_param_remainders": True}),
    "remainders, bfloat16 moments": (BF16, {"store_param_remainders": True, **MOMENTS}),
    "stochastic": (BF16, {"stochastic_rounding": True}),
    "stochastic, bfloat16 moments": (BF16, {"stochastic_rounding": True, **MOMENTS}),
}


def train(mode: str, seed: int, steps: int) -> Figures:
    """The curve has ten points."""
    torch.backends.cuda.matmul.allow_tf32 = True
    (dtype, options), recipe = MODES[mode], dataclasses.replace(train_gpt.RECIPES["cuda"], steps=steps)
    training, validation = train_gpt.split(train_gpt.read_text(None), recipe.context, torch.device("cuda"))
    torch.manual_seed(seed)
    model, rule = train_gpt.GPT(recipe).to(training.device, dtype), {"betas": (0.9, 0.95), "weight_decay": 0.1}
    if options is None:
        optimizer = torch.optim.AdamW(model.parameters(), **rule, fused=True)
    else:
        optimizer = FusedAdam(model.parameters(), **rule, **options, clip_grad_norm=1.0, rounding_seed=seed)
    curve = []
    for step in range(recipe.steps):
        optimizer.param_groups[0]["lr"] = train_gpt.rate_at(step, recipe)
        optimizer.zero_grad()
        train_gpt.loss_on_batch(model, training, recipe, step).backward()
        if options is None:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if (step + 1) * 10 // steps > step * 10 // steps:
            curve.append((step + 1, train_gpt.validation_loss(model, validation, recipe)))
    return {"curve": curve}


def main(results: Results, steps: int, seeds: int) -> None:
    train_side_by_side(results, train, dict.fromkeys(MODES, range(seeds)), steps, gib=6)
    for name in list(MODES)[1:]:
        compare(results, name, "AdamW, float32")


if __name__ == "__main__":
    record(main, steps=train_gpt.RECIPES["cuda"].steps, seeds=3)
