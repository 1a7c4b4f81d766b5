"""Collectives and flat buckets on `torch.distributed`."""
