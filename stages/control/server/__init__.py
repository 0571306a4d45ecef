"""The server of the control plane."""

from refit.stages.control.server.server import Server

__all__ = ["Server"]
