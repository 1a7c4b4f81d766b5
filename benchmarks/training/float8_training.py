"""Train one model in bfloat16 with two seeds and in fp8 with the first, and compare their validation losses.

    python -m benchmarks.training.float8_training TEXT OUT.json [--steps 1500]

The model is a Llama of 169 million parameters, on the bytes of TEXT. Every 50th window is held out, and no other is
seen twice while fresh ones last. Exits with 1 if fp8 ends over 1% above bfloat16 and outside the seeds' spread.
"""

import argparse
import json
import math
import sys
from pathlib import Path

import torch
import transformers as hf
from torch.profiler import ProfilerActivity, profile

import apex

BATCH, LENGTH, WIDTH = 16, 1024, 2048
RUNS = [("bf16", 0), ("fp8", 0), ("bf16", 1)]


def build(precision, steps, device):
    sizes = {"hidden_size": WIDTH, "intermediate_size": 2 * WIDTH, "num_hidden_layers": 4, "num_attention_heads": 16}
    with torch.device(device):
        model = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=256, use_cache=False, **sizes))
    optimizer = torch.optim.AdamW(model.parameters(), 6e-4, (0.9, 0.95), weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(1, (step + 1) * 10 / steps) * (1 + math.cos(math.pi * step / steps)) / 2
    )
    return *apex.optimize(model, optimizer, precision=precision, moments="bf16", clip_grad_norm=1.0), schedule


def train(precision, seed, windows, held_out, steps):
    torch.manual_seed(seed)
    order = torch.cat([torch.randperm(len(windows)) for _ in range(steps * BATCH // len(windows) + 1)])
    model, optimizer, schedule = build(precision, steps, windows.device)

    def loss_of(batch):
        return model(input_ids=batch.long(), labels=batch.long()).loss

    curve = {}
    for step, rows in enumerate(order.to(windows.device).split(BATCH)[:steps], 1):
        loss_of(windows[rows]).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step * 15 // steps > (step - 1) * 15 // steps:
            with torch.no_grad():
                curve[step] = torch.stack([loss_of(batch) for batch in held_out.split(BATCH)]).mean().item()
    with profile(activities=[ProfilerActivity.CPU], acc_events=True) as seen:
        loss_of(windows[:BATCH]).backward()
    products = sum(event.count for event in seen.key_averages() if event.key == "aten::_scaled_mm")
    return {"precision": precision, "seed": seed, "fp8_products_a_step": products, "validation": curve}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--steps", type=int, default=1500)
    options = parser.parse_args()
    text = torch.frombuffer(bytearray(options.text.read_bytes()), dtype=torch.uint8)
    windows = text[: len(text) // LENGTH * LENGTH].view(-1, LENGTH).cuda()
    is_held_out = torch.arange(len(windows)) % 50 == 0
    held_out, results = windows[is_held_out], []
    for precision, seed in RUNS:
        parts = windows[~is_held_out], held_out[: len(held_out) // BATCH * BATCH]
        results.append(train(precision, seed, *parts, options.steps))
        print(results[-1], flush=True)
        options.out.write_text(json.dumps(results))
    first, narrow, second = (result["validation"][options.steps] for result in results)
    return not results[1]["fp8_products_a_step"] or narrow > max(1.01 * first, second)


if __name__ == "__main__":
    sys.exit(main())
