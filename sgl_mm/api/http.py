"""What a route needs to read a request and to answer it."""

from sgl_mm.api.bodies import read_body, read_upload
from sgl_mm.api.error_replies import as_request_error, error_body, error_response
from sgl_mm.api.sending import FramesResponse, json_response

__all__ = [
    "FramesResponse",
    "as_request_error",
    "error_body",
    "error_response",
    "json_response",
    "read_body",
    "read_upload",
]
