"""Linear layers and MLPs whose products take 8-bit floats."""
