"""The workspace toolkit: a sandboxed private view of a directory, and one approved diff.

`tools` declares the tools, and `session` runs each of their operations. It takes a `view` of the
root that a `scan` and `git` have cleared of secrets, and starts a `sandbox` on it, in which the
scripts in `guest` run. `staging` finds what has changed, and `apply` writes that to the root.
"""
