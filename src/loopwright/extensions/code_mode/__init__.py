"""Code mode: the model writes a Python program that calls its tools."""

from loopwright.extensions.code_mode.extension import CodeMode

__all__ = ["CodeMode"]
