"""Casts to 8-bit floats. `apex._ops.float8.casts` has their twins, and says what each does."""
