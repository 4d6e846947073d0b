"""How a family marks reasoning and tool calls in its replies, and a stream parser that takes a reply apart."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from colibrid.families.calls import CallFormat, JsonList, TaggedJson, TaggedPairs, Tool, ToolCall, typed_call

EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class Reasoning:
    text: str


Part = Text | Reasoning | ToolCall


class Stage(Enum):
    UNDECIDED = auto()  # the model may yet open its reasoning
    REASONING = auto()
    GAP = auto()  # whitespace after reasoning or a call, which belongs to no part
    ANSWER = auto()
    CALL = auto()


@dataclass(frozen=True)
class ChatSyntax:
    think_open: str = ""  # empty if the family does not reason
    think_close: str = ""
    calls: CallFormat | None = None
    efforts: tuple[str, ...] = ()  # those of EFFORTS that the template tells apart as `reasoning_effort`, in order

    @property
    def tags(self) -> tuple[str, ...]:
        thinking = (self.think_open, self.think_close) if self.think_open else ()
        return thinking + (self.calls.tags if self.calls else ())

    def nearest_effort(self, wanted: str) -> str:
        enough = EFFORTS[EFFORTS.index(wanted) :]
        return next((effort for effort in self.efforts if effort in enough), self.efforts[-1])

    def stage_after(self, prompt: str) -> Stage:
        """Where a reply begins. Templates may open the reasoning for the model, or close it."""
        if not self.think_open:
            return Stage.ANSWER
        if prompt.rstrip().endswith(self.think_open):
            return Stage.REASONING
        return Stage.GAP if prompt.rstrip().endswith(self.think_close) else Stage.UNDECIDED


PLAIN = ChatSyntax()
GRANITE = ChatSyntax(calls=JsonList())
QWEN = ChatSyntax("<think>", "</think>", TaggedJson())
GLM = ChatSyntax("<think>", "</think>", TaggedPairs(), efforts=("high", "max"))


class ReplyParser:
    """Text goes in and parts come out; joined up, they are the same wherever the text was cut.

    Calls are looked for only if there are tools. One that is malformed or unfinished comes out as text.
    """

    def __init__(self, syntax: ChatSyntax, stage: Stage, tools: Sequence[Tool] = ()) -> None:
        self._syntax = syntax
        self._calls = syntax.calls if tools else None
        self._tools = tools
        self._stage = stage
        self._held = ""
        self._has_reasoned = False
        self._before_call = ""  # the opener and the whitespace before it, should the call turn out to be text
        self._searched = 0  # no closer before this offset ends the call

    def feed(self, text: str, *, final: bool = False) -> list[Part]:
        self._held += text
        parts: list[Part] = []
        while True:
            stage = self._stage
            parts += self._advance(final)
            if self._stage is stage:
                return [part for part in parts if isinstance(part, ToolCall) or part.text]

    def _advance(self, final: bool) -> Iterator[Part]:
        match self._stage:
            case Stage.UNDECIDED:
                self._held = self._held.lstrip()
                if self._held.startswith(self._syntax.think_open):
                    self._held, self._stage = self._held.removeprefix(self._syntax.think_open), Stage.REASONING
                elif final or not self._syntax.think_open.startswith(self._held):
                    self._stage = Stage.ANSWER
            case Stage.REASONING:
                if not self._has_reasoned:
                    self._held = self._held.lstrip()
                thought, closing = self._take_until([self._syntax.think_close], final)
                self._has_reasoned |= bool(thought)
                self._stage = Stage.GAP if closing else Stage.REASONING
                yield Reasoning(thought)
            case Stage.GAP:
                self._held = self._held.lstrip()
                self._stage = Stage.ANSWER if self._held else Stage.GAP
            case Stage.ANSWER if self._calls:
                answer, self._before_call = self._take_until(self._calls.openers, final)
                self._stage, self._searched = Stage.CALL if self._before_call else Stage.ANSWER, 0
                yield Text(answer)
            case Stage.CALL if self._calls:
                yield from self._take_calls(self._calls, final)
            case _:
                answer, self._held = self._held, ""
                yield Text(answer)

    def _take_until(self, tags: Sequence[str], final: bool) -> tuple[str, str]:
        """The text that surely precedes the first of `tags`; and, once one has come, it and the space before it."""
        before, tag, after = min((self._held.partition(tag) for tag in tags), key=lambda cut: len(cut[0]))
        if tag:
            text, self._held = before.rstrip(), after
            return text, before[len(text) :] + tag
        started = max(started_length(before, tag) for tag in tags)
        text = before if final else before[: len(before) - started].rstrip()
        self._held = before[len(text) :]
        return text, ""

    def _take_calls(self, spelling: CallFormat, final: bool) -> Iterator[Part]:
        for end in self._possible_ends(spelling.closer, final):
            try:
                calls = spelling.parse(self._held[:end])
            except ValueError:
                continue  # the closer may be part of an argument
            self._held, self._stage = self._held[end + len(spelling.closer) :], Stage.GAP
            yield from (typed_call(call, self._tools) for call in calls)
            return
        if final:
            yield Text(self._before_call + self._held)
            self._held, self._stage = "", Stage.GAP

    def _possible_ends(self, closer: str, final: bool) -> Iterator[int]:
        while closer and (end := self._held.find(closer, self._searched)) >= 0:
            self._searched = end + 1
            yield end
        if final and not closer:
            yield len(self._held)


def started_length(text: str, tag: str) -> int:
    """The length of the longest end of `text` that more text could turn into `tag`."""
    return next((n for n in range(min(len(text), len(tag) - 1), 0, -1) if text.endswith(tag[:n])), 0)
