"""Train one model with AdamW, 8-bit AdamW, our Muon and PyTorch's, with two seeds each, and compare validation losses.

The model is a Llama of 13 million parameters, on the bytes of --text, in float32 under bfloat16 autocast. In the mean
over seeds, 8-bit must end within 1% of AdamW, and our Muon within 1% of PyTorch's.
"""

from pathlib import Path

import torch

from apex.optimizers import FusedAdam, FusedMuon, muon_param_groups
from benchmarks.harness.curves import compare, train_side_by_side
from benchmarks.harness.results import Figures, Results, record
from benchmarks.harness.text import (
    GCIDE,
    batches_of,
    check_exists,
    llama,
    loss_of,
    validation_curve,
    warm_up_and_decay,
    windows_of,
)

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


def train(name: str, seed: int, text: Path, steps: int) -> Figures:
    windows, held_out = windows_of(text, LENGTH, BATCH)
    torch.manual_seed(seed)
    batches, model = batches_of(windows, BATCH, steps), llama(windows.device, **SIZES)
    optimizers = OPTIMIZERS[name](model)
    schedules = [warm_up_and_decay(optimizer, steps) for optimizer in optimizers]

    def take_step(batch):
        with torch.autocast(batch.device.type, torch.bfloat16):
            loss = loss_of(model, batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for each in (*optimizers, *schedules):
            each.step()
        model.zero_grad()

    sample = held_out[:: max(len(held_out) // 256, 1)]
    curve = validation_curve(model, take_step, batches, windows, sample[: len(sample) // BATCH * BATCH])
    return {"curve": curve}


def main(results: Results, text: Path, steps: int) -> None:
    check_exists(text)
    train_side_by_side(results, train, dict.fromkeys(OPTIMIZERS, SEEDS), text, steps, gib=4)
    for ours, theirs in ("8-bit AdamW", "AdamW"), ("FusedMuon", "PyTorch's Muon"):
        above = compare(results, ours, theirs)
        results.hold(ours, f"the final loss's distance from {theirs}", above and abs(above), 0.01)


if __name__ == "__main__":
    record(main, peers=["transformers"], text=GCIDE, steps=2000)
