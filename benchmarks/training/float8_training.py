"""Train one model in bfloat16 with two seeds and in fp8 with the first, and compare their validation losses.

The model is a Llama of 169 million parameters, on the bytes of --text. Every 50th window is held out, and no other is
seen twice while fresh ones last. fp8 may end 1% above bfloat16, or within the seeds' spread.
"""

from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile

import apex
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

BATCH, LENGTH, WIDTH = 16, 1024, 2048
SEEDS = {"bf16": (0, 1), "fp8": (0,)}


def train(precision: str, seed: int, text: Path, steps: int) -> Figures:
    windows, held_out = windows_of(text, LENGTH, BATCH)
    torch.manual_seed(seed)
    sizes = {"hidden_size": WIDTH, "intermediate_size": 2 * WIDTH, "num_hidden_layers": 4, "num_attention_heads": 16}
    batches, model = batches_of(windows, BATCH, steps), llama(windows.device, **sizes)
    optimizer = torch.optim.AdamW(model.parameters(), 6e-4, (0.9, 0.95), weight_decay=0.1)
    schedule = warm_up_and_decay(optimizer, steps)
    apex.optimize(model, optimizer, precision=precision, moments="bf16", clip_grad_norm=1.0)

    def take_step(batch):
        loss_of(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()

    curve = validation_curve(model, take_step, batches, windows, held_out)
    with profile(activities=[ProfilerActivity.CPU], acc_events=True) as seen:
        loss_of(model, windows[:BATCH]).backward()
    products = sum(event.count for event in seen.key_averages() if event.key == "aten::_scaled_mm")
    return {"fp8_products_a_step": products, "curve": curve}


def main(results: Results, text: Path, steps: int) -> None:
    check_exists(text)
    train_side_by_side(results, train, SEEDS, text, steps, gib=16)
    narrow = results.cases.get("fp8", {}).get("seed 0")
    results.require("fp8", not narrow or narrow["fp8_products_a_step"] > 0, "no product ran in fp8")
    if compare(results, "fp8", "bf16") is not None:
        first, second = (results.cases["bf16"][f"seed {seed}"]["loss"] for seed in SEEDS["bf16"])
        results.hold("fp8", "the final loss", narrow["loss"], max(1.01 * first, second))


if __name__ == "__main__":
    record(main, peers=["transformers"], text=GCIDE, steps=1500)
