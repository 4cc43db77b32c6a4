"""Types as JSON schemas, and back. pydantic is imported only by programs that use it."""

from typing import Any


def json_schema_of(kind: Any) -> dict[str, Any]:
    from pydantic import TypeAdapter
    from pydantic.json_schema import GenerateJsonSchema

    class Writable(GenerateJsonSchema):
        def decimal_schema(self, schema: Any) -> dict[str, Any]:
            """pydantic's own allows any string, and any number of digits."""
            if any(bound in schema for bound in ("gt", "ge", "lt", "le", "multiple_of")):
                return super().decimal_schema(schema)["anyOf"][0]
            digits = schema.get("max_digits", 40)
            places = schema.get("decimal_places", digits // 2)
            whole = f"(0|[1-9][0-9]{{0,{digits - places - 1}}})" if digits > places else "0"
            return {"type": "string", "pattern": f"^-?{whole}" + (rf"(\.[0-9]{{1,{places}}})?$" if places else "$")}

        def set_schema(self, schema: Any) -> dict[str, Any]:
            """No grammar can keep items unique, and validation drops the repeats."""
            return self.list_schema(schema)

        frozenset_schema = set_schema

    return TypeAdapter(kind).json_schema(schema_generator=Writable)


def validated(kind: Any, text: str) -> Any:
    from pydantic import TypeAdapter

    return TypeAdapter(kind).validate_json(text)
