"""OpenAI's error object, and the status that each kind of failure gets."""

import logging
from typing import Any

from fastapi.responses import Response
from starlette.exceptions import HTTPException

from jaxinfer.core.errors import EngineClosed, RequestError
from jaxinfer.serve.responses import json_response

logger = logging.getLogger(__name__)
_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}


class ApiError(Exception):
    def __init__(self, status: int, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    @staticmethod
    def of(error: Exception) -> "ApiError":
        if isinstance(error, ApiError):
            return error
        if isinstance(error, HTTPException):
            return ApiError(error.status_code, error.detail)
        if isinstance(error, RequestError | EngineClosed):
            return ApiError(400 if isinstance(error, RequestError) else 503, str(error))
        logger.error("A request failed.", exc_info=error)
        return ApiError(500, "The server failed. Its log has the cause.")  # which may tell of another's request

    @property
    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    @property
    def response(self) -> Response:
        return json_response(self.body, self.status)
