"""Batched operators with no branch on the device. `cpu` holds faster CPU equivalents."""
