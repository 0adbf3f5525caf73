"""The processes that compile and time candidates: on this machine, on several GPUs, on Ray, or replayed."""
