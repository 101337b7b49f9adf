"""The pieces that routes describe themselves with, in OpenAPI 3.1."""

from typing import Any

from gpucast_data.schema.json_schema import Schema


def operation(
    operation_id: str,
    summary: str,
    answer: Schema,
    body: Schema | None = None,
    status: int = 200,
    media_type: str = "application/json",
) -> Schema:
    """A GET, or with a ``body`` a POST. The document adds the errors and the token that it needs."""
    described = {
        "operationId": operation_id,
        "summary": summary,
        "responses": {str(status): content(summary, answer, media_type)},
    }
    if body is None:
        return {"get": described}
    return {"post": described | {"requestBody": content("UTF-8 JSON", body) | {"required": True}}}


def content(description: str, schema: Schema, media_type: str = "application/json") -> Schema:
    return {"description": description, "content": {media_type: {"schema": schema}}}


def named(name: str) -> Schema:
    return {"$ref": f"#/components/schemas/{name}"}


def record(**properties: Schema) -> Schema:
    return {"type": "object", "properties": properties, "required": list(properties)}


def array(items: Schema, **more: Any) -> Schema:
    return {"type": "array", "items": items, **more}
