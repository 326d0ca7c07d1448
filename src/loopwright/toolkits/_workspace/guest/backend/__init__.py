"""The directory that is added to the kernel's PYTHONPATH."""
