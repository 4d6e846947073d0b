"""`colibrid ask`: one question to a running daemon."""

import os
import sys
from typing import Annotated

import typer

from colibrid.cli import streaming
from colibrid.cli.connection import SocketOption, TimeoutOption, client_exits
from colibrid.serve.client import Prompt, RequestFailed

MAX_PROMPT_BYTES = 16 * 2**20  # the protocol's limit


def ask(
    words: Annotated[list[str] | None, typer.Argument(metavar="[PROMPT]", help="Piped input goes before it.")] = None,
    socket: SocketOption = None,
    system: streaming.System = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text as it is, with no chat template.")] = False,
    max_tokens: streaming.MaxTokens = streaming.MAX_TOKENS,
    temperature: streaming.Temperature = streaming.TEMPERATURE,
    top_p: streaming.TopP = streaming.TOP_P,
    top_k: streaming.TopK = None,
    min_p: streaming.MinP = None,
    seed: streaming.Seed = None,
    stat: streaming.Stat = False,
    verbatim: Annotated[
        bool, typer.Option("--verbatim", help="Write the model's exact bytes, control characters included.")
    ] = False,
    no_stdin: Annotated[bool, typer.Option("--no-stdin", help="Leave stdin unread, as a shell loop needs.")] = False,
    timeout: TimeoutOption = None,
) -> None:
    """Ask a running daemon one question. Only the answer goes to stdout."""
    if raw and system is not None:
        raise typer.BadParameter("a raw prompt has no system message", param_hint="--system")
    generation = streaming.Generation(max_tokens, temperature, top_p, top_k, min_p, seed)
    with client_exits():
        question = streaming.require_text("the prompt", os.fsencode(" ".join(words or ())))
        text = "\n\n".join(filter(None, ["" if no_stdin else _piped_text(), question]))
        if not (text if raw else text.strip()):
            raise RequestFailed("EMPTY_PROMPT", "give a prompt as an argument or on stdin")
        prompt: Prompt = text if raw else [*streaming.opening(system), {"role": "user", "content": text}]
        done = streaming.stream_answer(socket, timeout, prompt, generation, streaming.AnswerWriter(verbatim))
        streaming.report_end(done, stat)


def _piped_text() -> str:
    if sys.stdin is None or sys.stdin.isatty():
        return ""
    piped = sys.stdin.buffer.read(MAX_PROMPT_BYTES + 1)
    if len(piped) > MAX_PROMPT_BYTES:
        raise RequestFailed("BAD_REQUEST", f"stdin holds more than {MAX_PROMPT_BYTES >> 20} MiB")
    return streaming.require_text("stdin", piped)
