"""Errors that are meant for a person to read."""

from collections.abc import Iterable


class StartupError(Exception):
    """The server can't start. The message is all that the operator is shown."""


class RequestError(Exception):
    """One request fails, with this HTTP status. `param` names the field or part at fault."""

    def __init__(self, message: str, *, status: int = 400, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.message, self.status, self.param, self.code = message, status, param, code


def check_token_ids(ids: Iterable[int], size: int, param: str) -> None:
    if unknown := [token for token in ids if not 0 <= token < size]:
        raise RequestError(f"The token id {unknown[0]} is outside the vocabulary of {size}.", param=param)


def context_length_error(limit: int, finding: str) -> RequestError:
    # LangChain and LiteLLM recognise this error by its code and by these words.
    message = f"This model's maximum context length is {limit} tokens (--context-length). However, {finding}."
    return RequestError(message, code="context_length_exceeded")
