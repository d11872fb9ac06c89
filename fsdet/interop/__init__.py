"""Importing models from other frameworks, and exporting models to them."""
