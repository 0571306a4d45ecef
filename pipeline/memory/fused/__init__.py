"""The Triton back end: kernels that follow a table of addresses, so that one launch covers many tensors.

Only `kernels` imports Triton, and it is loaded on first use. docs/devices.md explains the design.
"""
