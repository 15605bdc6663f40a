"""From an example to its tokens, and which of those the loss covers."""

from collections.abc import Mapping
from typing import Any

from gpuffn import checks
from gpuffn.engine.prompts import Prompts
from gpuffn.errors import ArgumentError, ArgumentTypeError
from gpuffn.text.messages import checked_messages
from gpuffn.training.turns import Example, Tokens, Turns


class ExampleReader:
    def __init__(self, prompts: Prompts) -> None:
        self._tokenizer = prompts.tokenizer
        self._turns = Turns(prompts)

    def read(self, row: object) -> Example:
        if not isinstance(row, Mapping):
            raise ArgumentTypeError(f"an example must be an object with messages, a prompt or a text, got {row!r:.60}")
        variables = {"tools": row["tools"]} if row.get("tools") else {}
        if row.get("messages") is not None:
            return self._turns.conversation(checked_messages(row["messages"]), 0, variables)
        if row.get("prompt") is not None and row.get("completion") is not None:
            return self._completion(row["prompt"], row["completion"], variables)
        if row.get("text") is None:
            raise ArgumentError(
                f"an example must have messages, or prompt and completion, or text, got {list(row)!r:.80}"
            )
        if not checks.text("text", row["text"]).strip():
            raise ArgumentError("text must not be empty")
        return [Tokens.of(self._turns.ended(self._tokenizer.encode(row["text"], add_eos=False)), 1)]

    def _completion(self, prompt: Any, completion: Any, variables: Mapping[str, Any]) -> Example:
        if not self._tokenizer.chat_template and isinstance(prompt, str):
            ids = self._tokenizer.encode(prompt, add_eos=False)
            if not (own := self._tokenizer.encode_after(ids, checks.text("completion", completion))):
                raise ArgumentError("completion must not be empty")
            return [Tokens.of(self._turns.ended(ids + own), len(ids))]
        before, after = (
            checked_messages([{"role": role, "content": part}] if isinstance(part, str) else part)
            for role, part in [("user", prompt), ("assistant", completion)]
        )
        return self._turns.conversation(before + after, len(before), variables)
