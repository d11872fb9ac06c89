"""A small detection head on a frozen DINOv2."""
