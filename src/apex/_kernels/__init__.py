"""Triton kernels and their launchers. Imported at the first use of a GPU, never by `import apex`."""
