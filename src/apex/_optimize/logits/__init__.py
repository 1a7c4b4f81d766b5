"""Logits that are computed only if somebody reads them, so that a loss can do without.

Autograd treats them as any tensor. Below it, `tensor.py` puts off what `rules.py` can add to a `Formula`, and for all
else computes the `Family`. Above it, `loss.py` takes `F.cross_entropy` straight from the formula.
"""

from apex._optimize.logits.head import lazy_logits

__all__ = ["lazy_logits"]
