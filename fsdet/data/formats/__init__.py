"""The label formats, and finding them in a directory."""
