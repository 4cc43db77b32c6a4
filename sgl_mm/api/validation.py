"""What all request bodies share: null means unset, and an error names its field."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from sgl_mm.errors import RequestError

T = TypeVar("T")
_UNION_MEMBER = re.compile(r"str|bool|(constrained-)?int|[A-Z][a-z]+[A-Za-z]*|.*\[.*")
Many = Annotated[list[T], Field(fail_fast=True)]  # or a huge list of bad entries would cost an error for each
OneOrMany = Annotated[Many[T], BeforeValidator(lambda value: value if isinstance(value, list) else [value])]


class _UnsupportedError(ValueError):
    def __init__(self, name: str) -> None:
        super().__init__("this field would change the answer, and is not supported")
        self.name = name


class Schema(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)
    # Fields of OpenAI's and of other servers that we don't implement, each with the values that ask for nothing.
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        fields = {name: value for name, value in fields.items() if value is not None}  # null means unset
        for name in fields.keys() & cls.unsupported.keys():
            if fields[name] not in ([], "", *cls.unsupported[name]):
                raise _UnsupportedError(name)
        return fields


S = TypeVar("S", bound=Schema)


def parse(schema: type[S], body: bytes) -> S:
    with naming_the_field():
        return schema.model_validate_json(body)


@contextmanager
def naming_the_field() -> Iterator[None]:
    """Turns pydantic's errors into ours."""
    try:
        yield
    except ValidationError as invalid:
        # Each member of a union fails. The one that got furthest was meant, and its name is no field.
        errors = invalid.errors(include_input=False)
        own = (
            ([step for step in error["loc"] if not _UNION_MEMBER.fullmatch(str(step))], error)
            for error in errors
            if error["loc"][:1] == errors[0]["loc"][:1]
        )
        steps, error = max(own, key=lambda pair: (len(pair[0]), not pair[1]["type"].endswith("_type")))
        if isinstance(cause := error.get("ctx", {}).get("error"), _UnsupportedError):
            steps.append(cause.name)
        param = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps).lstrip(".")
        problem = str(cause) if isinstance(cause, _UnsupportedError) else error["msg"]
        raise RequestError(f"{param or 'The body'}: {problem}.", param=param or None) from None
