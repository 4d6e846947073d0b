"""Answers that must be JSON or tool calls: their grammar, and llguidance as the engine's Constraint."""

import json
import re
import threading
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import llguidance
import numpy as np
from numpy.typing import NDArray

from colibrid.engine.tokenizer import Tokenizer
from colibrid.families.calls import Schema, Tool, json_rule
from colibrid.families.syntax import ChatSyntax, Stage
from colibrid.serve.http.problem import Problem

_ANY = "/(?s:.*)/"


@dataclass(frozen=True, kw_only=True)
class Shape:
    """What a reply may be, after any reasoning."""

    schema: Schema | None = None  # of the answer; None allows any text
    tools: Sequence[Tool] = ()
    must_call: bool = False
    single_call: bool = False

    def __post_init__(self) -> None:
        if self.must_call and not self.tools:
            raise Problem("tool_choice asks for a call, but there are no tools", param="tool_choice")

    @property
    def enforced(self) -> bool:
        # Calls that nobody asked to be exact are left alone: a grammar would impose its order on their arguments.
        return self.schema is not None or self.must_call or any(tool.strict for tool in self.tools)


def reply_grammar(shape: Shape, syntax: ChatSyntax, stage: Stage) -> str:
    """The grammar in llguidance's Lark dialect."""
    rules, bodies = [r"GAP: /\n{1,2}/"], []
    gap = "GAP? " if stage is not Stage.ANSWER else ""
    calls = syntax.calls if shape.tools else None
    if calls:
        opener = "(" + " | ".join(map(json.dumps, calls.openers)) + ")"
        more = f" (GAP? {opener} call)*" if calls.closer and not shape.single_call else ""
        tools = [tool if tool.strict else replace(tool, parameters=_loosened(tool.parameters)) for tool in shape.tools]
        rules += [f"calls: call{more}", calls.grammar(tools, single=shape.single_call)]
    if shape.must_call or shape.schema is not None:
        if calls:
            bodies.append(f"{gap}{opener} calls")
        if shape.schema is not None and not shape.must_call:
            bodies.append(gap + json_rule(shape.schema, strict=True))
    else:
        # Free text must not swallow the tag that opens the reasoning.
        unopened = f" & ~/{_opening(syntax)}(?s:.*)/" if stage is Stage.UNDECIDED else ""
        rules += [f"TEXT: {_ANY}{unopened}", f"lead[lazy]: (TEXT {opener}){unopened}"]
        bodies += ["TEXT", "lead calls"]
    rules.append("body: " + " | ".join(bodies))

    thought = f"thought[lazy]: {_ANY} {json.dumps(syntax.think_close)}"
    if stage is Stage.REASONING:
        rules += ["start: thought body", thought]
    elif stage is Stage.UNDECIDED:
        rules += [f"start: (/{_opening(syntax)}/ thought)? body", thought]
    else:
        rules.append("start: body")
    return "\n".join(rules)


def _loosened(node: Any) -> Any:
    """A schema less the regexes that llguidance lacks, which even its lenient mode refuses."""
    if isinstance(node, list):
        return [_loosened(item) for item in node]
    if not isinstance(node, dict):
        return node
    skipped = []
    if isinstance(pattern := node.get("pattern"), str) and not _compiles(pattern):
        skipped += ["pattern"]
    if isinstance(patterns := node.get("patternProperties"), dict) and not all(map(_compiles, patterns)):
        skipped += ["patternProperties", "additionalProperties"]  # alone, the second would forbid those properties
    return {key: _loosened(value) for key, value in node.items() if key not in skipped}


def _compiles(pattern: str) -> bool:
    rule = json_rule({"type": "string", "pattern": pattern}, strict=False)
    return not llguidance.LLMatcher.validate_grammar(f"start: {rule}")


def _opening(syntax: ChatSyntax) -> str:
    return r"\n?" + re.escape(syntax.think_open).replace("/", r"\/")


class GrammarConstraint:
    def __init__(self, matcher: llguidance.LLMatcher) -> None:
        self._matcher = matcher

    def mask(self, logits: NDArray[np.float32]) -> None:
        allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)
        self._check()
        logits[allowed == 0] = -np.inf

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise ValueError(f"the schema cannot be enforced: {_cause(self._matcher.get_error())}")


class GrammarCompiler:
    """Its index of the vocabulary is large, so it is built for the first request that needs it."""

    def __init__(self, tokenizer: Tokenizer, syntax: ChatSyntax, vocab_size: int, eos_ids: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._tags = syntax.tags
        self._vocab_size = vocab_size
        self._eos_ids = sorted(eos_ids)
        self._index: llguidance.LLTokenizer | None = None
        self._building = threading.Lock()

    def compile(self, grammar: str) -> GrammarConstraint:
        with self._building:
            if self._index is None:
                self._index = self._build_index()
        limits = llguidance.LLParserLimits(verbose_errors=False)
        matcher = llguidance.LLMatcher(self._index, grammar, log_level=0, limits=limits)
        if matcher.is_error():
            raise Problem(f"the schema cannot be enforced: {_cause(matcher.get_error())}", code="invalid_schema")
        return GrammarConstraint(matcher)

    def _build_index(self) -> llguidance.LLTokenizer:
        if not self._eos_ids:
            raise Problem("this model has no end-of-sequence token, so a schema cannot be enforced")
        vocabulary = _Vocabulary(self._tokenizer, self._tags, self._vocab_size, self._eos_ids)
        return llguidance.LLTokenizer(llguidance.TokenizerWrapper(vocabulary), eos_token=self._eos_ids)


class _Vocabulary:
    """What llguidance asks of a tokenizer. The syntax's tags count as text, so that grammars can spell them out."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, tags: Collection[str], size: int, eos_ids: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        controls = {token for token, text in tokenizer.special_tokens.items() if text not in tags and token < size}
        self._controls = controls.union(eos_ids)
        self.eos_token_id = eos_ids[0]
        self.special_token_ids = sorted(self._controls)
        self.tokens = [tokenizer.token_bytes(token) for token in range(size)]

    def __call__(self, text: str) -> list[int]:
        """Spells text that the grammar forces. A schema is a user's text, so it makes no control token."""
        ids = self._tokenizer.encode(text)
        return ids if self._controls.isdisjoint(ids) else self._tokenizer.encode_pieces(list(text))


def _cause(error: str) -> str:
    """On one line, without the listing of the grammar or the parser's state that llguidance appends."""
    message = re.split(r"\n(?: *\d+ \||<)", error, maxsplit=1)[0]
    return " ".join(line.strip() for line in message.splitlines() if line.strip(" ^"))
