"""The command line, with one module per command. Each defines `add_arguments` and `run`."""
