"""The parameters of typical models."""

import torch

from benchmarks.harness.timing import randn


def transformer_shapes(layers, width, vocabulary):
    square, wide = [(width, width), (width,)], [(4 * width, width), (4 * width,), (width, 4 * width), (width,)]
    return [(vocabulary, width), (512, width)] + (square * 4 + wide + [(width,)] * 4) * layers


def parameter_shapes(model):
    if model.startswith(("resnet", "mobilenet", "densenet")):
        import torchvision

        with torch.device("meta"):
            return [p.shape for p in getattr(torchvision.models, model)().parameters()]
    return {
        "bert-large": transformer_shapes(24, 1024, 30522),
        "bert-base": transformer_shapes(12, 768, 30522),
        "2000-small": [(4096,)] * 2000,
        "odd-sizes": [(1000 + 37 * i, 129) for i in range(100)],
        "one-table": [(400001, 127)],
        "lora": [(8, 4096), (4096, 8)] * 128,
    }[model]


def parameters(model):
    made = [torch.nn.Parameter(randn(*shape, dtype=torch.float32)) for shape in parameter_shapes(model)]
    for p in made:
        p.grad = torch.randn_like(p) * 1e-3
    return made
