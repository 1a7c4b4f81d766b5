"""Train one model in bfloat16 with two seeds and in fp8 with the first, and compare their validation losses.

    python -m benchmarks.training.float8_training TEXT OUT.json [--steps 1500]

The model is a Llama of 169 million parameters, on the bytes of TEXT. Every 50th window is held out, and no other is
seen twice while fresh ones last. Exits with 1 if fp8 ends over 1% above bfloat16 and outside the seeds' spread.
"""

import argparse
import json
import sys
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile

import apex
from benchmarks.harness import text

BATCH, LENGTH, WIDTH = 16, 1024, 2048
RUNS = [("bf16", 0), ("fp8", 0), ("bf16", 1)]


def train(precision, seed, windows, held_out, steps):
    torch.manual_seed(seed)
    sizes = {"hidden_size": WIDTH, "intermediate_size": 2 * WIDTH, "num_hidden_layers": 4, "num_attention_heads": 16}
    batches, model = text.batches_of(windows, BATCH, steps), text.llama(windows.device, **sizes)
    optimizer = torch.optim.AdamW(model.parameters(), 6e-4, (0.9, 0.95), weight_decay=0.1)
    schedule = text.warm_up_and_decay(optimizer, steps)
    apex.optimize(model, optimizer, precision=precision, moments="bf16", clip_grad_norm=1.0)

    def take_step(batch):
        text.loss_of(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()

    curve = text.validation_curve(model, take_step, batches, windows, held_out)
    with profile(activities=[ProfilerActivity.CPU], acc_events=True) as seen:
        text.loss_of(model, windows[:BATCH]).backward()
    products = sum(event.count for event in seen.key_averages() if event.key == "aten::_scaled_mm")
    return {"precision": precision, "seed": seed, "fp8_products_a_step": products, "validation": curve}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--steps", type=int, default=1500)
    options = parser.parse_args()
    parts, results = text.windows_of(options.text, LENGTH, BATCH), []
    for precision, seed in RUNS:
        results.append(train(precision, seed, *parts, options.steps))
        print(results[-1], flush=True)
        options.out.write_text(json.dumps(results))
    first, narrow, second = (result["validation"][options.steps] for result in results)
    return not results[1]["fp8_products_a_step"] or narrow > max(1.01 * first, second)


if __name__ == "__main__":
    sys.exit(main())
