"""The announce stage: how generators hear of a version, and how trainers hear what generators serve."""

from refit.stages.announce.grpc import GrpcAnnounce
from refit.stages.announce.poll import PollAnnounce

__all__ = ["GrpcAnnounce", "PollAnnounce"]
