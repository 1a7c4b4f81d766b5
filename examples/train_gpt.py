#!/usr/bin/env python3
"""Train a small byte-level GPT with apex's amp, FusedAdam and FusedLayerNorm.

By default it learns from text that ships with Python: the language's documentation and standard library.
Under torchrun, the ranks share each batch.
"""

import argparse
import contextlib
import io
import math
import os
import pydoc_data.topics
import sys
import sysconfig
import time
import warnings
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

import apex
from apex import amp
from apex.contrib.clip_grad import clip_grad_norm_
from apex.contrib.optimizers.distributed_fused_adam import DistributedFusedAdam
from apex.nn.functional import add_layer_norm, linear_cross_entropy, mlp
from apex.normalization import FusedLayerNorm
from apex.optimizers import FusedAdam, FusedMuon, muon_param_groups
from apex.parallel import DistributedDataParallel

MOST_BYTES = 2**31  # the text is held in memory
ENCODINGS = ["utf_8", "utf_32", "utf_16", "cp1252"]
CHECKPOINT_FORMAT = 1


class UserError(Exception):
    """Shown as one line, without a traceback."""


@dataclass(frozen=True)
class Recipe:
    layers: int
    width: int
    context: int
    batch: int
    steps: int
    lr: float


# Most CPUs multiply float16 matrices over ten times slower than float32 ones, so their model is tiny.
ADAMW: dict[str, Any] = {"betas": (0.9, 0.95), "weight_decay": 0.1}
LEVELS = {"cpu": "O0", "cuda": "O2"}  # most CPUs multiply float16 many times more slowly than float32
RECIPES = {"cpu": Recipe(2, 64, 64, 8, 2000, 6e-3), "cuda": Recipe(6, 512, 256, 64, 600, 1e-3)}


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.heads = max(2, width // 64)
        self.attention_norm, self.mlp_norm = FusedLayerNorm(width), FusedLayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def attend(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        return self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attend(self.attention_norm(x))
        return x + self.mlp(self.mlp_norm(x))


class FusedBlock(Block):
    """The same weights and results, through `apex.nn`."""

    def forward(self, x: Tensor) -> Tensor:
        norm, (up, _, down) = self.mlp_norm, self.mlp
        attended = self.attend(self.attention_norm(x))
        normed, x = add_layer_norm(attended, x, x.shape[-1], norm.weight, norm.bias, output_dtype="input")
        return x + mlp(normed, up.weight, up.bias, down.weight, down.bias)


class GPT(nn.Module):
    def __init__(self, recipe: Recipe, is_fused: bool = False) -> None:
        super().__init__()
        self.is_fused, block = is_fused, FusedBlock if is_fused else Block
        self.tokens, self.positions = nn.Embedding(256, recipe.width), nn.Embedding(recipe.context, recipe.width)
        self.blocks = nn.Sequential(*(block(recipe.width) for _ in range(recipe.layers)))
        self.norm, self.head = FusedLayerNorm(recipe.width), nn.Linear(recipe.width, 256)

    def forward(self, tokens: Tensor, targets: Tensor | None = None) -> Tensor:
        """The logits or, given `targets`, the loss."""
        x = self.norm(self.blocks(self.tokens(tokens) + self.positions.weight[: tokens.shape[1]]))
        if targets is None:
            return self.head(x)
        if self.is_fused:
            return linear_cross_entropy(x, self.head.weight, targets, linear_bias=self.head.bias, skip_ignored=False)
        return F.cross_entropy(self.head(x).flatten(0, 1).float(), targets.flatten())


def read_text(file: Path | None) -> bytes:
    """UTF-8 with plain newlines, however the file was saved."""
    if file is None:
        sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
        return "".join(pydoc_data.topics.topics.values()).encode() + b"".join(map(Path.read_bytes, sources))
    try:
        with file.open("rb") as stream:
            size = os.fstat(stream.fileno()).st_size  # 0 for a pipe
            if size > MOST_BYTES or len(data := stream.read(size or MOST_BYTES + 1)) > MOST_BYTES:
                raise UserError(f"{file} is larger than the limit of 2 GiB.")
    except OSError as error:
        raise UserError(f"cannot read {file}: {error.strerror}.") from None
    data = decoded(data, file).encode().replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    if not data:
        raise UserError(f"{file} is empty.")
    return data


def decoded(data: bytes, file: Path) -> str:
    from charset_normalizer import from_bytes  # the built-in text does without it

    # It is given no sample of the text to judge: by looks, it would take some valid UTF-8 for Windows-1252.
    reading = from_bytes(data, cp_isolation=ENCODINGS, steps=1, chunk_size=0, preemptive_behaviour=False).best()
    if reading is None:
        raise UserError(f"{file} is not text in UTF-8, UTF-16, UTF-32 or Windows-1252. Save it as UTF-8.")
    if reading.encoding == "cp1252":
        print(f"note: {file} is not UTF-8, so it is read as Windows-1252.", file=sys.stderr)
    return str(reading)


def split(data: bytes, context: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Holds out every tenth stretch, so that validation text is of the same kinds as training text."""
    if len(data) < 10 * (context + 1):
        raise UserError(f"the text is too short: it has {len(data)} bytes, and needs at least {10 * (context + 1)}.")
    stretch = max(context + 1, min(16 * context, len(data) // 10))
    text = torch.frombuffer(bytearray(data), dtype=torch.uint8)
    tens = text[: len(text) // (10 * stretch) * 10 * stretch].view(-1, 10, stretch)
    return torch.cat([tens[:, :9].flatten(), text[tens.numel() :]]).to(device), tens[:, 9].flatten().to(device)


def rank_and_ranks() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)


def batch_of(text: Tensor, recipe: Recipe, seed: int) -> Tensor:
    """It depends on `seed` alone, so a resumed run sees what the uninterrupted one would."""
    generator = torch.Generator(text.device).manual_seed(seed)
    starts = torch.randint(len(text) - recipe.context, (recipe.batch, 1), generator=generator, device=text.device)
    return text[starts + torch.arange(recipe.context + 1, device=text.device)].long()


def loss_on(model: nn.Module, batch: Tensor) -> Tensor:
    return model(batch[:, :-1], batch[:, 1:])


def loss_on_batch(model: nn.Module, text: Tensor, recipe: Recipe, seed: int) -> Tensor:
    return loss_on(model, batch_of(text, recipe, seed))


def rate_at(step: int, recipe: Recipe) -> float:
    return recipe.lr * min(1.0, (step + 1) / 30) * (0.55 + 0.45 * math.cos(math.pi * step / recipe.steps))


def train(
    model: nn.Module, optimizer: Any, text: Tensor, recipe: Recipe, first: int, scaler: Any = amp
) -> Iterator[Tensor]:
    """`scaler` is amp itself or, for the sharded optimizer, a GradScaler."""
    rank, ranks = rank_and_ranks()
    for step in range(first, recipe.steps):
        for group in optimizer.param_groups:
            group["lr"] = rate_at(step, recipe)
        optimizer.zero_grad()
        loss = loss_on(model, batch_of(text, recipe, step)[rank::ranks])
        if scaler is amp:
            with amp.scale_loss(loss, optimizer) as scaled_loss:
                scaled_loss.backward()
            clip_grad_norm_(amp.master_params(optimizer), 1.0)
            optimizer.step()
        else:
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            optimizer.clip_grad_norm(1.0)
            scaler.step(optimizer)
            scaler.update()
        yield loss.detach()


def optimizer_for(model: nn.Module, name: str) -> torch.optim.Optimizer:
    if name == "muon":  # at AdamW's rate
        replicas = dist.group.WORLD if rank_and_ranks()[1] > 1 else None
        return FusedMuon(muon_param_groups(model), adjust_lr_fn="match_rms_adamw", process_group=replicas)
    moments = torch.uint8 if name == "adamw-8bit" else None
    return FusedAdam(model.parameters(), **ADAMW, exp_avg_dtype=moments, exp_avg_sq_dtype=moments)


def set_up(model: nn.Module, level: str, is_sharded: bool, name: str = "adamw") -> tuple[Any, Any]:
    """Puts the model under amp. Returns its optimizer, and what scales its loss."""
    if not is_sharded:
        return amp.initialize(model, optimizer_for(model, name), opt_level=level, verbosity=0)[1], amp
    amp.initialize(model, opt_level=level, verbosity=0)
    optimizer = DistributedFusedAdam(model.parameters(), **ADAMW, bucket_cap_mb=25, overlap_param_sync=True)
    return optimizer, torch.amp.GradScaler(optimizer.device.type, enabled=level in ("O1", "O2"))


@contextlib.contextmanager
def among_ranks(device_type: str, is_sharded: bool) -> Iterator[None]:
    """Joins torchrun's other processes, if there are any. Only the first one prints."""
    backend = "nccl" if device_type == "cuda" else "gloo"
    if "LOCAL_RANK" in os.environ:
        if device_type == "cuda":
            if int(os.environ["LOCAL_RANK"]) >= torch.cuda.device_count():
                raise UserError(f"this machine has more processes than its {torch.cuda.device_count()} GPUs.")
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group(backend)
    elif is_sharded:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    else:
        yield
        return
    with contextlib.redirect_stdout(io.StringIO() if dist.get_rank() else sys.stdout):
        yield
    dist.destroy_process_group()


@torch.no_grad()
def validation_loss(model: nn.Module, text: Tensor, recipe: Recipe) -> float:
    return torch.stack([loss_on_batch(model, text, recipe, seed) for seed in range(20)]).mean().item()


@torch.no_grad()
def sample(model: nn.Module, recipe: Recipe, device: torch.device) -> str:
    tokens = torch.tensor([list(b"\n")], device=device).repeat(1, recipe.context)  # one shape throughout
    written = []
    for index in range(200):
        at = min(index, recipe.context - 1)
        token = torch.multinomial((model(tokens)[0, at].float() / 0.8).softmax(-1), 1)
        written.append(int(token))
        if at == recipe.context - 1:
            tokens = tokens.roll(-1, 1)
        tokens[0, min(at + 1, recipe.context - 1)] = token
    return "".join(c if c.isprintable() or c == "\n" else "?" for c in bytes(written).decode("ascii", "ignore"))


def save(file: Path, checkpoint: dict[str, Any]) -> None:
    """Whenever the process dies, `file` is either the old checkpoint or the whole new one."""
    partial = file.with_name(f".{file.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as stream:
            torch.save(checkpoint, stream)
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(file)
    except (OSError, RuntimeError) as error:
        raise UserError(f"cannot write {file}: {getattr(error, 'strerror', None) or 'the write failed'}.") from None
    finally:
        partial.unlink(missing_ok=True)


def load(file: Path) -> dict[str, Any]:
    try:
        checkpoint = torch.load(file, map_location="cpu", weights_only=True)
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise UserError(f"cannot read {file}: {error.strerror}.") from None
    except Exception:
        checkpoint = None
    if not isinstance(checkpoint, dict) or checkpoint.get("format") != CHECKPOINT_FORMAT:
        raise UserError(f"{file} is damaged, or is not a checkpoint of this script.")
    return checkpoint


def show_progress(step: int, steps: int, loss: float, rate: float) -> None:
    bar = f"[{'#' * (30 * step // steps):.<30}] step {step}/{steps}  loss {loss:.3f}  {rate:,.0f} tokens/s"
    print(f"\r{bar}\x1b[K" if sys.stdout.isatty() else bar, end="" if sys.stdout.isatty() else "\n", flush=True)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, metavar="FILE", help="your own text, up to 2 GiB")
    parser.add_argument("--opt-level", choices=["O0", "O1", "O2", "O3"], help="default: O2, O0 on a CPU, or as saved")
    parser.add_argument("--steps", type=positive, help="the length of the whole run")
    parser.add_argument("--stop-after", type=positive, metavar="STEP", help="pause there; --resume continues")
    parser.add_argument("--checkpoint", type=Path, default=Path("gpt.pt"), metavar="FILE", help="default: gpt.pt")
    parser.add_argument("--resume", nargs="?", const=True, type=Path, metavar="FILE", help="default: --checkpoint")
    parser.add_argument("--optimizer", choices=["adamw", "adamw-8bit", "muon"], help="default: adamw, or as saved")
    parser.add_argument("--sharded", action="store_true", help="split the optimizer's state over torchrun's ranks")
    parser.add_argument("--fused", action="store_true", help="use apex.nn's add + norm, MLP and head with its loss")
    parser.add_argument("--device", choices=list(RECIPES), default="cuda" if torch.cuda.is_available() else "cpu")
    return parser.parse_args()


def run(options: argparse.Namespace) -> None:
    if options.device == "cuda" and not torch.cuda.is_available():
        raise UserError("PyTorch sees no GPU. Run `python -m apex doctor`.")
    if options.checkpoint.is_dir() or not os.access(options.checkpoint.parent, os.W_OK):
        raise UserError(f"cannot write {options.checkpoint}: it is a folder, or its folder is missing or read-only.")
    saved = load(options.checkpoint if options.resume is True else options.resume) if options.resume else {}
    if saved and options.sharded and not saved.get("sharded"):
        raise UserError("the checkpoint's run was not --sharded, so it cannot resume that way.")
    options.sharded = options.sharded or saved.get("sharded", False)
    before = saved.get("optimizer_name", "adamw")
    options.optimizer = options.optimizer or before
    if saved and (options.optimizer == "muon") != (before == "muon"):
        raise UserError(f"the checkpoint's run used {before}, whose state {options.optimizer} cannot continue from.")
    if options.sharded and options.optimizer != "adamw":
        raise UserError(f"--sharded has only adamw, and not {options.optimizer}.")
    with among_ranks(options.device, options.sharded):
        run_rank(options, saved)


def run_rank(options: argparse.Namespace, saved: dict[str, Any]) -> None:
    settings = saved.get("recipe") or asdict(RECIPES[options.device])
    recipe = Recipe(**{**settings, "steps": options.steps or settings["steps"]})
    level, first = options.opt_level or saved.get("opt_level", LEVELS[options.device]), saved.get("step", 0)
    data = options.data or (Path(saved["data"]) if saved.get("data") else None)
    device = torch.empty(0, device=options.device).device
    training, validation = split(read_text(data), recipe.context, device)

    torch.manual_seed(0)
    model = GPT(recipe, options.fused).to(device)
    optimizer, scaler = set_up(model, level, options.sharded, options.optimizer)
    rank, ranks = rank_and_ranks()
    if recipe.batch % ranks:
        raise UserError(f"a batch of {recipe.batch} cannot be shared equally by {ranks} processes.")
    wrapped = DistributedDataParallel(model) if ranks > 1 and not options.sharded else model
    if saved:
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        if level == saved["opt_level"]:  # another level has another kind of loss scale
            scaler.load_state_dict(saved["amp"])
    path = "Triton kernels" if apex.uses_kernels(device) else "PyTorch operators"
    size = sum(p.numel() for p in model.parameters())
    print(f"{size:,} parameters, {len(training):,} bytes of text, {level} on {device}, path: {path}")
    if ranks > 1:
        print(f"{ranks} processes, {'sharded optimizer' if options.sharded else 'data parallel'}")

    last, every = min(options.stop_after or recipe.steps, recipe.steps), max(1, recipe.steps // 10)
    began, timed_from, rate = time.perf_counter(), first, 0.0
    for step, loss in zip(range(first + 1, last + 1), train(wrapped, optimizer, training, recipe, first, scaler)):
        if step in (first + 1, last) or step % (10 if sys.stdout.isatty() else every) == 0:
            value = loss.item()
            rate = (step - timed_from) * recipe.batch * recipe.context / (time.perf_counter() - began)
            show_progress(step, recipe.steps, value, rate)
            if step == first + 1:  # which compiled the kernels
                began, timed_from = time.perf_counter(), step
        if step == last or step % (2 * every) == 0:
            loss.item()  # waits for the GPU, so that the pause holds no training time
            paused = time.perf_counter()
            states = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "amp": scaler.state_dict()}
            about = {"recipe": asdict(recipe), "opt_level": level, "step": step, "data": data and str(data.resolve())}
            about["optimizer_name"] = options.optimizer
            if rank == 0:
                save(options.checkpoint, {"format": CHECKPOINT_FORMAT, "sharded": options.sharded, **about, **states})
            began += time.perf_counter() - paused
    print(f"\nvalidation loss {validation_loss(model, validation, recipe):.4f}, {rate:,.0f} tokens/s")
    print(f"sample:\n{sample(model, recipe, device)}")


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "GradScaler is going to stop passing itself")  # it still does, and must
    try:
        run(parse_arguments())
    except UserError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("\nInterrupted. --resume continues from the last checkpoint.")
