"""The makers' peak rates, without sparsity. A card under load often runs below the clock that they assume.

The H800's and H20's are NVIDIA's figures as tabulated at mfbz.cn/a/975234.html. The A800 and V100 DGXS have the cores,
clocks and bandwidths of the A100 and V100 SXM2 in TechPowerUp's database. The driver's list of PCI ids gives the
PG509-200 and -210 those of the A100 SXM4 with 40 and 80 GB.
"""

import functools
import re
from typing import NamedTuple


class Card(NamedTuple):
    """`pattern` matches the driver's name for it. Rates are in GB/s and TFLOP/s."""

    pattern: str
    bandwidth: float
    plain: tuple[float, float, float]  # without Tensor Cores: 64-bit, 32-bit, 16-bit
    tensor: tuple[float, float, float, float]  # for products: 64-bit, TF32, 16-bit, 8-bit


_H100_SXM = ((34, 67, 134), (67, 495, 989, 1979))
_H100_NVL = ((30, 60, 120), (60, 418, 835, 1671))
_A100 = ((9.7, 19.5, 78), (19.5, 156, 312, 624))

CARDS = {
    "B200": Card(r"B200", 7700, (37, 75, 150), (37, 1100, 2250, 4500)),
    "H100-SXM": Card(r"H100.*(HBM3|SXM.*)", 3350, *_H100_SXM),
    "H100-PCIe": Card(r"H100 PCIe", 2000, (26, 51, 102), (51, 378, 756, 1513)),
    "H100-NVL": Card(r"H100 NVL", 3900, *_H100_NVL),
    "H200": Card(r"H200", 4800, *_H100_SXM),
    "H200-NVL": Card(r"H200 NVL", 4800, *_H100_NVL),
    "H800-SXM": Card(r"H800(.*(HBM3|SXM.*))?", 3350, (1, 67, 134), (1, 495, 989, 1979)),
    "H800-PCIe": Card(r"H800 PCIe", 2000, (0.8, 51, 102), (0.8, 378, 756, 1513)),
    "H20": Card(r"H20", 4000, (1, 44, 88), (1, 74, 148, 296)),
    "A100-40GB": Card(r"A100-(\w+-40GB|PG509-200)", 1555, *_A100),
    "A100-80GB": Card(r"(A100-SXM4-80GB|PG509-210)", 2039, *_A100),
    "A100-80GB-PCIe": Card(r"A100( 80GB PCIe|-PCIE-80GB)", 1935, *_A100),
    "A800-40GB": Card(r"A800.*40GB.*", 1555, *_A100),
    "A800-80GB": Card(r"A800-SXM4-80GB", 2039, *_A100),
    "A800-80GB-PCIe": Card(r"A800( 80GB PCIe|-PCIE-80GB).*", 1935, *_A100),
    "A10": Card(r"A10", 600, (1, 31.2, 31.2), (1, 62.5, 125, 250)),
    "L4": Card(r"L4", 300, (0.5, 30.3, 30.3), (0.5, 60, 121, 242)),
    "L40S": Card(r"L40S", 864, (1.4, 91.6, 91.6), (1.4, 183, 362, 733)),
    "RTX-4090": Card(r"RTX 4090", 1008, (1.3, 82.6, 82.6), (1.3, 82.6, 165, 330)),
    "RTX-3090": Card(r"RTX 3090", 936, (0.56, 35.6, 35.6), (0.56, 35.6, 71, 284)),
    "T4": Card(r"T4", 320, (0.25, 8.1, 16.2), (0.25, 8.1, 65, 130)),
    "V100-SXM": Card(r"V100-(SXM2|DGXS).*", 900, (7.8, 15.7, 31.4), (7.8, 15.7, 125, 63)),
    "V100-PCIe": Card(r"V100-PCIE.*", 900, (7, 14, 28), (7, 14, 112, 56)),
    "MI300X": Card(r"MI300X( VF| OAM)?", 5300, (81.7, 163.4, 326.8), (163.4, 653.7, 1307, 2615)),
}


@functools.lru_cache(maxsize=64)
def card_named(name: str) -> Card | None:
    """None for a slice of a card too, which has only a part of its rates."""
    known = (card for card in CARDS.values() if re.search(rf"\b{card.pattern}$", name[:200]))
    return None if "MIG" in name else next(known, None)
