"""`apex.optimize` on models of transformers, peft and timm. `make test-clients` runs it with transformers 4 and 5."""

import copy
import gc
import inspect
import pickle

import pytest
import torch

import apex
from support import assert_close, saved_tensors
from support.float8 import distance, let_every_layer_gain
from support.huggingface import MODELS, TOKENS, hf, loss_of, small
from support.optimize import assert_same, fused, outcome, pair

COUNTS = {
    "Llama": {"head": 1, "norm": 5, "mlp": 2, "rope": 2},
    "Qwen3": {"head": 1, "norm": 9, "mlp": 2, "rope": 2},
    "Gemma2": {"head": 1, "norm": 9, "mlp": 2, "rope": 2},
    "Mixtral": {"head": 1, "norm": 5, "rope": 2},
    "GPT2": {"head": 1, "norm": 5, "mlp": 2},
    "BERT": {"head": 1, "norm": 6, "mlp": 2, "add_norm": 4},
    "T5": {"head": 1, "norm": 12, "mlp": 4},
}


def assert_fused(model, name):
    assert {kind: len(fused(model).get(kind, ())) for kind in COUNTS[name]} == COUNTS[name]


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_the_same_loss_and_gradients(device, name, use_cache):
    ours, plain = pair(small(name, use_cache=use_cache).to(device))
    padding = (torch.arange(7) < torch.tensor([[7], [5], [6]])).long().to(device)
    for options in ({}, {"attention_mask": padding}):
        assert_same(ours, plain, lambda model, options=options: loss_of(model, **options))
        assert_fused(ours, name)


@pytest.mark.parametrize("name", ["Llama", "Qwen3", "Gemma2", "GPT2"])
def test_without_a_cache_a_block_is_fused_whole(name):
    loss_of(ours := apex.optimize(small(name, use_cache=False)))
    assert len(fused(ours)["add_norm"]) == 2


def test_tracing_leaves_no_activation_to_the_garbage_collector():
    model = apex.optimize(small("BERT"))
    gc.collect()
    gc.disable()
    try:
        before = recorded_tensors()
        loss_of(model)
        assert recorded_tensors() == before
    finally:
        gc.enable()


def recorded_tensors():
    return sum(type(found) is torch.Tensor and found.grad_fn is not None for found in gc.get_objects())


@pytest.mark.parametrize("name", MODELS)
def test_in_bfloat16(name):
    ours, plain = small(name), small(name)
    apex.optimize(ours, torch.optim.AdamW(ours.parameters()), precision="bf16")
    assert_close(loss_of(ours), loss_of(plain), dtype=torch.bfloat16)
    assert {buffer.dtype for buffer in ours.buffers() if buffer.is_floating_point()} <= {torch.float32}
    assert_fused(ours, name)


@pytest.mark.parametrize("name", MODELS)
def test_in_float8(device, name, monkeypatch):
    let_every_layer_gain(monkeypatch.setattr)
    like_the_others = {"initializer_factor": 0.25} if name == "T5" else {}  # or its weights are over 3 times as large
    ours, plain = (small(name, use_cache=False, **like_the_others).to(device) for _ in range(2))
    apex.optimize(ours, torch.optim.AdamW(ours.parameters()), precision="fp8")
    (loss, grads), (want, wanted) = outcome(ours, loss_of), outcome(plain, loss_of)
    assert distance(loss, want) < 0.01
    # About ten roundings of 3 to 5% each.
    assert distance(*[torch.cat([grad.flatten() for grad in side.values()]) for side in (grads, wanted)]) < 0.2
    assert_fused(ours, name)
    assert len(fused(ours)["fp8"]) >= 8 and not set(fused(ours)["fp8"]) & set(fused(ours)["head"])
    assert all(ours.get_submodule(path).weight.dim() == 2 for path in fused(ours)["fp8"])


@pytest.mark.parametrize("name", ["Llama", "GPT2", "BERT", "T5"])
def test_logits_and_hidden_states(name):
    def outputs(model):
        found = model(input_ids=TOKENS, labels=TOKENS, output_hidden_states=True)
        states = found.decoder_hidden_states if name == "T5" else found.hidden_states
        return torch.cat([found.logits, *states], -1) + found.loss

    assert_same(*pair(small(name, use_cache=False)), outputs)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", ["Llama", "BERT"])
def test_gradient_checkpointing(name, reentrant):
    ours, plain = pair(small(name, use_cache=False))
    before = len(saved_tensors(lambda: loss_of(ours))[1])
    ours.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert len(saved_tensors(lambda: loss_of(ours))[1]) < 0.6 * before
    assert_same(ours, plain, loss_of)
    assert_fused(ours, name)


@pytest.mark.parametrize("name", ["Llama", "Gemma2", "GPT2", "T5"])
def test_generating(name):
    got, want = (
        m.eval().generate(TOKENS, max_new_tokens=5, do_sample=False, pad_token_id=0) for m in pair(small(name))
    )
    assert torch.equal(got, want)


@pytest.mark.parametrize("name", ["Llama", "GPT2", "BERT"])
def test_saving_copying_and_resizing(name, tmp_path):
    ours, plain = small(name), small(name)
    apex.optimize(ours, torch.optim.SGD(ours.parameters()), precision="bf16")
    assert inspect.signature(ours.forward) == inspect.signature(plain.forward)
    loss = loss_of(ours)
    ours.save_pretrained(tmp_path)
    assert hf.AutoConfig.from_pretrained(tmp_path).architectures == [type(plain).__name__]
    assert_close(loss_of(type(plain).from_pretrained(tmp_path)), loss, dtype=torch.bfloat16)
    for other in copy.deepcopy(ours), pickle.loads(pickle.dumps(ours)):
        assert torch.equal(loss_of(other), loss) and fused(other) == fused(ours)
    ours, plain = pair(plain)
    for model in ours, plain:
        loss_of(model)
        torch.manual_seed(0)
        model.resize_token_embeddings(101, mean_resizing=False)
    assert_same(ours, plain, loss_of)
    assert "head" in fused(ours) or "call that again" in str(apex.explain(ours))
    assert_same(apex.optimize(ours), plain, loss_of)
    assert_fused(ours, name)


@pytest.mark.parametrize("name", ["Llama", "GPT2"])
def test_compiled_blocks_and_loss(name):
    torch.compiler.reset()
    ours, plain = pair(small(name, use_cache=False))
    for block in max((module for module in ours.modules() if isinstance(module, torch.nn.ModuleList)), key=len):
        block.compile(backend="aot_eager")
    ours.loss_function = torch.compile(ours.loss_function, backend="aot_eager")
    assert_same(ours, plain, loss_of)
    assert fused(ours)["head"] == ["lm_head"]


@pytest.mark.parametrize("targets", [["q_proj", "v_proj"], ["q_proj", "up_proj", "down_proj", "lm_head"]])
@pytest.mark.parametrize("is_first", [False, True])
def test_peft_before_or_after(is_first, targets):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules=targets, init_lora_weights=False, modules_to_save=["model.norm"])
        return peft.get_peft_model(model, config)

    if is_first:
        ours = apex.optimize(adapted(small("Llama")))
    else:
        loss_of(ours := apex.optimize(small("Llama")))
        ours = adapted(ours)
    plain = adapted(small("Llama"))
    assert_same(ours, plain, loss_of)
    assert {"head", "mlp"} & set(fused(ours)) == (set() if "lm_head" in targets else {"head", "mlp"})
    assert len(fused(ours)["rope"]) == 2
    with ours.disable_adapter(), plain.disable_adapter():
        assert_close(loss_of(ours), loss_of(plain))
    assert_close(loss_of(ours.merge_and_unload()), loss_of(plain), roundings=4)


def test_a_timm_vit(device):
    timm = pytest.importorskip("timm.models.vision_transformer")
    model = timm.VisionTransformer(img_size=16, patch_size=4, embed_dim=32, depth=2, num_heads=4, init_values=0.5)
    ours, plain = pair(model.to(device))
    images = torch.randn(3, 3, 16, 16, device=device)
    assert_same(ours, plain, lambda model: model(images))
    assert [len(fused(ours)[kind]) for kind in ("norm", "mlp", "add_norm")] == [5, 2, 2]
