"""Pretrained models from the Hugging Face hub, on real text: the documentation that ships with Python."""

import copy
import pydoc_data.topics
import runpy
import sys

import pytest
import torch

import apex
from support import ROOT
from support.huggingface import hf
from support.optimize import fused

TEXT = " ".join(pydoc_data.topics.topics["class"].split())


@pytest.mark.parametrize("name", ["openai-community/gpt2", "google-bert/bert-base-uncased"])
def test_the_same_loss_and_a_short_run_that_follows(name):
    tokenizer, is_masked = hf.AutoTokenizer.from_pretrained(name), "bert" in name
    plain = (hf.AutoModelForMaskedLM if is_masked else hf.AutoModelForCausalLM).from_pretrained(name)
    inputs = labels = torch.tensor(tokenizer(TEXT[:1000])["input_ids"][:64]).view(2, 32)
    if is_masked:
        is_hidden = torch.arange(64).view(2, 32) % 5 == 3
        inputs, labels = inputs.masked_fill(is_hidden, tokenizer.mask_token_id), labels.masked_fill(~is_hidden, -100)

    def losses(model, is_optimized):
        """Without dropout."""
        optimizer, found = torch.optim.AdamW(model.parameters(), lr=3e-5), []
        if is_optimized:
            apex.optimize(model, optimizer)
        for _ in range(4):
            found.append((loss := model(input_ids=inputs, labels=labels).loss).item())
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return found

    got, want = losses(ours := copy.deepcopy(plain), True), losses(plain, False)
    assert got[0] == pytest.approx(want[0], rel=1e-5) and got == pytest.approx(want, rel=1e-3)
    assert want[-1] < 0.9 * want[0] and len(fused(ours)["mlp"]) == 12 and fused(ours)["head"]


@pytest.fixture
def finetune(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "examples")
    (tmp_path / "text").write_text(TEXT, encoding="utf-16")
    hf.AutoTokenizer.from_pretrained("openai-community/gpt2").save_pretrained("start")
    hf.GPT2LMHeadModel(hf.GPT2Config(n_embd=16, n_layer=1, n_head=2, n_positions=32)).save_pretrained("start")

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["", "text", "--model=start", "--steps=8", "--length=16", *arguments])
        runpy.run_path(str(ROOT / "examples/finetune.py"), run_name="__main__")

    return run


def test_the_example_compares_and_saves(finetune, capsys):
    finetune("--compare", "--output=tuned", "--lr=0.02")
    *_, without, ours = lines = capsys.readouterr().out.splitlines()
    got, want = (float(line.partition("loss ")[2].partition(",")[0]) for line in (ours, without))
    assert got == pytest.approx(want, rel=0.02) and want < 10 and "  head: lm_head" in lines
    start, tuned = (hf.AutoModelForCausalLM.from_pretrained(name).lm_head.weight for name in ("start", "tuned"))
    assert tuned.dtype == torch.float32 and not torch.equal(start, tuned)


@pytest.mark.parametrize(
    ("argument", "cause"),
    [
        ("--length=64", "at most 32"),
        ("--length=99999", "fewer than"),
        ("--output=start", "not empty"),
        ("--model=.", "cannot load"),
    ],
)
def test_the_example_names_what_is_wrong(finetune, argument, cause):
    with pytest.raises(SystemExit, match=cause):
        finetune(argument)
