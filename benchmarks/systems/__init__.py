"""The systems that `speed.py` measures on one workload: fsdet and each baseline."""
