"""Lazy logits in the heads of transformers' models, if it is installed."""

import copy

import pytest
import torch

from apex._optimize.logits import lazy_logits

hf = pytest.importorskip("transformers")

WORDS = 96
SMALL = {"vocab_size": WORDS, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
DECODER = {**SMALL, "intermediate_size": 16, "num_key_value_heads": 2, "head_dim": 8, "eos_token_id": 1}
BART = {"decoder_layers": 1, "decoder_attention_heads": 2, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16}
MODELS = {
    "LlamaForCausalLM": DECODER,
    "Gemma2ForCausalLM": {**DECODER, "final_logit_softcapping": 0.2},
    "CohereForCausalLM": {**DECODER, "logit_scale": 3.0},
    "GraniteForCausalLM": {**DECODER, "logits_scaling": 0.3},
    "MixtralForCausalLM": {**DECODER, "num_local_experts": 2, "output_router_logits": True},
    "OPTForCausalLM": {**SMALL, "ffn_dim": 16, "word_embed_proj_dim": 16},
    "GPT2LMHeadModel": SMALL,
    "BertForMaskedLM": {**SMALL, "intermediate_size": 16},
    "BartForConditionalGeneration": {**SMALL, **BART},
    "T5ForConditionalGeneration": {
        **SMALL,
        "num_decoder_layers": 1,
        "d_kv": 8,
        "d_ff": 16,
        "decoder_start_token_id": 0,
    },
}


def pair(name):
    kind = getattr(hf, name)
    plain = kind(kind.config_class(**MODELS[name])).eval()
    lazy, reports = copy.deepcopy(plain), []
    head = lazy.get_output_embeddings()
    head.forward = lambda x: lazy_logits(x, head.weight, head.bias, lambda fused, why: reports.append(fused or why))
    return lazy, plain, torch.randint(3, WORDS, (2, 6)), reports


def step(model, tokens, **options):
    output = model(input_ids=tokens, **{"labels": tokens, **options})
    output.loss.backward()
    return output.loss, output.logits, [p.grad for p in model.parameters()]


@pytest.mark.parametrize("name", MODELS)
def test_a_training_step(name):
    lazy, plain, tokens, reports = pair(name)
    torch.testing.assert_close(step(lazy, tokens), step(plain, tokens))
    assert reports == [True]


LAST = torch.tensor([[5, -100, 7], [9, 4, 3]])


@pytest.mark.parametrize(
    "options",
    [
        {"num_items_in_batch": 7},
        {"num_items_in_batch": torch.tensor(7)},
        {"logits_to_keep": 3, "labels": LAST},
        {"logits_to_keep": torch.tensor([0, 4, 2]), "shift_labels": LAST},
    ],
)
def test_the_options_of_a_causal_loss(options):
    lazy, plain, tokens, reports = pair("LlamaForCausalLM")
    torch.testing.assert_close(step(lazy, tokens, **options), step(plain, tokens, **options))
    assert reports == [True]


@pytest.mark.parametrize("name", ["LlamaForCausalLM", "GPT2LMHeadModel"])
def test_a_compiled_loss_function(name):
    lazy, plain, tokens, reports = pair(name)
    torch.compiler.reset()
    lazy.loss_function = torch.compile(lazy.loss_function, dynamic=False, backend="aot_eager")
    for index in range(3):
        with torch._dynamo.config.patch(error_on_recompile=index > 0):
            torch.testing.assert_close(step(lazy, tokens), step(plain, tokens))
    assert reports == [True] * 3


@pytest.mark.parametrize("name", ["Gemma2ForCausalLM", "GPT2LMHeadModel", "T5ForConditionalGeneration"])
@pytest.mark.parametrize("use_cache", [True, False])
def test_generation(name, use_cache):
    *models, tokens, _ = pair(name)
    options = {"max_new_tokens": 3, "use_cache": use_cache, "output_logits": True, "return_dict_in_generate": True}
    got, want = [model.generate(tokens, pad_token_id=0, **options) for model in models]
    torch.testing.assert_close((got.sequences, got.logits), (want.sequences, want.logits))


def test_accelerates_conversion_of_outputs_leaves_them_lazy():
    utilities = pytest.importorskip("accelerate.utils")
    model, _, tokens, reports = pair("LlamaForCausalLM")
    with torch.autocast("cpu", torch.bfloat16):
        logits = utilities.convert_to_fp32(model(tokens)).logits
    loss = model.loss_function(logits, tokens, WORDS)
    assert logits.dtype == loss.dtype == torch.float32 and reports == [True]
