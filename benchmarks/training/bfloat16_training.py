"""Train the example's GPT in each of FusedAdam's storage modes, and with PyTorch's AdamW in float32 and bfloat16.

python -m benchmarks.training.bfloat16_training OUT.json [--only REGEX] [--steps N] [--seeds N]
python -m benchmarks.training.bfloat16_training IN.json... --plot OUT.png
"""

import argparse
import dataclasses
import json
import re
import statistics
import sys
from pathlib import Path

import torch

from apex.optimizers import FusedAdam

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


def curve(dtype, options, recipe, seed, training, validation):
    """{step: validation loss}, at ten points."""
    torch.manual_seed(seed)
    model, rule = train_gpt.GPT(recipe).to(training.device, dtype), {"betas": (0.9, 0.95), "weight_decay": 0.1}
    if options is None:
        optimizer = torch.optim.AdamW(model.parameters(), **rule, fused=True)
    else:
        optimizer = FusedAdam(model.parameters(), **rule, **options, clip_grad_norm=1.0, rounding_seed=seed)
    losses = {}
    for step in range(recipe.steps):
        optimizer.param_groups[0]["lr"] = train_gpt.rate_at(step, recipe)
        optimizer.zero_grad()
        train_gpt.loss_on_batch(model, training, recipe, step).backward()
        if options is None:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if (step + 1) % (recipe.steps // 10) == 0:
            losses[step + 1] = train_gpt.validation_loss(model, validation, recipe)
    return losses


def plot(runs, file):
    from matplotlib import pyplot

    means = {name: {int(s): statistics.mean(c[s] for c in curves) for s in curves[0]} for name, curves in runs.items()}
    figure, (left, right) = pyplot.subplots(1, 2, figsize=(11, 4), layout="constrained")
    for name in filter(means.__contains__, MODES):
        losses, style = means[name], "--" if name.startswith("AdamW") else "-"
        left.plot(list(losses), list(losses.values()), style, label=name)
        right.plot(list(losses), [100 * (loss / means["AdamW, float32"][s] - 1) for s, loss in losses.items()], style)
    left.set(xlabel="step", ylabel="validation loss")
    right.set(xlabel="step", ylabel="% above AdamW in float32")
    left.legend()
    figure.savefig(file, dpi=80)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--only", default="")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    if options.plot:
        plot(
            {name: curves for file in options.files for name, curves in json.loads(file.read_text()).items()},
            options.plot,
        )
        return
    torch.backends.cuda.matmul.allow_tf32 = True
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    recipe, runs = train_gpt.RECIPES[device.type], {}
    recipe = dataclasses.replace(recipe, steps=options.steps or recipe.steps)
    texts = train_gpt.split(train_gpt.read_text(None), recipe.context, device)
    for name, mode in MODES.items():
        if re.search(options.only, name):
            runs[name] = [curve(*mode, recipe, seed, *texts) for seed in range(options.seeds)]
            print(name, *(f"{[*losses.values()][-1]:.4f}" for losses in runs[name]), flush=True)
            options.files[0].write_text(json.dumps(runs))


if __name__ == "__main__":
    main()
