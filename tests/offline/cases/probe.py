import torch

from apex._kernels.launch.probe import probe

WIDE = []


def run():
    probe(torch.device("cpu"))
