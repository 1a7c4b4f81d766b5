"""The parameters of typical models."""

from collections.abc import Iterable, Sequence

import torch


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
        "one-block": transformer_shapes(1, 256, 1024),
        "one-layer": [(1024, 1024), (1024,)],
        "2-small": [(4096,)] * 2,
        "20-small": [(4096,)] * 20,
        "2000-small": [(4096,)] * 2000,
        "odd-sizes": [(1000 + 37 * i, 129) for i in range(100)],
        "one-table": [(400001, 127)],
        "lora": [(8, 4096), (4096, 8)] * 128,
    }[model]


def parameters_of(shapes: Iterable[Sequence[int]], device: str, gradient_scale: float = 1) -> list[torch.nn.Parameter]:
    made = [torch.nn.Parameter(torch.randn(shape, device=device)) for shape in shapes]
    for p in made:
        p.grad = torch.randn_like(p) * gradient_scale
    return made


def parameters(model: str) -> list[torch.nn.Parameter]:
    return parameters_of(parameter_shapes(model), "cuda", 1e-3)
