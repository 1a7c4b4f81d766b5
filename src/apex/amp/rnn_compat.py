"""Facts about PyTorch's recurrent layers."""

__path__: list[str] = []  # as for a package, so that importing a name that is left out says why

RNN_NAMES = ["rnn_relu", "rnn_tanh", "gru", "lstm"]


def has_old_rnns() -> bool:
    """Whether they are those from before PyTorch 1.0."""
    return False
