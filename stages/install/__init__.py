"""The install stage: from feeds to writes into live memory."""

from refit.stages.install.in_place import InPlaceInstall

__all__ = ["InPlaceInstall"]
