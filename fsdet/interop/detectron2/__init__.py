"""Converting checkpoints from and to detectron2."""
