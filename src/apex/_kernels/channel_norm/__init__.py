"""Batch, group and instance norm, from statistics of each channel."""
