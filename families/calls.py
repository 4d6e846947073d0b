"""The ways in which models spell a tool call: how to read one, and a grammar that admits only valid ones."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import msgspec

Schema = Mapping[str, Any]
Message = Mapping[str, Any]

_JSON_TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: Schema
    strict: bool = False  # its calls must match the schema exactly


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]


class CallFormat(Protocol):
    openers: tuple[str, ...]  # any of them starts a call
    closer: str  # empty if the calls run to the end of the reply
    tags: tuple[str, ...]  # every marker of the format, those around a tool's result included

    def parse(self, body: str) -> list[ToolCall]:
        """Read what stands between an opener and the closer, or raise ValueError."""

    def grammar(self, tools: Sequence[Tool], *, single: bool) -> str:
        """Rules in llguidance's Lark dialect. `call` matches what follows an opener, the closer included.

        `single` matters to a format that can put several calls after one opener.
        """

    def replay(self, message: Message) -> Message:
        """An earlier message, in a form whose `tool_calls` the model's template will show."""


class JsonList:
    """`<|tool_call|>[{"name": ..., "arguments": {...}}, ...]`"""

    # Granite 3.1's system prompt asks for the first, but the model writes the second, as plain text.
    openers: tuple[str, ...] = ("<|tool_call|>", "<tool_call>")
    closer = ""
    tags = openers

    def parse(self, body: str) -> list[ToolCall]:
        calls = _decode(_without_surplus_closers(body))
        return [_json_call(call) for call in (calls if isinstance(calls, list) and calls else [calls])]

    def grammar(self, tools: Sequence[Tool], *, single: bool) -> str:
        more = "" if single else '(", " object)*'
        return f'call: "[" object {more} "]"\n' + _json_call_rule(tools)

    def replay(self, message: Message) -> Message:
        if not message.get("tool_calls"):
            return message
        functions = [call.get("function", call) for call in message["tool_calls"]]
        calls = [{"name": function["name"], "arguments": function["arguments"]} for function in functions]
        spelt = self.openers[0] + json.dumps(calls, ensure_ascii=False)
        return {"role": message["role"], "content": (message.get("content") or "") + spelt}


class TaggedJson:
    """`<tool_call>{"name": ..., "arguments": {...}}</tool_call>`"""

    openers: tuple[str, ...] = ("<tool_call>",)
    closer = "</tool_call>"
    tags: tuple[str, ...] = (*openers, closer, "<tool_response>", "</tool_response>")

    def parse(self, body: str) -> list[ToolCall]:
        return [_json_call(_decode(body))]

    def grammar(self, tools: Sequence[Tool], *, single: bool) -> str:
        return 'call: "\\n" object "\\n</tool_call>"\n' + _json_call_rule(tools)

    def replay(self, message: Message) -> Message:
        return message


class TaggedPairs:
    """`<tool_call>NAME<arg_key>K</arg_key><arg_value>V</arg_value></tool_call>`; V is bare for strings, else JSON."""

    openers: tuple[str, ...] = ("<tool_call>",)
    closer = "</tool_call>"
    tags: tuple[str, ...] = (*TaggedJson.tags, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")

    _PAIR = re.compile(r"(?>(.*?)</arg_key>\s*<arg_value>)(.*?)</arg_value>\s*(<arg_key>|\Z)", re.DOTALL)

    def parse(self, body: str) -> list[ToolCall]:
        name, more, pairs = body.partition("<arg_key>")
        if len(name.split()) != 1:
            raise ValueError("a call starts with the name of a tool")
        arguments: dict[str, Any] = {}
        position = 0
        while more:
            if not (pair := self._PAIR.match(pairs, position)):
                raise ValueError("an argument is unfinished")
            arguments[pair[1].strip()] = BareText(pair[2])
            position, more = pair.end(), pair[3]
        return [ToolCall(name.strip(), arguments)]

    def grammar(self, tools: Sequence[Tool], *, single: bool) -> str:
        choices = " | ".join(" ".join([json.dumps(tool.name), *self._pair_rules(tool)]) for tool in tools)
        return f'call: ({choices}) "\\n"? "</tool_call>"\nbare[lazy]: /(?s:.*)/ "</arg_value>"'

    def replay(self, message: Message) -> Message:
        return message

    def _pair_rules(self, tool: Tool) -> Iterator[str]:
        definitions = {key: tool.parameters[key] for key in ("$defs", "definitions") if key in tool.parameters}
        required = tool.parameters.get("required")
        for key, schema in _properties(tool).items():
            options = list(_alternatives(schema, tool.parameters))
            words = [word for option in options for word in _listed_values(option)]
            if options and all(map(_listed_values, options)):
                spelt = [word if isinstance(word, str) else json.dumps(word) for word in words]
                value = "(" + " | ".join(json.dumps(word + "</arg_value>", ensure_ascii=False) for word in spelt) + ")"
            elif not (types := _types(schema, tool.parameters)) or "string" in types:
                value = "bare"
            else:
                value = json_rule({**definitions, **schema}, strict=tool.strict) + ' "</arg_value>"'
            label = json.dumps(f"<arg_key>{key}</arg_key>", ensure_ascii=False)
            optional = "" if isinstance(required, list) and key in required else "?"
            yield f'("\\n"? {label} "\\n"? "<arg_value>" {value}){optional}'


class BareText(str):
    """An argument written without quotes, which is a string or JSON according to the tool's schema."""


def typed_call(call: ToolCall, tools: Sequence[Tool]) -> ToolCall:
    """The call with each argument in the type that its tool asks for, where the model's spelling allows."""
    tool = next((tool for tool in tools if tool.name == call.name), Tool(call.name, {}))
    schemas = _properties(tool)
    arguments = {key: _typed(value, _types(schemas.get(key), tool.parameters)) for key, value in call.arguments.items()}
    return ToolCall(call.name, arguments)


def json_rule(schema: Schema, *, strict: bool) -> str:
    """A Lark expression for JSON that matches `schema`. Unless strict, keywords that llguidance lacks are skipped."""
    # Free whitespace would let a model pad its answer for ever.
    style = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
    options = style | {"lenient": not strict, "coerce_one_of": not strict}
    return "%json " + json.dumps({**schema, "x-guidance": options})


def _decode(text: str) -> Any:
    try:
        return msgspec.json.decode(text.encode())
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(str(error)) from error


def _without_surplus_closers(text: str) -> str:
    """Granite often closes a call once too often. Brackets inside a call are left as they are."""
    expected: list[str] = []

    def kept(match: re.Match[str]) -> str:
        token = match[0]
        if token in ("[", "{"):
            expected.append("]" if token == "[" else "}")
        elif expected[-1:] == [token]:
            expected.pop()
        elif token in ("]", "}") and expected in ([], ["]"]):
            return ""
        return token

    return re.sub(r'"(?:[^"\\]|\\.)*+"?|[\[\]{}]', kept, text)


def _json_call(call: object) -> ToolCall:
    if not (isinstance(call, dict) and isinstance(call.get("name"), str)):
        raise ValueError("a call is an object with a name")
    arguments = call.get("arguments") or call.get("parameters") or {}
    if isinstance(arguments, str):
        arguments = _decode(arguments)
    if not isinstance(arguments, dict):
        raise ValueError("a call's arguments are an object")
    return ToolCall(call["name"], arguments)


def _json_call_rule(tools: Sequence[Tool]) -> str:
    def choice(tool: Tool) -> str:
        head = json.dumps(f'{{"name": {json.dumps(tool.name)}, "arguments": ')
        return f'{head} {json_rule({"type": "object", **tool.parameters}, strict=tool.strict)} "}}"'

    return "object: " + " | ".join(map(choice, tools))


def _typed(value: Any, types: set[str]) -> Any:
    if not isinstance(value, str):
        wants_text = types == {"string"} and isinstance(value, int | float)
        return json.dumps(value) if wants_text else value
    bare = isinstance(value, BareText)
    if not bare and (not types or "string" in types):
        return value
    try:
        decoded = _decode(value)
    except ValueError:
        return str(value)
    kind = _JSON_TYPES[type(decoded)]
    fits = not types or kind in types or (kind == "integer" and "number" in types)
    return decoded if fits and kind != "string" else str(value)


def _properties(tool: Tool) -> Schema:
    properties = tool.parameters.get("properties")
    return properties if isinstance(properties, dict) else {}


def _alternatives(schema: object, root: Schema) -> Iterator[Schema]:
    """The plain schemas behind unions and local references."""
    pending, followed = [schema], set()
    while pending:
        if not isinstance(node := pending.pop(), dict):
            continue
        branches = node.get("anyOf") or node.get("oneOf") or node.get("allOf")
        if isinstance(branches, list):
            pending += branches
        elif not isinstance(reference := node.get("$ref"), str):
            yield node
        elif reference not in followed:
            followed.add(reference)
            target: object = root
            for step in reference.split("/")[1:]:
                target = target.get(step) if isinstance(target, dict) else None
            pending.append(target)


def _listed_values(schema: Schema) -> list[Any]:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else []


def _types(schema: object, root: Schema) -> set[str]:
    """The JSON types that `schema` allows; empty if it does not say."""
    types: set[str] = set()
    for option in _alternatives(schema, root):
        named = option.get("type")
        types.update(name for name in (named if isinstance(named, list) else [named]) if isinstance(name, str))
        types.update(_JSON_TYPES[type(value)] for value in _listed_values(option))
    return types
