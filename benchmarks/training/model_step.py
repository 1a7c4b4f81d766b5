"""Time whole bfloat16 and fp8 training steps of unmodified Hugging Face models on a GPU, ours beside its peers'.

    python -m benchmarks.training.model_step OUT.jsonl MODEL RECIPE...

Liger patches transformers for good, so name its recipes last.

A step is forward, backward, clipping and AdamW, on random weights and tokens. `products_ms` is the device time of the
matrix products and attention in that step, `first_s` the first step with whatever it compiles.
"""

import argparse
import gc
import json
import re
import statistics
import time

import torch
import transformers as hf

LLAMA = {"vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8, "use_cache": False}
# name: (class, configuration, batch, length)
MODELS = {
    "llama-1b": (
        hf.LlamaForCausalLM,
        hf.LlamaConfig(
            hidden_size=2048, intermediate_size=8192, num_hidden_layers=16, tie_word_embeddings=True, **LLAMA
        ),
        4,
        2048,
    ),
    "llama-8b-quarter": (
        hf.LlamaForCausalLM,
        hf.LlamaConfig(hidden_size=4096, intermediate_size=14336, num_hidden_layers=8, **LLAMA),
        2,
        4096,
    ),
    "qwen3-0.6b": (
        hf.Qwen3ForCausalLM,
        hf.Qwen3Config(
            hidden_size=1024,
            intermediate_size=3072,
            num_hidden_layers=28,
            num_attention_heads=16,
            num_key_value_heads=8,
            tie_word_embeddings=True,
            use_cache=False,
        ),
        4,
        2048,
    ),
    "gpt2": (hf.GPT2LMHeadModel, hf.GPT2Config(use_cache=False), 16, 1024),
    "bert-large": (
        hf.BertForMaskedLM,
        hf.BertConfig(hidden_size=1024, intermediate_size=4096, num_hidden_layers=24, num_attention_heads=16),
        32,
        512,
    ),
}
# A recipe is words joined by "+". Without "bf16" or an apex word, weights are float32 under autocast.
WORDS = {
    "eager": "nothing more",
    "bf16": "plain bfloat16 weights and moments, which lose small updates: a peer at its fastest",
    "compile": "torch.compile of the whole model",
    "blocks": "torch.compile of each block and of the loss, which starts sooner",
    "liger": "Liger-Kernel's patches",
    "ao": "torchao's float8 products, scaled by tensor",
    "by-hand": "apex's norms, loss and optimizer, swapped in by hand",
    "apex": "apex.optimize, with exact float32 masters and bfloat16 moments",
    "fp8": 'with "apex": precision="fp8"',
}
PRODUCTS = re.compile("gemm|nvjet|cutlass|xmma|flash|fmha|sdpa|matmul", re.IGNORECASE)


def swap_by_hand(model):
    from apex.contrib.xentropy import SoftmaxCrossEntropyLoss
    from apex.normalization import FusedLayerNorm, FusedRMSNorm

    for name, old in list(model.named_modules()):
        if type(old).__name__.endswith("RMSNorm"):
            new = FusedRMSNorm(len(old.weight), old.variance_epsilon)
        elif isinstance(old, torch.nn.LayerNorm):
            new = FusedLayerNorm(len(old.weight), old.eps)
        else:
            continue
        model.set_submodule(name, new.to(old.weight))

    def causal_loss(logits, labels, **_):
        shifted = torch.nn.functional.pad(labels[:, 1:], (0, 1), value=-100).flatten()
        return (
            SoftmaxCrossEntropyLoss.apply(logits.flatten(0, 1), shifted, 0.0, -100, True).sum()
            / (shifted != -100).sum()
        )

    model.loss_function = causal_loss


def prepare(model, words):
    """The model and its optimizer, and whether the step must clip by itself."""
    settings = {"lr": 1e-4, "weight_decay": 0.01}
    if words & {"bf16", "by-hand"}:
        model.bfloat16()
    if "apex" in words:
        import apex

        optimizer = torch.optim.AdamW(model.parameters(), **settings)
        precision = "fp8" if "fp8" in words else "bf16"
        model, optimizer = apex.optimize(model, optimizer, precision=precision, moments="bf16", clip_grad_norm=1.0)
    elif "by-hand" in words:
        from apex.optimizers import FusedAdam

        swap_by_hand(model)
        moments = {"exp_avg_dtype": torch.bfloat16, "exp_avg_sq_dtype": torch.bfloat16}
        optimizer = FusedAdam(
            model.parameters(), clip_grad_norm=1.0, store_param_remainders=True, **moments, **settings
        )
    else:
        if "liger" in words:
            from liger_kernel.transformers import _apply_liger_kernel_to_instance

            _apply_liger_kernel_to_instance(model=model)
        if "ao" in words:
            from torchao.float8 import convert_to_float8_training

            convert_to_float8_training(
                model, module_filter_fn=lambda _, name: "lm_head" not in name and "cls" not in name
            )
        optimizer = torch.optim.AdamW(model.parameters(), fused=True, **settings)
    torch._dynamo.reset()
    if "compile" in words:
        model.compile(dynamic=False)
    if "blocks" in words:
        for block in max((m for m in model.modules() if isinstance(m, torch.nn.ModuleList)), key=len):
            block.compile(dynamic=False)
        model.loss_function = torch.compile(model.loss_function, dynamic=False)
    return model, optimizer, not words & {"apex", "by-hand"}


def measure(name, recipe):
    kind, config, batch, length = MODELS[name]
    words = set(recipe.split("+"))
    if unknown := words - set(WORDS):
        raise ValueError(f"unknown words {unknown}; choose from {WORDS}")
    torch.manual_seed(0)
    with torch.device("cuda"):
        model, tokens = kind(config).train(), torch.randint(config.vocab_size, (batch, length))
        labels = tokens.where(torch.rand(batch, length) < 0.15, -100) if "Masked" in kind.__name__ else tokens
    model, optimizer, clips = prepare(model, words)

    def step():
        with torch.autocast("cuda", torch.bfloat16, enabled=not words & {"bf16", "by-hand", "apex"}):
            loss = model(input_ids=tokens, labels=labels).loss
        loss.backward()
        if clips:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad(set_to_none=True)
        return loss.detach()

    def timed(steps):
        torch.cuda.synchronize()
        began = time.perf_counter()
        loss = [step() for _ in range(steps)][-1].item()
        return (time.perf_counter() - began) / steps, loss

    first, first_loss = timed(1)
    timed(9)
    torch.cuda.reset_peak_memory_stats()
    times, losses = zip(*(timed(4) for _ in range(3)))
    peak = torch.cuda.max_memory_allocated() / 2**30
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        timed(1)
    kernels = sorted(((e.device_time_total / 1e3, e.key) for e in profile.key_averages()), reverse=True)
    return {
        "ms": round(statistics.median(times) * 1e3, 1),
        "device_ms": round(sum(ms for ms, _ in kernels), 1),
        "products_ms": round(sum(ms for ms, key in kernels if PRODUCTS.search(key)), 1),
        "peak_GiB": round(peak, 1),
        "first_s": round(first, 1),
        "losses": [round(first_loss, 3), round(losses[-1], 3)],
        "kernels": [[round(ms, 2), key[:70]] for ms, key in kernels[:16]],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out")
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("recipes", nargs="+")
    options = parser.parse_args()
    for recipe in options.recipes:
        try:
            result = measure(options.model, recipe)
        except Exception as error:
            result = {"error": f"{type(error).__name__}: {error}"[:200]}
        gc.collect()
        torch.cuda.empty_cache()
        row = {"model": options.model, "recipe": recipe, **result}
        print({key: value for key, value in row.items() if key != "kernels"}, flush=True)
        with open(options.out, "a") as file:
            print(json.dumps(row), file=file)


if __name__ == "__main__":
    main()
