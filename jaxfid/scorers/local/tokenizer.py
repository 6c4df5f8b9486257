"""A checkpoint's tokenizer and its Jinja chat template, as transformers loads and runs them.

What they give is remembered, so that a command that scores nothing need not import transformers.
"""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

import jinja2
from jinja2 import nodes

from jaxfid.core import Message, ToolCall
from jaxfid.core.conversation import Tool
from jaxfid.core.errors import JaxfidError, first_line, listed
from jaxfid.models.checkpoint import files_in
from jaxfid.runtime.remembered import remembered
from jaxfid.scorers.plain_text import called_tool, tools_text

#: Processors keep a template in these, where `AutoTokenizer` does not look.
_PROCESSOR_FILES = ("chat_template.json", "processor_config.json", "preprocessor_config.json")
OTHER_TEMPLATE = "Give the model `template: plain`, or another chat_template.jinja."

#: Templates that read the clock get this day, so that tokens are the same tomorrow.
_TODAY = datetime(2024, 7, 26)
_DIRECTIVES = {f"%{code}": _TODAY.strftime(f"%{code}") for code in "aAbBdHIjmMpSyY"}
_DIRECTIVES |= {"%-d": "26", "%e": "26", "%-m": "7", "%F": "2024-07-26"}
#: transformers passes no functions to a template, so a macro shadows its own.
_STOPPED_CLOCK = (
    "{% macro strftime_now(form) %}{{ form"
    + "".join(f" | replace({code!r}, {text!r})" for code, text in _DIRECTIVES.items())
    + " }}{% endmacro %}{{ '' }}"
)

#: The most renderings of stand-ins that a process remembers. A log can have thousands of shapes.
_REMEMBERED_RENDERINGS = 32

_REASONING = "think|thought|reason|analysis"
#: Such as <think> and [THINK], which a slash closes.
_OPENING = rf"(?i)([<\[])([\w:]*(?:{_REASONING})\w*[>\]])"
_OPENS_REASONING = re.compile(rf"{_OPENING}\s*\Z")
_EMPTY_REASONING = re.compile(rf"{_OPENING}\s*?(\s?\1/\2\s*)\Z")
#: Such as <|begin_of_thought|>, whose end is not known.
_UNKNOWN_REASONING = re.compile(rf"(?i)<\|(?!end|no|/)\w*(?:{_REASONING})(?!\w*end)\w*\|>\s*\Z")
#: gpt-oss names a channel before each message, and its answer is in the final one.
_SPEAKER, _FINAL = "<|start|>assistant", "<|channel|>final<|message|>"
#: What some templates write between their prompt and a reply, such as ` to=user<|message|>`.
_HEADER = r"(.*<\|\w+\|>)"
#: What a model writes around its reasoning and its calls.
MODELS_TAG = re.compile(
    rf"(?i)[<\[]/?(?:[\w:]{{0,16}}(?:{_REASONING})\w{{0,8}}|tool_call|\|channel|channel\|)[>\]]"
)

#: The methods and filters by which a template looks for a text.
_SEARCHES = {"replace", "split", "rsplit", "partition", "rpartition", "find", "index", "count"}
_SEARCHES |= {"startswith", "endswith", "removeprefix", "removesuffix"}
_STRIPS = {"strip", "lstrip", "rstrip", "trim"}
#: A tag that only transformers knows.
_GENERATION = re.compile(r"{%[-+]?\s*(end)?generation\s*[-+]?%}")


@dataclass(frozen=True)
class Tokenizer:
    """What jaxfid uses of a transformers tokenizer."""

    #: A `tokenizers.Tokenizer`.
    backend: Any
    #: One template, several by name, or None.
    chat_template: Any = None
    #: Such as `bos_token`. Templates refer to them.
    special_tokens: Mapping[str, Any] = field(default_factory=dict)
    #: The text of the token that it puts before a text, if any.
    opening: str = ""
    end_tokens: tuple[int | None, ...] = ()
    splits_special_tokens: bool = False

    @classmethod
    def of(cls, tokenizer: Any) -> "Tokenizer":
        bare = tokenizer.encode("a", add_special_tokens=False)
        adds_bos = tokenizer("a")["input_ids"][:1] != bare[:1]
        return cls(
            tokenizer.backend_tokenizer,
            tokenizer.chat_template,
            tokenizer.special_tokens_map,
            (tokenizer.bos_token or "") if adds_bos else "",
            (tokenizer.eos_token_id, tokenizer.pad_token_id),
            tokenizer.split_special_tokens,
        )

    @property
    def unknown(self) -> int | None:
        """The token for text that the vocabulary cannot spell, if it has such a token."""
        return self.backend.token_to_id(getattr(self.backend.model, "unk_token", None) or "<unk>")

    @cached_property
    def controls(self) -> dict[int, Any]:
        """The added tokens that give a prompt its structure, by id."""
        source = str(self.chat_template)
        return {
            index: token
            for index, token in self.backend.get_added_tokens_decoder().items()
            if token.special
            or token.content.startswith("<|")
            or (token.content.startswith(("<", "[")) and token.content in source)
        }

    @cached_property
    def control_text(self) -> re.Pattern[str]:
        texts = sorted((token.content for token in self.controls.values()), key=len, reverse=True)
        return re.compile("|".join(map(re.escape, texts)) or "(?!)")


def read_tokenizer(folder: Path, name: str) -> Tokenizer:
    tokenizer = remembered(_read, folder, name, files=files_in(folder))
    # The one setting that a pickled backend loses.
    tokenizer.backend.encode_special_tokens = tokenizer.splits_special_tokens
    return tokenizer


def load_tokenizer(folder: Path, name: str) -> Any:
    """transformers' own object, with the chat templates that the folder holds."""
    tokenizer = remembered(_load, folder, name, files=files_in(folder))
    tokenizer.backend_tokenizer.encode_special_tokens = tokenizer.split_special_tokens
    return tokenizer


def prepared(tokenizer: Any, name: str, fix: str = "Give the one that AutoTokenizer loads.") -> Any:
    """Stops it from cutting and padding."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None or backend.get_vocab_size() <= len(backend.get_added_tokens_decoder()) + 2:
        raise JaxfidError(f"{name} has no vocabulary in a fast tokenizer. {fix}")
    backend.no_truncation()
    backend.no_padding()
    return tokenizer


def _read(folder: Path, name: str) -> Tokenizer:
    return Tokenizer.of(_load(folder, name))


def _load(folder: Path, name: str) -> Any:
    """`AutoTokenizer` imports torch wherever that is installed. What it returns does not."""
    from transformers import AutoTokenizer

    # Where mistral-common is installed, Mistral's would have no offsets and no template.
    options = {"trust_remote_code": False, "mistral_format": False}
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, **options)
        # transformers warns, and leaves this mark, where a Mistral tokenizer has the wrong regex.
        marked = getattr(tokenizer.backend_tokenizer, "fix_mistral_regex", None) is False
        if marked and tokenizer.init_kwargs.get("fix_mistral_regex") is None:
            tokenizer = AutoTokenizer.from_pretrained(folder, **options, fix_mistral_regex=True)
    except Exception as error:  # Each tokenizer format fails in its own way.
        raise JaxfidError(f"Cannot load the tokenizer of {name}: {first_line(error)}") from None
    tokenizer.chat_template = tokenizer.chat_template or _processor_template(folder)
    return prepared(tokenizer, name, f"Put its tokenizer.json in {folder}.")


def _processor_template(folder: Path) -> Any:
    for path in filter(Path.is_file, (folder / name for name in _PROCESSOR_FILES)):
        try:
            if template := json.loads(path.read_bytes()).get("chat_template"):
                return template
        except (ValueError, AttributeError):
            raise JaxfidError(f"{path} is damaged. Download it again.") from None
    return None


def mark(number: int) -> str:
    """Stands in for a message's text. Its quote shows whether a template escapes."""
    return f'\U000f0000"{number}\U000f0001'


_QUESTION = (Message("user", mark(0)),)
_CALL = ToolCall("call12345", "look_up", '{"a": 1}')
_EXCHANGE = (*_QUESTION, Message("assistant", "", (_CALL,)), Message("tool", mark(1), (), _CALL.id))
_TOOLS = (Tool("a_tool", "Does it."),)


def call_arguments(call: ToolCall) -> dict[str, Any] | str:
    """Templates take an object. What a model once wrote need not be one, and then stays text."""
    try:
        parsed = json.loads(call.arguments)
    except ValueError:
        return call.arguments
    return parsed if isinstance(parsed, dict) else call.arguments


class Block(NamedTuple):
    """A prompt ends in `empty`. With reasoning, that gives way to `opening`, it, and `closing`.

    A model that reasons by itself writes the two `tags`.
    """

    empty: str
    opening: str
    closing: str
    tags: tuple[str, str]


_CHANNELS = Block(
    _FINAL,
    "<|channel|>analysis<|message|>",
    f"<|end|>{_SPEAKER}{_FINAL}",
    ("<|channel|>", f"<|end|>{_SPEAKER}"),
)
_GEMMA = Block(
    "<|channel>thought\n<channel|>",
    "<|channel>thought\n",
    "\n<channel|>",
    ("<|channel>", "<channel|>"),
)

#: Where a prompt leaves the model: at its answer, inside its reasoning, or at its turn's start.
Ending = Literal["answer", "reasoning", "turn"]


class Places(NamedTuple):
    """What a template has a place for. The rest is written into the messages."""

    definitions: bool
    calls: bool
    results: bool


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, name: str) -> None:
        self._special_tokens, self._name = tokenizer.special_tokens, name
        self._to_remember = _REMEMBERED_RENDERINGS
        source, tool_source = (_chosen_template(tokenizer, name, use) for use in (None, "tool_use"))
        self._source, self._tool_source = _STOPPED_CLOCK + source, _STOPPED_CLOCK + tool_source
        self.triggers = _triggers(source if source == tool_source else source + tool_source)
        self._developer = "developer" if "developer" in self._source else "system"
        self.places = cache(self._places)
        self.call_format = cache(self._call_format)
        system = self._tried([Message("system", mark(0)), Message("user", mark(1))])
        self.merges_system = mark(0) not in system
        question = self._checked(_QUESTION, stand_ins=True)
        replied = self._tried([*_QUESTION, Message("assistant", mark(1))])
        #: Whether the reply has to name its channel, which is then the final one.
        self.names_channel = question.endswith(_SPEAKER) and _FINAL in source
        header = re.match(re.escape(question) + _HEADER + re.escape(mark(1)), replied)
        #: The control tokens that open a reply, where the template leaves them to the model.
        self.header = _FINAL if self.names_channel else header[1] if header else ""
        #: Whether the template opens a block of reasoning, which is then closed at once.
        self.closes_reasoning = bool(self._closing(question))
        #: The place for reasoning, where the prompt ends in one.
        self.block = _block_in(self.write(_QUESTION, stand_ins=True), source)
        #: Whether a space stands between the prompt and a reply, as in Llama 2's template.
        self.spaces_replies = replied.startswith(f"{question} {mark(1)}")

    def ending_before(self, reply: str) -> Ending:
        """A reply that brings its own reasoning or header follows no other."""
        if self.header and (called_tool(reply) or reply.startswith(self.header)):
            return "turn"
        if self.block is None:
            return "answer"
        before, opened, _ = reply.partition(self.block.tags[0])
        if opened and not before.strip():
            return "turn"
        return "reasoning" if self.block.tags[1] in before else "answer"

    def write(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] = (),
        ending: Ending = "answer",
        stand_ins: bool = False,
    ) -> str:
        """The messages, and the start of the assistant's turn. `stand_ins` hold no user's text."""
        text = self._checked(self._shown(messages, tools), tools, ending != "answer", stand_ins)
        if ending == "answer":
            return text + (self.header or (self._closing(text) if self.closes_reasoning else ""))
        if (block := self.block) is None:
            return text
        # Some templates open the reasoning themselves, and some close it too.
        if tag := _OPENS_REASONING.search(text) or _EMPTY_REASONING.search(text):
            text = text[: tag.start()]
        text = text.removesuffix(_GEMMA.empty)
        return text if ending == "turn" else text + (block.opening or f"{block.tags[0]}\n")

    def _shown(self, messages: Sequence[Message], tools: Sequence[Tool]) -> Sequence[Message]:
        """With all that the template has no place for moved into turns that it shows."""
        if uses_tools(messages, tools):
            messages = _with_tools_as_text(messages, tools, self.places(bool(tools)))
        if self.merges_system and len(messages) > 1 and self._role(messages[0]) == "system":
            system, first, *rest = messages
            return [first.with_text(f"{system.text}\n\n{first.text}"), *rest]
        return messages

    def _places(self, with_tools: bool) -> Places:
        tools = _TOOLS if with_tools else ()
        text = self._tried(_EXCHANGE, tools)
        defined = not tools or tools[0].name in self._tried(_QUESTION, tools)
        return Places(defined, _CALL.name in text, "1\U000f0001" in text)

    def _call_format(self, with_tools: bool) -> tuple[str, str]:
        """What a reply that calls a tool has before the tool's name, and after it."""
        tools = _TOOLS if with_tools else ()
        answer = [Message("assistant", mark(1)), *_QUESTION]
        called, answered = (
            self._checked(self._shown(messages, tools), tools, stand_ins=True)
            for messages in (_EXCHANGE, [*_QUESTION, *answer])
        )
        start = len(os.path.commonprefix([called, answered]))  # noqa: RUF071
        if self.header:
            start = answered.rfind(self.header, 0, answered.find(mark(1)))
        before, _, after = called[start:].partition(_CALL.name)
        return before, after[:8]

    def _closing(self, text: str) -> str:
        """The end of a block of reasoning that `text` has just opened; otherwise nothing."""
        if opened := _OPENS_REASONING.search(text):
            return f"\n{opened[1]}/{opened[2]}\n\n"
        if unknown := _UNKNOWN_REASONING.search(text):
            raise JaxfidError(
                f"The chat template of {self._name} ends in {unknown[0].strip()}, so the labels "
                f"would be read inside the model's reasoning. {OTHER_TEMPLATE}"
            )
        return ""

    def _checked(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] = (),
        thinks: bool = False,
        stand_ins: bool = False,
    ) -> str:
        text, failure = self._run(messages, tools, thinks, stand_ins)
        if failure is not None:
            roles = listed([message.role for message in messages], 8)
            raise JaxfidError(
                f"The chat template of {self._name} fails: {failure.rstrip('.!')}. "
                f"The turns were: {roles}. {OTHER_TEMPLATE}"
            )
        return text

    def _tried(self, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> str:
        return self._run(messages, tools, thinks=False, stand_ins=True)[0]

    def _run(
        self, messages: Sequence[Message], tools: Sequence[Tool], thinks: bool, stand_ins: bool
    ) -> tuple[str, str | None]:
        variables = {**self._special_tokens, "enable_thinking": thinks}
        if tools:
            variables["tools"] = [tool.as_openai() for tool in tools]
        source = self._tool_source if tools else self._source
        arguments = (source, variables, list(map(self._fields, messages)))
        if stand_ins and self._to_remember:
            self._to_remember -= 1
            return remembered(_render, *arguments)
        return _render(*arguments)

    def _fields(self, message: Message) -> dict[str, Any]:
        fields = message.as_openai()
        fields.update(role=self._role(message), content=message.text)
        for entry, call in zip(fields.get("tool_calls", ()), message.tool_calls, strict=True):
            entry["function"]["arguments"] = call_arguments(call)
        return fields

    def _role(self, message: Message) -> str:
        return self._developer if message.role == "developer" else message.role


def uses_tools(messages: Sequence[Message], tools: Sequence[Tool]) -> bool:
    return bool(tools) or any(message.tool_calls or message.role == "tool" for message in messages)


def _with_tools_as_text(
    messages: Sequence[Message], tools: Sequence[Tool], places: Places
) -> list[Message]:
    """Calls go in the assistant's text, and results and definitions in the user's."""
    shown: list[Message] = []
    names = {call.id: call.name for message in messages for call in message.tool_calls}
    after_result = False
    for message in messages:
        is_result = message.role == "tool" and not places.results
        if is_result:
            name = names.get(message.tool_call_id or "") or message.name or "a tool"
            message = Message("user", f"Result of {name}:\n{message.text}")
        elif message.tool_calls and not places.calls:
            calls = [{"name": c.name, "arguments": call_arguments(c)} for c in message.tool_calls]
            lines = [message.text, *(json.dumps(call, ensure_ascii=False) for call in calls)]
            message = replace(message, text="\n".join(filter(None, lines)), tool_calls=())
        # Strict templates take no two turns of the user's in a row.
        if (is_result or after_result) and shown and shown[-1].role == message.role == "user":
            message = message.with_text(f"{shown.pop().text}\n\n{message.text}")
        shown.append(message)
        after_result = is_result
    if not places.definitions:
        # A system turn for them would displace the template's default one.
        first = next((turn for turn, message in enumerate(shown) if message.role == "user"), 0)
        definitions = tools_text(tools, '{"name": NAME, "arguments": ARGUMENTS}')
        shown[first] = shown[first].with_text(f"{definitions}\n\n{shown[first].text}")
    return shown


def _render(
    source: str, variables: Mapping[str, Any], messages: list[dict[str, Any]]
) -> tuple[str, str | None]:
    """The text, or why there is none. A template is code, so transformers' sandbox runs it."""
    from transformers.utils.chat_template_utils import render_jinja_template

    try:
        (text,), _ = render_jinja_template(
            [messages],
            chat_template=source,
            add_generation_prompt=True,
            date_string=_TODAY.strftime("%d %b %Y"),
            **variables,
        )
    except Exception as error:  # A template can raise whatever Python can.
        return "", first_line(error)
    return text, None


def _chosen_template(tokenizer: Tokenizer, name: str, use: str | None) -> str:
    """Of several named templates, the one for this use, the default or the only one."""
    templates = tokenizer.chat_template
    if isinstance(templates, list):
        templates = {entry["name"]: entry["template"] for entry in templates}
    if not isinstance(templates, dict):
        return templates
    if use in templates:
        return templates[use]
    if "default" in templates or len(templates) == 1:
        return templates.get("default") or next(iter(templates.values()))
    raise JaxfidError(
        f"{name} has the chat templates {listed(sorted(templates))}, and none is the default. "
        "Save one as chat_template.jinja, or give the model `template: plain`."
    )


def _block_in(text: str, source: str) -> Block | None:
    if empty := _EMPTY_REASONING.search(text):
        return Block(empty[3], "", empty[3], (empty[1] + empty[2], f"{empty[1]}/{empty[2]}"))
    if block := next((block for block in (_CHANNELS, _GEMMA) if text.endswith(block.empty)), None):
        return block
    # The smaller Gemma 4 models have the channel too, and their template writes no empty one.
    return _GEMMA._replace(empty="") if _GEMMA.tags[0] in source else None


def _triggers(source: str) -> re.Pattern[str]:
    """Matches every message that holds a text that the template looks for, such as `</think>`."""
    environment = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"])
    try:
        tree = environment.parse(_GENERATION.sub("", source))
    except jinja2.TemplateError:
        return re.compile("")
    return re.compile("|".join(sorted(set(_patterns(tree)))) or "(?!)")


def _patterns(tree: nodes.Template) -> Iterator[str]:
    calls = [(call.name, call.args) for call in tree.find_all(nodes.Filter)]
    calls += [(getattr(call.node, "attr", ""), call.args) for call in tree.find_all(nodes.Call)]
    for name, arguments in calls:
        for text in _texts(*arguments[:1]):
            if name in _SEARCHES:
                yield re.escape(text)
            elif name in _STRIPS:
                yield rf"\A[{re.escape(text)}]|[{re.escape(text)}]\Z"
    for test in tree.find_all(nodes.Compare):
        if test.ops[0].op in ("in", "notin"):
            yield from map(re.escape, _texts(test.expr))
    # A text that is kept in a variable may be searched for later.
    for assignment in tree.find_all(nodes.Assign):
        yield from (re.escape(text) for text in _texts(assignment.node) if text.strip())


def _texts(*expressions: nodes.Node) -> Iterator[str]:
    for expression in expressions:
        match expression:
            case nodes.Const(value=str(text)) if text:
                yield text
            case nodes.Tuple(items=items):
                yield from _texts(*items)
