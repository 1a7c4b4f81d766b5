"""Small random models of transformers."""

import pytest
import torch

hf = pytest.importorskip("transformers")

WORDS = 96
SMALL = {"vocab_size": WORDS, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
DECODER = {**SMALL, "intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8, "eos_token_id": 1}
T5 = {"d_kv": 8, "d_ff": 48, "num_decoder_layers": 2, "decoder_start_token_id": 0, "feed_forward_proj": "gated-gelu"}
MODELS = {
    "Llama": ("LlamaForCausalLM", DECODER),
    "Qwen3": ("Qwen3ForCausalLM", DECODER),
    "Gemma2": ("Gemma2ForCausalLM", {**DECODER, "final_logit_softcapping": 0.5}),
    "Mixtral": ("MixtralForCausalLM", {**DECODER, "num_local_experts": 2, "output_router_logits": True}),
    "GPT2": ("GPT2LMHeadModel", {**SMALL, "eos_token_id": 1, "resid_pdrop": 0.0, "attn_pdrop": 0.0, "embd_pdrop": 0.0}),
    "BERT": ("BertForMaskedLM", {**SMALL, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}),
    "T5": ("T5ForConditionalGeneration", {**SMALL, **T5, "dropout_rate": 0.0}),
}
TOKENS = torch.arange(3, 24).view(3, 7)


def small(name, **options):
    """Its norms' weights are not all alike, or a wrong order or offset would not show."""
    torch.manual_seed(0)
    kind = getattr(hf, MODELS[name][0])
    model = kind(kind.config_class(**{**MODELS[name][1], **options})).train()
    for p in model.parameters():
        p.detach().add_(torch.randn_like(p) * (0.3 if p.dim() == 1 else 0.05))
    return model


def loss_of(model, **options):
    tokens = TOKENS.to(next(model.parameters()).device)
    return model(input_ids=tokens, labels=tokens, **options).loss
