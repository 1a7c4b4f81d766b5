"""The GPU work in tests/data/h100-trace-1.json.gz. `python pyprof_workload.py FILE` records it again."""

import gzip
import json
import os
import re
import sys
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn

from apex import amp, pyprof
from apex.contrib.xentropy import SoftmaxCrossEntropyLoss
from apex.normalization import FusedLayerNorm
from apex.optimizers import FusedAdam
from apex.transformer.functional.fused_softmax import scaled_upper_triang_masked_softmax

BATCH, LENGTH, WIDTH, HEADS, CLASSES = 32, 256, 512, 8, 2048


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(64, WIDTH, 3, stride=2, padding=1)
        self.norm = FusedLayerNorm(WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH))
        self.head = nn.Linear(WIDTH, CLASSES)

    def forward(self, images):
        x = self.mlp(self.norm(self.stem(images).flatten(2).mT.contiguous()))
        q = x.unflatten(-1, (HEADS, -1)).transpose(1, 2)
        q = F.scaled_dot_product_attention(q, q, q, is_causal=True)
        q = scaled_upper_triang_masked_softmax(q @ q.mT, None, 0.125) @ q
        return self.head(q.transpose(1, 2).flatten(2)).flatten(0, 1)


def fused_step():
    model = Net().cuda()
    model, optimizer = amp.initialize(model, FusedAdam(model.parameters()), opt_level="O2", verbosity=0, loss_scale=128)
    images, labels = torch.randn(BATCH, 64, 32, 32).cuda(), torch.randint(CLASSES, (BATCH * LENGTH,)).cuda()

    def step():
        optimizer.zero_grad()
        loss = SoftmaxCrossEntropyLoss.apply(model(images), labels, 0.0, -100).mean()
        with amp.scale_loss(loss, optimizer) as scaled_loss:
            scaled_loss.backward()
        optimizer.step()

    return step


def plain_step():
    """With more parameters than a trace lists shapes for."""
    model = nn.Sequential(nn.Embedding(1000, WIDTH), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, CLASSES)).cuda()
    spare = [nn.Parameter(torch.randn(100_000).cuda()) for _ in range(30)]
    weights, tokens = [*model.parameters(), *spare], torch.randint(1000, (BATCH * LENGTH,)).cuda()
    for weight in spare:
        weight.grad = torch.randn_like(weight)
    optimizer = torch.optim.AdamW(weights)

    def step():
        model.zero_grad()
        loss = F.cross_entropy(model(tokens), tokens)
        loss.backward()
        nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        return loss.item()

    return step


def graph_replay():
    norm, x = FusedLayerNorm(WIDTH).cuda().half(), torch.randn(BATCH * LENGTH, WIDTH).cuda().half()
    graph, weight = torch.cuda.CUDAGraph(), x[:WIDTH]
    with torch.no_grad():
        norm(x @ weight)
        with torch.cuda.graph(graph):
            norm(x @ weight)
    return lambda keep_alive=(norm, x): graph.replay()


@mock.patch.dict(os.environ, APEX_BACKEND="triton")  # or a norm this small would take PyTorch's kernel
def record(file):
    torch.manual_seed(0)
    steps = [fused_step(), plain_step(), graph_replay()]
    for step in steps * 2:
        step()
    with pyprof.profile(file):
        for step in steps:
            step()


def make_anonymous(file):
    """Takes out the machine's name, its folders, its GPU's serial number and whatever called `record`."""
    with gzip.open(file) as stream:
        trace = json.load(stream)
    for owner in (trace, *trace["deviceProperties"]):
        for key in ("host_name", "traceName", "trace_id", "uuid", "INFO", "WARNING", "ERROR"):
            owner.pop(key, None)
    frames = [event for event in trace["traceEvents"] if event.get("cat") == "python_function"]
    began = next(frame["ts"] for frame in frames if frame["name"].endswith(": record"))
    trace["traceEvents"] = [e for e in trace["traceEvents"] if e.get("cat") != "python_function" or e["ts"] >= began]
    for event in frames:
        event["name"] = re.sub(r"^/.*?/(?=(torch|apex|triton)/|[^/]*$)", "", event["name"])
    with open(file, "wb") as stream:
        stream.write(gzip.compress(json.dumps(trace, separators=(",", ":")).encode(), mtime=0))


if __name__ == "__main__":
    record(sys.argv[1])
    make_anonymous(sys.argv[1])
