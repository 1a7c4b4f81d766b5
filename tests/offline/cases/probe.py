import torch

from apex._kernels.probe import probe

WIDE = []


def run():
    probe(torch.device("cpu"))
