"""How every kernel is launched."""
