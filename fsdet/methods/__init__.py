"""Published methods that are written against the plugin interface alone."""
