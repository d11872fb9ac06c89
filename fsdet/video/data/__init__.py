"""Clip decoding, data set layouts, class splits and transforms."""
