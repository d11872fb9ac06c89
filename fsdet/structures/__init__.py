"""Batches of images and their targets, as tensors."""
