"""A BERT for masked language modelling: each token attends to all that are not padding."""

import torch.nn.functional as F
from torch import Tensor

from apex.transformer.testing._language_model import Config, LanguageModel


class BertModel(LanguageModel):
    """This rank's part of a pre-norm encoder with two token types, whose head is tied to its embedding."""

    def __init__(self, config: Config, pre_process: bool = True, post_process: bool = True) -> None:
        super().__init__(config, pre_process, post_process)
        if pre_process:
            self.token_types = self._table("token types", 2)

    def forward(
        self,
        tokens: Tensor,
        attention_mask: Tensor | None = None,
        token_types: Tensor | None = None,
        labels: Tensor | None = None,
        checkpoint: bool = False,
    ) -> Tensor:
        """As `GPTModel.forward`. Every stage needs `attention_mask`, which is 0 at padding.

        `token_types` are 0, the default, or 1. A label outside the vocabulary, such as −100, has no loss.
        """
        visible = None if attention_mask is None else attention_mask.bool()[:, None, None]
        types = None
        if self.pre_process:
            types = self.token_types[0] if token_types is None else F.embedding(token_types.t(), self.token_types)
        return self._run(tokens, labels, checkpoint, False, visible, types)
