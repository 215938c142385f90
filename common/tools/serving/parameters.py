"""A service's fields as HTTP parameters: reading them from a request, and describing them."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from fastapi import HTTPException, Request
from pydantic import TypeAdapter, ValidationError
from starlette.datastructures import UploadFile

from common.core.errors import first_few
from common.data.files.listing import File
from common.data.service import Field, Service, Uploads

LONGEST_NAME = 255
MAX_TEXTS = 256
SCALARS: dict[str, TypeAdapter[Any]] = {"number": TypeAdapter(float), "switch": TypeAdapter(bool)}
REPEATED = {"files": {"type": "string", "format": "binary"}, "text": {"type": "string"}}
ERRORS = {
    400: "Nothing could be answered, and `detail` says why",
    401: "The token is missing or wrong",
    408: "The upload has stalled",
    413: "The upload is too large",
    422: "A parameter is missing, unknown or of the wrong kind",
    503: "Too many requests are waiting",
}


async def read_uploads(request: Request, fields: Sequence[Field], is_for_page: bool) -> Uploads:
    """Read the form and the query. A parameter that is not known is refused."""
    known = {field.name: field for field in fields}
    values: dict[str, Any] = {}
    async with request.form() as form:
        for name, given in (*request.query_params.multi_items(), *form.multi_items()):
            if name not in known:
                raise HTTPException(
                    422, f"This model has no parameter {name}, only {first_few(list(known), 10)}."
                )
            if isinstance(given, str) and not given.strip():  # a field that a form left empty
                continue
            value = await _value(known[name], given)
            if known[name].kind in REPEATED:
                values.setdefault(name, []).append(value)
            else:
                values[name] = value
    if not values.keys() & {"file", "text"}:
        raise HTTPException(422, f"Give a `file`{' or a `text`' * ('text' in known)}.")
    if len(values.get("text", ())) > MAX_TEXTS:
        raise HTTPException(422, f"Give up to {MAX_TEXTS} texts at a time.")
    return Uploads(values, is_for_page)


async def _value(field: Field, given: UploadFile | str) -> Any:
    if isinstance(given, UploadFile) != (field.kind == "files"):
        wanted = "a file" if field.kind == "files" else f"a {field.kind}, and no file"
        raise HTTPException(422, f"`{field.name}` must be {wanted}.")
    if isinstance(given, UploadFile):
        name = (given.filename or "upload")[-LONGEST_NAME:]
        return File(name, name, "", partial(bytes, await given.read()))
    try:
        return SCALARS[field.kind].validate_python(given) if field.kind in SCALARS else given
    except ValidationError:
        wanted = "a number" if field.kind == "number" else "true or false"
        raise HTTPException(422, f"`{field.name}` must be {wanted}.") from None


def operation_of(service: Service) -> dict[str, Any]:
    """Describe `/predict` in OpenAPI: this model's own parameters, answers and errors."""
    repeated = {
        field.name: {"type": "array", "items": REPEATED[field.kind], "description": field.title}
        for field in service.fields
        if field.kind in REPEATED
    }
    form = {"type": "object", "properties": repeated}
    keys = {
        "name": "The file, row or text",
        **service.answer_fields,
        "error": "Why this one has no answer. It then has no other key but `name`",
    }
    answer = {"type": "object", "properties": {k: {"description": v} for k, v in keys.items()}}
    error = {"type": "object", "properties": {"detail": {"type": "string"}}}

    def response(description: str, schema: dict[str, Any]) -> dict[str, Any]:
        return {"description": description, "content": {"application/json": {"schema": schema}}}

    return {
        "parameters": [
            {
                "name": field.name,
                "in": "query",
                "description": field.title,
                "schema": SCALARS[field.kind].json_schema(),
            }
            for field in service.fields
            if field.kind in SCALARS
        ],
        "requestBody": {"required": True, "content": {"multipart/form-data": {"schema": form}}},
        "responses": {
            "200": response("An object for each example", {"type": "array", "items": answer}),
            **{str(status): response(meaning, error) for status, meaning in ERRORS.items()},
        },
    }
