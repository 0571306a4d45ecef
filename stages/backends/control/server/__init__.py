"""The server of the control plane."""

from refit.stages.backends.control.server.server import Server

__all__ = ["Server"]
