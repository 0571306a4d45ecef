"""How a handler turns a request down."""

import grpc

from refit.stages.control.settings import MAX_PERIOD_S

Code = grpc.StatusCode
MAX_NAME = 1024


class Refusal(Exception):
    """Rolls the call's transaction back, and becomes its status."""

    def __init__(self, code: grpc.StatusCode, details: str) -> None:
        super().__init__(details)
        self.code, self.details = code, details


def expect(condition: object, details: str, code: grpc.StatusCode = Code.INVALID_ARGUMENT) -> None:
    if not condition:
        raise Refusal(code, details)


def require(message: object, *names: str) -> None:
    """These fields of `message` must hold a name."""
    for name in names:
        value = getattr(message, name)
        expect(value.strip() and len(value) <= MAX_NAME, f"{name} must have 1 to {MAX_NAME} characters, not all blank.")


def require_ttl(ttl_s: float) -> None:
    expect(0 < ttl_s <= MAX_PERIOD_S, f"ttl_s is {ttl_s}; expected seconds above 0 and at most {MAX_PERIOD_S:.0f}.")
