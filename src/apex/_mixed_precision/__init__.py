"""The loss scale, master weights, unscaling and the guarded step, for amp and every optimizer and wrapper."""
