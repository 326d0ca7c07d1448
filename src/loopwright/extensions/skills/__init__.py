"""Agent Skills: `discovery` finds them, `manifest` validates them, and `extension` serves them."""

from loopwright.extensions.skills.extension import Skills

__all__ = ["Skills"]
