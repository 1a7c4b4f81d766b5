#!/usr/bin/env python3
"""Fine-tune a causal language model from Hugging Face on your own text, with `apex.optimize`.

pip install ".[finetune]"
python examples/finetune.py book.txt --output tuned
python examples/finetune.py book.txt --compare
"""

import argparse
import gc
import statistics
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from tqdm import tqdm
from train_gpt import UserError, positive, read_text
from transformers import AutoModelForCausalLM, AutoTokenizer

import apex

PIECE = 2**16  # characters given to the tokenizer at a time, since it takes hundreds of bytes for each


class Run(NamedTuple):
    loss: float  # the mean of the last tenth of the steps
    milliseconds: float  # for the median step
    peak: int | None  # bytes, on a GPU


def tokenized(text: str, tokenizer: Any) -> Tensor:
    pieces = (text[start : start + PIECE] for start in range(0, len(text), PIECE))
    encoded = (tokenizer(piece, add_special_tokens=False, verbose=False)["input_ids"] for piece in pieces)
    return torch.cat([torch.tensor(tokens, dtype=torch.int32) for tokens in encoded])


def loaded(kind: Any, name: str, **options: Any) -> Any:
    try:
        return kind.from_pretrained(name, **options)
    except (OSError, ValueError) as error:
        raise UserError(f"cannot load {name}: {str(error).splitlines()[0]}") from None


def train(model: nn.Module, optimizer: Any, tokens: Tensor, options: argparse.Namespace, is_optimized: bool) -> Run:
    """Without apex, a GPU gets PyTorch's usual mixed precision."""
    generator, on_gpu, losses, times = torch.Generator().manual_seed(0), options.device == "cuda", [], []
    for _ in (bar := tqdm(range(options.steps), "with apex.optimize" if is_optimized else "without")):
        starts = torch.randint(len(tokens) - options.length + 1, (options.batch, 1), generator=generator)
        batch = tokens[starts + torch.arange(options.length)].to(options.device, torch.int64)
        began = time.perf_counter()
        with torch.autocast(options.device, torch.bfloat16, enabled=on_gpu and not is_optimized):
            loss = model(input_ids=batch, labels=batch, use_cache=False).loss
        loss.backward()
        if not is_optimized:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        times.append(time.perf_counter() - began)
        bar.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
    peak = torch.cuda.max_memory_allocated() if on_gpu else None
    return Run(statistics.mean(losses[-max(1, len(losses) // 10) :]), statistics.median(times) * 1e3, peak)


def fine_tune(tokens: Tensor, options: argparse.Namespace, is_optimized: bool) -> Run:
    on_gpu = options.device == "cuda"
    gc.collect()
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    torch.manual_seed(0)
    model = loaded(AutoModelForCausalLM, options.model, dtype=torch.float32).to(options.device).train()
    if options.length > (longest := getattr(model.config, "max_position_embeddings", options.length)):
        raise UserError(f"--length is {options.length}, but {options.model} takes at most {longest} tokens.")
    optimizer = torch.optim.AdamW(model.parameters(), lr=options.lr, fused=True)
    if not is_optimized:
        return train(model, optimizer, tokens, options, is_optimized)

    # Most CPUs multiply bfloat16 matrices more slowly than float32 ones.
    formats: dict[str, Any] = {"precision": "bf16", "moments": "bf16"} if on_gpu else {}
    model, optimizer = apex.optimize(model, optimizer, clip_grad_norm=1.0, **formats)

    run = train(model, optimizer, tokens, options, is_optimized)
    print(apex.explain(model))
    if options.output:
        exact = {name: value.cpu() for name, value in apex.float32_state_dict(model, optimizer).items()}
        model.to("cpu", torch.float32).load_state_dict(exact)
        model.save_pretrained(options.output)
    return run


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path, help="a file of up to 2 GiB")
    parser.add_argument("--model", default="openai-community/gpt2", help="a name on the hub, or a folder")
    parser.add_argument("--output", type=Path, metavar="FOLDER", help="a new or empty folder for the tuned model")
    parser.add_argument("--compare", action="store_true", help="also train without apex; print both times and peaks")
    parser.add_argument("--steps", type=positive, default=100)
    parser.add_argument("--batch", type=positive, default=8)
    parser.add_argument("--length", type=positive, default=512, help="tokens in a sequence")
    parser.add_argument("--lr", type=float, default=5e-5)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    return parser.parse_args()


def main(options: argparse.Namespace) -> None:
    if options.device == "cuda" and not torch.cuda.is_available():
        raise UserError("PyTorch sees no GPU. Run `python -m apex doctor`.")
    if options.length < 2 or not 0 < options.lr < 1:
        raise UserError("--length must be at least 2, and --lr between 0 and 1.")
    text, tokenizer = read_text(options.text).decode(), loaded(AutoTokenizer, options.model)
    if len(tokens := tokenized(text, tokenizer)) < options.length:
        raise UserError(f"{options.text} has {len(tokens)} tokens, fewer than --length, which is {options.length}.")
    if options.output:
        try:
            options.output.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UserError(f"cannot write {options.output}: {error.strerror}.") from None
        if any(options.output.iterdir()):
            raise UserError(f"{options.output} is not empty.")
    runs = {"without": fine_tune(tokens, options, False)} if options.compare else {}
    runs["with apex.optimize"] = fine_tune(tokens, options, True)
    if options.output:
        tokenizer.save_pretrained(options.output)
    for name, run in runs.items():
        peak = "" if run.peak is None else f", {run.peak / 2**30:.1f} GiB at the peak"
        print(f"{name}: loss {run.loss:.3f}, {run.milliseconds:.1f} ms a step{peak}")


if __name__ == "__main__":
    try:
        main(parse_arguments())
    except UserError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("\nInterrupted.")
