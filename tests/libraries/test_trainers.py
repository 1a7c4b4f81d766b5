"""An optimized model and optimizer under transformers' Trainer and Lightning 2, as docs/guide/trainers.md has them."""

import pytest
import torch

import apex
from support.huggingface import WORDS, hf, small
from support.optimize import fused

DATA = [
    {"input_ids": row, "labels": row.masked_fill(row % 5 == 0, -100)} for row in torch.arange(128).view(16, 8) % WORDS
]


def trainer_for(folder, is_optimized, **options):
    model = small("Llama")
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    if is_optimized:
        apex.optimize(model, optimizer, clip_grad_norm=1.0, **options)
    arguments = hf.TrainingArguments(
        folder,
        max_steps=4,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        max_grad_norm=0.0 if is_optimized else 1.0,
        save_steps=2,
        logging_steps=1,
        report_to=[],
        disable_tqdm=True,
    )

    def accuracy(found):
        return {"right": (found.predictions[:, :-1].argmax(-1) == found.label_ids[:, 1:]).mean()}

    parts = {"train_dataset": DATA, "eval_dataset": DATA, "compute_metrics": accuracy}
    return hf.Trainer(model, arguments, optimizers=(optimizer, None), **parts), optimizer


def losses(trainer):
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


@pytest.mark.parametrize(("options", "tolerance"), [({}, 1e-3), ({"precision": "bf16", "moments": "bf16"}, 2**-7)])
def test_trainer_accumulates_and_evaluates_as_without(tmp_path, options, tolerance):
    ours, plain = trainer_for(tmp_path / "ours", True, **options)[0], trainer_for(tmp_path / "plain", False)[0]
    ours.train(), plain.train()
    assert {"head", "norm", "mlp", "rope"} <= set(fused(ours.model))
    assert losses(ours) == pytest.approx(losses(plain), rel=tolerance)
    got, want = ours.evaluate(), plain.evaluate()
    assert got["eval_loss"] == pytest.approx(want["eval_loss"], rel=tolerance)
    assert got["eval_right"] == pytest.approx(want["eval_right"], abs=0.05 if options else 0)


def test_trainer_resumes_exactly(tmp_path):
    runs = [trainer_for(tmp_path / name, True, precision="bf16", moments="bf16") for name in ("whole", "resumed")]
    runs[0][0].train()
    runs[1][0].train(resume_from_checkpoint=str(tmp_path / "whole/checkpoint-2"))
    torch.testing.assert_close(*[apex.float32_state_dict(run.model, its) for run, its in runs], rtol=0, atol=0)


def test_trainers_own_optimizer_is_fused_and_keeps_its_rate(tmp_path):
    arguments = hf.TrainingArguments(tmp_path, max_steps=2, learning_rate=0.02, report_to=[], save_strategy="no")
    trainer = hf.Trainer(model := small("Llama"), arguments, train_dataset=DATA)
    optimizer = apex.optimize(model, trainer.create_optimizer(), precision="bf16")[1]
    trainer.train()
    assert [group["initial_lr"] for group in optimizer.param_groups] == [0.02, 0.02]
    exact = apex.float32_state_dict(model, trainer.optimizer)["lm_head.weight"]
    assert trainer.optimizer is not optimizer and not torch.equal(exact, model.lm_head.weight.float())


def test_an_optimizer_that_accelerate_has_wrapped_is_changed_inside():
    accelerator, model = pytest.importorskip("accelerate").Accelerator(), small("Llama")
    model, wrapped = accelerator.prepare(model, inner := torch.optim.AdamW(model.parameters()))
    kind = type(wrapped)
    assert apex.optimize(model, wrapped, clip_grad_norm=0.5)[1] is wrapped
    assert type(wrapped) is kind and inner.clip_limit == 0.5 and "fused step" in str(apex.explain(model))


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_lightning_clips_and_resumes(tmp_path, precision):
    lightning = pytest.importorskip("lightning", minversion="2")

    class Task(lightning.LightningModule):
        def __init__(self, is_optimized):
            super().__init__()
            self.model, self.is_optimized, self.losses = small("Llama"), is_optimized, []

        def training_step(self, batch):
            self.losses.append((loss := self.model(**batch).loss).item())
            return loss

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-2)
            return apex.optimize(self.model, optimizer, precision="bf16")[1] if self.is_optimized else optimizer

    def fit(task, epochs, checkpoint=None):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False, "devices": 1}
        trainer = lightning.Trainer(max_epochs=epochs, gradient_clip_val=1.0, precision=precision, **quiet)
        trainer.fit(task, torch.utils.data.DataLoader(DATA, 8), ckpt_path=checkpoint)
        trainer.save_checkpoint(tmp_path / "last")
        return task.losses

    whole = fit(Task(True), 2)
    assert whole == pytest.approx(fit(Task(False), 2), rel=2**-7)
    assert fit(Task(True), 1) + fit(Task(True), 2, tmp_path / "last") == whole
