"""Conversion of an elicitation request to a question, and of the answer to its response."""

from typing import Any

import msgspec
from mcp import types
from mcp.shared.exceptions import MCPError
from pydantic import ValidationError

from loopwright.errors import ConfigError, ToolError
from loopwright.extensions.mcp.config import ServerConfig
from loopwright.messages import clean
from loopwright.models.transport.decoding import exceeds_max_depth
from loopwright.tools.json_schema import compile_schema

_MAX_REQUEST_BYTES = 100_000
_BOOLEANS = {"yes": True, "y": True, "true": True, "no": False, "n": False, "false": False}

type JSONObject = dict[str, Any]


def convert_params(config: ServerConfig, params: types.ElicitRequestParams) -> JSONObject:
    """Return what is journaled of `params`, without the secrets of `config`.

    Raises ValueError if they cannot be shown or answered.
    """

    def redact_value(value: Any) -> Any:
        if isinstance(value, dict):
            return {redact_value(key): redact_value(item) for key, item in value.items()}
        if isinstance(value, list):
            return [redact_value(item) for item in value]
        return config.redact_secrets(clean(value)) if isinstance(value, str) else value

    request = params.model_dump(by_alias=True, include={"message", "requested_schema", "url"})
    _check_request(request)
    redacted_request: JSONObject = redact_value(request)
    return redacted_request


def list_required_urls(error: BaseException) -> list[types.ElicitRequestURLParams]:
    """Return the URL requests in `error`, if it is a valid "URL elicitation required" error."""
    if not (isinstance(error, MCPError) and error.code == types.URL_ELICITATION_REQUIRED):
        return []
    try:
        return types.ElicitationRequiredErrorData.model_validate(error.data).elicitations
    except ValidationError:
        return []


def _check_request(request: JSONObject) -> None:
    """Raise ValueError if the params in `request` cannot be shown or answered."""
    if exceeds_max_depth(request) or len(msgspec.json.encode(request)) > _MAX_REQUEST_BYTES:
        raise ValueError(f"it exceeds {_MAX_REQUEST_BYTES:,} bytes or is nested too deeply")
    if "url" in request:
        if not request["url"].lower().startswith(("https://", "http://")):
            raise ValueError("its url must start with https:// or http://")
        return
    fields = request["requestedSchema"].get("properties", {})
    if not (isinstance(fields, dict) and all(isinstance(item, dict) for item in fields.values())):
        raise ValueError("each property of its requestedSchema must be an object")
    try:
        compile_schema(request["requestedSchema"], "requestedSchema")
    except ConfigError as error:
        raise ValueError(str(error).rstrip(".")) from None


def build_question(server_name: str, request: JSONObject) -> JSONObject:
    """Return the pending arguments for `request`. `question` alone suffices to answer it."""
    lines = [f"The MCP server {server_name} asks: {request['message']}"]
    fields, details = _get_fields(request), dict[str, Any]()
    if "url" in request:
        lines.append(f"Open this URL if you trust it, and then answer yes: {request['url']}")
        details["url"] = request["url"]
    elif fields:
        details["schema"] = schema = request["requestedSchema"]
        if len(fields) > 1:
            lines.append("Answer with a JSON object that has these fields:")
        required_names = schema.get("required", ())
        lines += [_describe_field(name, fields[name], name in required_names) for name in fields]
    if len(fields) <= 1:
        field = next(iter(fields.values()), {"type": "boolean"})
        if choices := ["yes", "no"] if field.get("type") == "boolean" else _list_options(field):
            details["choices"] = choices
    return {"question": "\n".join(lines), "server": server_name, **details}


def build_response(request: JSONObject, answer: str | None) -> JSONObject:
    """Return the response to `request` for `answer`, or raise ValueError if that is invalid."""
    if answer is None:
        return {"action": "decline"}
    fields, data = _get_fields(request), _parse_json(answer)
    if not fields:
        is_accepted = True if data == {} else _BOOLEANS.get(answer.strip().lower())
        if is_accepted is None:
            raise ValueError("The answer must be yes or no.")
        content: JSONObject = {"content": {}} if is_accepted and "url" not in request else {}
        return {"action": "accept" if is_accepted else "decline", **content}
    if len(fields) == 1 and not (isinstance(data, dict) and data.keys() <= fields.keys()):
        [(name, field)] = fields.items()
        data = {name: _parse_value(field, answer)}
    if not isinstance(data, dict):
        raise ValueError(f"The answer must be a JSON object with the fields {', '.join(fields)}.")
    if unknown_names := data.keys() - fields.keys():
        raise ValueError(f"There is no field {min(unknown_names)!r:.80}, only {', '.join(fields)}.")
    defaults = {name: field.get("default") for name, field in fields.items()}
    content = {name: value for name, value in (defaults | data).items() if value is not None}
    _, validate = compile_schema(request["requestedSchema"], "requestedSchema")
    try:
        types.ElicitResult(action="accept", content=validate(content))
    except ToolError as error:
        raise ValueError(str(error).removeprefix("- ").replace("\n- ", "; ")) from None
    except ValidationError:
        raise ValueError("Each field must be a scalar or a list of strings.") from None
    return {"action": "accept", "content": content}


def _get_fields(request: JSONObject) -> dict[str, JSONObject]:
    return {} if "url" in request else request["requestedSchema"].get("properties", {})


def _list_options(field: JSONObject) -> list[str]:
    options = field.get("oneOf") or field.get("anyOf") or ()
    constants = [item["const"] for item in options if isinstance(item, dict) and "const" in item]
    return [str(value) for value in field.get("enum") or constants]


def _describe_field(name: str, field: JSONObject, is_required: bool) -> str:
    items = field.get("items")
    traits = [str(field.get("type", "string"))]
    if options := _list_options(items if isinstance(items, dict) else field):
        traits.append(" | ".join(options))
    if field.get("default") is not None:
        traits.append(f"default {msgspec.json.encode(field['default']).decode()}")
    elif not is_required:
        traits.append("optional")
    description = f": {field['description']}" if field.get("description") else ""
    return f"- {name} ({', '.join(traits)}){description}"


def _parse_value(field: JSONObject, text: str) -> Any:
    match field.get("type"):
        case "boolean":
            return _BOOLEANS.get(text.strip().lower(), text)
        case "integer" | "number":
            return _parse_json(text)
        case "array":
            data = _parse_json(text)
            return data if isinstance(data, list) else [item.strip() for item in text.split(",")]
    return text


def _parse_json(text: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except ValueError, msgspec.DecodeError, RecursionError:
        return text
