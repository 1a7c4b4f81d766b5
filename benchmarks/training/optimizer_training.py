"""Train one model with AdamW, 8-bit AdamW, our Muon and PyTorch's, with two seeds each, and compare validation losses.

    python -m benchmarks.training.optimizer_training TEXT OUT.json [--steps 800]

The model is a Llama of 13 million parameters, on the bytes of TEXT, in float32 under bfloat16 autocast. Exits with 1
unless, in the mean over seeds, 8-bit ends within 1% of AdamW, and our Muon within 1% of PyTorch's.
"""

import argparse
import json
import statistics
import sys
from pathlib import Path

import torch

from apex.optimizers import FusedAdam, FusedMuon, muon_param_groups
from benchmarks.harness import text

BATCH, LENGTH, SEEDS = 16, 512, (0, 1)
SIZES = {"hidden_size": 512, "intermediate_size": 1408, "num_hidden_layers": 4, "num_attention_heads": 8}
RULE, BETAS, MATCHED = {"lr": 2e-3, "weight_decay": 0.1}, (0.9, 0.95), {"adjust_lr_fn": "match_rms_adamw"}


def pytorchs_muon(model):
    matrices, others = (group["params"] for group in muon_param_groups(model))
    return [torch.optim.Muon(matrices, **RULE, **MATCHED), torch.optim.AdamW(others, betas=BETAS, fused=True, **RULE)]


OPTIMIZERS = {
    "AdamW": lambda model: [torch.optim.AdamW(model.parameters(), betas=BETAS, fused=True, **RULE)],
    "8-bit AdamW": lambda model: [
        FusedAdam(model.parameters(), betas=BETAS, exp_avg_dtype=torch.uint8, exp_avg_sq_dtype=torch.uint8, **RULE)
    ],
    "PyTorch's Muon": pytorchs_muon,
    "FusedMuon": lambda model: [FusedMuon(muon_param_groups(model), **RULE, **MATCHED)],
}


def train(name, seed, windows, held_out, steps):
    torch.manual_seed(seed)
    batches, model = text.batches_of(windows, BATCH, steps), text.llama(windows.device, **SIZES)
    optimizers = OPTIMIZERS[name](model)
    schedules = [text.warm_up_and_decay(optimizer, steps) for optimizer in optimizers]

    def take_step(batch):
        with torch.autocast(batch.device.type, torch.bfloat16):
            loss = text.loss_of(model, batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for each in (*optimizers, *schedules):
            each.step()
        model.zero_grad()

    sample = held_out[:: max(len(held_out) // 256, 1)]
    curve = text.validation_curve(model, take_step, batches, windows, sample[: len(sample) // BATCH * BATCH])
    return {"optimizer": name, "seed": seed, "validation": curve}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--steps", type=int, default=800)
    options, results = parser.parse_args(), []
    parts = text.windows_of(options.text, LENGTH, BATCH)
    for name in OPTIMIZERS:
        for seed in SEEDS:
            results.append(train(name, seed, *parts, options.steps))
            print(results[-1], flush=True)
            options.out.write_text(json.dumps(results))
    wide, narrow, theirs, ours = (
        statistics.mean(result["validation"][options.steps] for result in results if result["optimizer"] == name)
        for name in OPTIMIZERS
    )
    return max(abs(narrow / wide - 1), abs(ours / theirs - 1)) > 0.01


if __name__ == "__main__":
    sys.exit(main())
