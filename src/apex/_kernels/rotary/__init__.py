"""Rotary embedding of queries and keys together, with or without a norm of each head."""
