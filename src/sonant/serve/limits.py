"""What the server takes on, and how it says no."""

from typing import Any

UPLOAD_BYTES = 25 << 20
UPLOAD_SECONDS = 1800.0
REQUESTS = 64
"""Uploads that are arriving, waiting or being heard."""
STREAMS = 64
MESSAGE_BYTES = 1 << 20
IDLE_SECONDS = 60.0
"""For the next part of an upload or of a stream."""
FIELD_CHARACTERS = 2000
"""Of a prompt and its keywords, or of a correction."""

_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error"}


class Refusal(Exception):
    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self._param = status, param

    def body(self) -> dict[str, Any]:
        """In OpenAI's shape."""
        kind = _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self._param, "code": None}}
