"""Unmodified Hugging Face models with random weights, and the random batches that they train on."""

import random
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import transformers as hf

Batch = dict[str, torch.Tensor]


def tokens(config: Any, batch: int, length: int) -> Batch:
    ids = torch.randint(config.vocab_size, (batch, length))
    return {"input_ids": ids, "labels": ids}


def padded_tokens(config: Any, batch: int, length: int) -> Batch:
    """The shortest row is half as long as the longest."""
    ids = torch.randint(config.vocab_size, (batch, length))
    is_text = torch.arange(length) < torch.linspace(length // 2, length, batch)[:, None]
    return {"input_ids": ids, "attention_mask": is_text.long(), "labels": ids.where(is_text, -100)}


def masked_tokens(config: Any, batch: int, length: int) -> Batch:
    ids = torch.randint(config.vocab_size, (batch, length))
    return {"input_ids": ids, "labels": ids.where(torch.rand(batch, length) < 0.15, -100)}


def translations(config: Any, batch: int, length: int) -> Batch:
    ids, labels = (torch.randint(config.vocab_size, (batch, count)) for count in (length, length // 4))
    return {"input_ids": ids, "labels": labels}


def images(config: Any, batch: int, side: int) -> Batch:
    pixels = torch.randn(batch, 3, side, side, dtype=torch.bfloat16)
    return {"pixel_values": pixels, "labels": torch.randint(config.num_labels, (batch,))}


class Workload(NamedTuple):
    kind: str  # a class of transformers
    sizes: dict[str, Any]
    batch: int
    lengths: Sequence[int]  # step after step, and then from the start
    batch_of: Callable[[Any, int, int], Batch] = tokens
    lora_rank: int = 0

    def config(self) -> Any:
        return getattr(hf, self.kind).config_class(**self.sizes)

    def build(self) -> tuple[torch.nn.Module, list[Batch]]:
        kind, config = getattr(hf, self.kind), self.config()
        torch.manual_seed(0)
        with torch.device("cuda"):
            model = kind(config)
            batches = [self.batch_of(config, self.batch, length) for length in self.lengths]
        if self.lora_rank:
            import peft

            model = peft.get_peft_model(model, peft.LoraConfig(r=self.lora_rank, target_modules="all-linear"))
        return model.train(), batches

    def shape(self) -> str:
        least, most = min(self.lengths), max(self.lengths)
        return f"{self.batch}×{least}" + f" to {most}" * (most > least)

    def shallow(self) -> "Workload":
        """Which needs the same kernels for its first step, and little memory."""
        depth = "num_layers" if "num_layers" in self.sizes else "num_hidden_layers"
        return self._replace(sizes=self.sizes | {depth: 2}, lengths=self.lengths[:1])


def blocks(layers: int, width: int, hidden: int, heads: int, **others: Any) -> dict[str, Any]:
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": hidden}
    return sizes | {"num_attention_heads": heads, **others}


DECODER = {"num_key_value_heads": 8, "use_cache": False}
LLAMA_1B = Workload(
    "LlamaForCausalLM", blocks(16, 2048, 8192, 32, vocab_size=128256, tie_word_embeddings=True, **DECODER), 4, [2048]
)
MODELS = {
    "llama-1b": LLAMA_1B,
    "llama-8b-quarter": Workload(
        "LlamaForCausalLM", blocks(8, 4096, 14336, 32, vocab_size=128256, **DECODER), 2, [4096]
    ),
    "qwen3-0.6b": Workload(
        "Qwen3ForCausalLM", blocks(28, 1024, 3072, 16, tie_word_embeddings=True, **DECODER), 4, [2048]
    ),
    "gpt2": Workload("GPT2LMHeadModel", {"use_cache": False}, 16, [1024]),
    "bert-large": Workload("BertForMaskedLM", blocks(24, 1024, 4096, 16), 32, [512], masked_tokens),
}

EXPERTS = {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 512}
T5_BASE = {"d_model": 768, "d_ff": 3072, "num_heads": 12, "num_layers": 12, "decoder_start_token_id": 0}
# More lengths than a run has steps, so that none comes twice.
CHANGING = LLAMA_1B._replace(lengths=random.Random(0).sample(range(256, 1025), 32))
OTHER_MODELS = {
    "qwen3-moe, 4 of 32 experts": Workload(
        "Qwen3MoeForCausalLM", blocks(8, 1024, 3072, 16, vocab_size=32000, **EXPERTS, **DECODER), 4, [2048]
    ),
    "t5-base": Workload("T5ForConditionalGeneration", T5_BASE | {"use_cache": False}, 16, [512], translations),
    "vit-b/16": Workload("ViTForImageClassification", {"num_labels": 1000}, 128, [224], images),
    "llama-1b, a small batch": LLAMA_1B._replace(batch=1, lengths=[256]),
    "gpt2, a small batch": MODELS["gpt2"]._replace(batch=8, lengths=[256]),
    "bert-base, a small padded batch": Workload("BertForMaskedLM", {}, 32, [96], padded_tokens),
    "llama-1b with LoRA": LLAMA_1B._replace(lengths=[1024], lora_rank=16),
    "llama-1b, a new length at each step": CHANGING,
    "the same, with padding and its mask": CHANGING._replace(batch_of=padded_tokens),
}
