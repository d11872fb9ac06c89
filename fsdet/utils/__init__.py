"""File I/O, logging, progress, plugins and process settings."""
