"""Every language-model class that transformers can build small, with `apex.optimize` and without, on the CPU.

    python -m benchmarks.tools.sweep_models [REGEX]

Prints a line for each class and then the counts. Exits with 1 if any loss or gradient differs, or only ours raises.
"""

import collections
import copy
import multiprocessing
import re
import signal
import sys
import warnings
from unittest import mock

import torch
import transformers as hf
from transformers.models.auto import modeling_auto

import apex
from apex._optimize import playback, program
from apex._runtime.signatures import forget_all

TOLERANCE = 1e-4  # of the loss, and of the norm of all gradients. float32 errs by about 1e-6
MOST_PARAMETERS, PATIENCE = 30_000_000, 120
KINDS = ("head", "norm", "mlp", "rope", "add_norm", "qkv")
# By the end of an option's name. The first that fits counts.
SIZES = {
    r"^vocab_size": 128,
    r"(hidden_size|d_model|n_embd|embed_dim|emb_dim|^dim|embedding_size)$": 64,
    r"(intermediate_size|ffn_dim|d_ff|n_inner|ffn_hidden_size|hidden_dim|dff)(_mlp)?$": 48,
    r"(num_hidden_layers|n_layers?|num_layers|coder_layers)$": 2,
    r"(attention_heads|n_heads?|num_heads|key_value_heads)$": 4,
    r"^(head_dim|d_kv)$": 16,
    r"(num_experts|local_experts|routed_experts)$": 4,
    r"(experts_per_tok|top_k|topk)$": 2,
    r"(n_group|topk_group|first_k_dense_replace)$": 1,
    r"lora_rank$": 16,
    r"^(pad|bos|eos|decoder_start)_token_id$": 1,
}


def shrunk(config):
    options = config.to_dict()
    for name, value in list(options.items()):
        size = next((size for pattern, size in SIZES.items() if re.search(pattern, name)), None)
        if isinstance(inner := getattr(config, name, None), hf.PretrainedConfig):
            options[name] = shrunk(inner).to_dict()
        elif size is not None and (type(value) is int or name.endswith("token_id")):
            options[name] = size
        elif isinstance(value, list) and len(value) == getattr(config, "num_hidden_layers", None):
            options[name] = [value[0], value[-1]]
    if "decoder_start_token_id" not in options and getattr(config, "is_encoder_decoder", False):
        options["decoder_start_token_id"] = 1
    return type(config).from_dict(options)


def step(model, use_cache):
    for module in model.modules():
        if hasattr(getattr(module, "config", None), "use_cache"):
            module.config.use_cache = use_cache
    model.zero_grad()
    torch.manual_seed(0)
    tokens = torch.randint(3, 100, (3, 8))
    (loss := model(input_ids=tokens, labels=tokens).loss).backward()
    return loss.detach(), torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


def built(name):
    """Without dropout, and with weights that are not all alike."""
    kind = getattr(hf, name)
    config = shrunk(kind.config_class())
    with torch.device("meta"):
        if kind(config).num_parameters() > MOST_PARAMETERS:
            raise ValueError("too large")
    torch.manual_seed(0)
    model = kind(config).float().eval()
    for p in model.parameters():
        if p.is_floating_point():
            p.detach().add_(torch.randn_like(p) * (0.2 if p.dim() == 1 else 0.02))
    return model


def judged(name):
    """The name, a verdict, and the kinds that were fused or what went wrong."""
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    hf.logging.set_verbosity(hf.logging.CRITICAL)
    signal.signal(signal.SIGALRM, lambda *_: sys.exit("too slow"))
    signal.alarm(PATIENCE)
    try:
        plain = built(name)
        ours, light = copy.deepcopy(plain), copy.deepcopy(plain)
        wanted = [step(plain, use_cache) for use_cache in (True, False)]
        if not all(value.isfinite().all() for pair in wanted for value in pair):
            raise ValueError("not finite")
    except (Exception, SystemExit) as error:
        return name, "not built", f"{type(error).__name__}: {error}"[:80].replace("\n", " ")
    try:
        apex.optimize(ours)
        found = [step(ours, use_cache) for use_cache in (True, False)]
        with mock.patch.dict(program.SMALL, cpu=program.SMALL["cuda"]), mock.patch.object(program, "_remembered", {}):
            pairs = [*zip(found, wanted), (step(apex.optimize(light), False), wanted[-1])]
        errors = [(got - want).norm() / want.norm() for pair in pairs for got, want in zip(*pair)]
        with mock.patch.object(playback, "PLAIN_CALLS", 0):
            forget_all()
            later = step(ours, False)
    except (Exception, SystemExit) as error:
        return name, "wrong", f"{type(error).__name__}: {error}"[:200]
    if not all(error <= TOLERANCE for error in errors):
        return name, "wrong", f"off by {max(errors):.1e}"
    if not all(map(torch.equal, later, found[-1])):
        return name, "wrong", "playing back gives other bits"
    if "failed a trial" in (text := str(apex.explain(ours))):
        return name, "wrong", text[text.index("failed a trial") :][:200]
    kinds = [kind for kind, paths in apex.explain(ours).fused.items() if paths]
    return name, "fused" if kinds else "left alone", " ".join(kinds)


def main():
    tables = ("CAUSAL_LM", "MASKED_LM", "SEQ_TO_SEQ_CAUSAL_LM")
    names = {name for table in tables for name in getattr(modeling_auto, f"MODEL_FOR_{table}_MAPPING_NAMES").values()}
    chosen = sorted(name for name in names if isinstance(name, str) and re.search("".join(sys.argv[1:2]), name))
    counts = collections.Counter()
    with multiprocessing.Pool(maxtasksperchild=20) as pool:
        for name, verdict, detail in pool.imap(judged, chosen):
            print(f"{name:48}{verdict:12}{detail}", flush=True)
            counts.update([verdict, *(detail.split() if verdict == "fused" else ())])
    totals = [f"{key} {counts[key]}" for key in ("not built", "wrong", "left alone", "fused", *KINDS)]
    print(f"transformers {hf.__version__}, {len(chosen)} classes:", ", ".join(totals))
    return counts["wrong"] > 0


if __name__ == "__main__":
    sys.exit(main())
