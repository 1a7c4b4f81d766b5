"""Training a small Llama on the bytes of a text. Every 50th window is held out."""

import gzip
import math
from pathlib import Path

import torch
import transformers as hf

GCIDE = Path("/usr/share/dictd/gcide.dict.dz")
POINTS = 15  # of a validation curve


def check_exists(file: Path) -> None:
    if not file.is_file():
        raise FileNotFoundError(f"There is no text {file}. Install Debian's dict-gcide, or name a file with --text.")


def windows_of(file, length, batch):
    """Those to train on, and those held out."""
    data = gzip.decompress(file.read_bytes()) if file.suffix in (".dz", ".gz") else file.read_bytes()
    text = torch.frombuffer(bytearray(data), dtype=torch.uint8)
    windows = text[: len(text) // length * length].view(-1, length).to("cuda")
    is_held_out = torch.arange(len(windows)) % 50 == 0
    return windows[~is_held_out], windows[is_held_out][: is_held_out.sum() // batch * batch]


def batches_of(windows, batch, steps):
    """No window is seen twice while fresh ones last."""
    order = torch.cat([torch.randperm(len(windows)) for _ in range(steps * batch // len(windows) + 1)])
    return order.to(windows.device).split(batch)[:steps]


def llama(device, **sizes):
    with torch.device(device):
        return hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=256, use_cache=False, **sizes))


def warm_up_and_decay(optimizer, steps):
    return torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(1, (step + 1) * 10 / steps) * (1 + math.cos(math.pi * step / steps)) / 2
    )


def loss_of(model, batch):
    return model(input_ids=batch.long(), labels=batch.long()).loss


def validation_curve(model, take_step, batches, windows, held_out):
    """`take_step` gets each batch, and trains on it."""
    curve, steps = [], len(batches)
    for step, rows in enumerate(batches, 1):
        take_step(windows[rows])
        if step * POINTS // steps > (step - 1) * POINTS // steps:
            with torch.no_grad():
                losses = [loss_of(model, part) for part in held_out.split(len(rows))]
            curve.append((step, torch.stack(losses).mean().item()))
    return curve
