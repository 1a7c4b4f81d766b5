"""transformers' models train to the same bits whether or not their blocks are played back, with dropout on."""

import pytest
import torch

import apex
from apex._optimize import playback, program
from apex._runtime import one_node

transformers = pytest.importorskip("transformers")

SIZES = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "use_cache": False}


def train(name, device, checkpoints):
    torch.manual_seed(0)
    kind = getattr(transformers, name)
    model = kind(kind.config_class(**SIZES, intermediate_size=48)).to(device).train()
    if checkpoints:
        model.gradient_checkpointing_enable({"use_reentrant": True})
    model, optimizer = apex.optimize(model, torch.optim.AdamW(model.parameters(), lr=0.01))
    for tokens in torch.randint(64, (4, 2, 8), device=device):
        optimizer.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
    return list(model.parameters()), torch.rand(3, device=device)


@pytest.mark.parametrize("checkpoints", [False, True])
@pytest.mark.parametrize("name", ["GPT2LMHeadModel", "BertForMaskedLM"])
def test_the_weights_and_the_generator_end_the_same(name, checkpoints, kernel_device, monkeypatch):
    found, played, call = [], [], one_node.OneNode.__call__
    monkeypatch.setattr(one_node.OneNode, "__call__", lambda *arguments: played.append(1) or call(*arguments))
    for calls in 100, 3:
        assert not played
        monkeypatch.setattr(program, "_remembered", {})
        monkeypatch.setattr(playback, "PLAIN_CALLS", calls)
        found.append(train(name, kernel_device, checkpoints))
    assert played
    torch.testing.assert_close(*found, rtol=0, atol=0)
