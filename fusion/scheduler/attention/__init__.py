"""From an attention node to the parameters of its kernels. Start at `scheduler.py`."""
