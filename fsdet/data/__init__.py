"""Images, labels, folds and shots. Only `collation` and `loader` import PyTorch."""
