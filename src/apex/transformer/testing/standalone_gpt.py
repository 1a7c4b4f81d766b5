"""A GPT: each token attends to those before it."""

from torch import Tensor

from apex.transformer.testing._language_model import LanguageModel


class GPTModel(LanguageModel):
    """This rank's part of a pre-norm causal decoder, whose head is tied to its embedding."""

    def forward(self, tokens: Tensor, labels: Tensor | None = None, checkpoint: bool = False) -> Tensor:
        """On the last stage, the loss of each of the (batch, sequence) `labels`, or else this rank's logits.

        Other stages return their activations. `checkpoint` recomputes the layers in backward.
        """
        return self._run(tokens, labels, checkpoint, is_causal=True)
