def forget_amp():
    """Undo all that amp did to this process."""
