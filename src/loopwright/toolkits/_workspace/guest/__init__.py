"""Standalone scripts that run inside the sandbox. Nothing that they return is trusted."""
