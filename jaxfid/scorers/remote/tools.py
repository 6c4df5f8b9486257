"""The tools that a model is offered. They are given in OpenAI's format, for every provider."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxfid.config.api import ApiSettings
from jaxfid.core.errors import JaxfidError, unknown
from jaxfid.scorers.remote.wire import Json, dig

_MODES = ("auto", "required", "none")


@dataclass(frozen=True)
class Tools:
    #: Each has a `name`, and may have a `description` and `parameters`.
    functions: list[Json]
    #: One of `_MODES`. None leaves it to the service.
    mode: str | None = None
    #: The one function that must be called.
    forced: str | None = None


def tools_of(api: ApiSettings) -> Tools | None:
    if not api.tools:
        return None
    given = _read(api.tools) if isinstance(api.tools, str) else api.tools
    listed = given if isinstance(given, list) else dig(given, "tools") or [given]
    functions = [_function(tool) for tool in listed]
    names = [function["name"] for function in functions]
    if api.tool_choice in names:
        return Tools(functions, "required", api.tool_choice)
    if api.tool_choice not in (None, *_MODES):
        raise unknown("api.tool_choice", api.tool_choice, [*_MODES, *names])
    return Tools(functions, api.tool_choice)


def _read(path: str) -> Any:
    try:
        return json.loads(Path(path).expanduser().read_bytes())
    except (OSError, ValueError) as error:
        raise JaxfidError(f"api.tools={path} must name a JSON file of tools: {error}.") from None


def _function(tool: Any) -> Json:
    function = dig(tool, "function") or tool
    if not isinstance(dig(function, "name"), str) or "input_schema" in function:
        raise JaxfidError(
            "Each of api.tools must be in OpenAI's format, {type: function, function: {name: ..., "
            f"parameters: ...}}}}, for every provider. One is {str(tool)[:100]}."
        )
    return {key: value for key, value in function.items() if key != "type"}
