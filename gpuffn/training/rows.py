"""What a row of a data set says, in whichever form: OpenAI's, TRL's, Alpaca's or ShareGPT's. It needs no model."""

import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from gpuffn import checks
from gpuffn.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from gpuffn.training.conversations import Message, from_json, json_list, openai_messages

FORMS = "messages, or prompt and completion, or text, or Alpaca's instruction and output, or ShareGPT's conversations"

_CONVERSATIONS = ("messages", "conversations", "conversation")
_QUESTIONS = ("prompt", "instruction", "question", "input")
_DETAILS = ("input", "context")
_ANSWERS = ("completion", "output", "response", "answer")
_SYSTEMS = ("system", "system_prompt")
_TOOLS = ("tools", "functions")
_PREFERENCES = ("chosen", "rejected")
_VERDICTS = ("label", "kto_tag")
MEDIA = ("image", "images", "video", "videos", "audio", "audios")
_OWN_VARIABLES = ("self", "messages", "add_generation_prompt", "continue_final_message")
KEYS = frozenset(
    {"text", "history", "chat_template_kwargs"}.union(
        _CONVERSATIONS, _QUESTIONS, _DETAILS, _ANSWERS, _SYSTEMS, _TOOLS, _PREFERENCES
    )
)


class Text(NamedTuple):
    text: str


class Paragraph(NamedTuple):
    """Part of a file of plain text. Unlike a row's text, it may be split to fit."""

    text: str
    is_finished: bool


class Conversation(NamedTuple):
    messages: list[Message]
    first: int
    """The messages before this one are only the prompt."""
    variables: dict[str, Any]
    """For the chat template."""
    bare: tuple[str, str] | None = None
    """The prompt and the completion, where the row has just those texts. They can do without a template."""


def plain_key(key: object) -> str:
    return str(key).strip().lower()


def has_a_form(keys: Collection[str]) -> bool:
    """Preference pairs count, so that they get their own message."""
    given = set(keys)
    is_pair = not given.isdisjoint(_QUESTIONS) and not given.isdisjoint(_ANSWERS)
    return is_pair or not given.isdisjoint(("text", *_CONVERSATIONS)) or given.issuperset(_PREFERENCES)


def _is_missing(value: object) -> bool:
    """pandas has NaN for an empty cell."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def _is_blank(value: object) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return _is_missing(value) or (isinstance(value, list | tuple | Mapping) and not value)


def is_empty(row: object) -> bool:
    return isinstance(row, Mapping) and all(_is_blank(value) for value in row.values())


class Row:
    """A row keeps track of the keys that were read, so that no part of it is dropped without a word."""

    def __init__(self, given: object) -> None:
        if not isinstance(given, Mapping):
            raise ArgumentTypeError(
                f"an example must be an object with messages, a prompt or a text, got {given!r:.60}"
            )
        self._values: dict[str, Any] = {}
        for key, value in given.items():
            # Of "Text" and "text" in one row, the second is the one that is meant.
            name = str(key) if plain_key(key) in given else plain_key(key)
            if not _is_missing(value):
                self._values[name] = value
        self._used: set[str] = set()

    @property
    def unused_keys(self) -> list[str]:
        return [key for key, value in self._values.items() if key not in self._used and not _is_blank(value)]

    def _first_unread(self, keys: Collection[str]) -> str | None:
        """The first of these keys that holds something which has not been read."""
        unused = self.unused_keys
        return next((key for key in keys if key in unused), None)

    def _first_key(self, keys: Collection[str]) -> str | None:
        return self._first_unread(keys) or next((key for key in keys if key in self._values), None)

    def _take(self, key: str) -> Any:
        self._used.add(key)
        return self._values[key]

    def content(self) -> Text | Conversation:
        """A row with several forms is read in the first that it has, in this order."""
        if self._first_unread(["messages"]):
            return self._conversation("messages")
        if "prompt" in self._values and "completion" in self._values:
            return self._exchange("prompt", "completion")
        if self._first_unread(["text"]):
            return self._text()
        if key := self._first_unread(_CONVERSATIONS):
            return self._conversation(key)
        question = self._first_key(_QUESTIONS)
        answer = self._first_key(_ANSWERS)
        if question and answer:
            return self._exchange(question, answer)
        self._refuse_preferences()
        if key := self._first_key(["text", *_CONVERSATIONS]):
            raise ArgumentError(f"{key} must not be empty")
        raise ArgumentError(f"an example must have {FORMS}, got {list(self._values)!r:.80}")

    def _refuse_preferences(self) -> None:
        if all(key in self._values for key in _PREFERENCES):
            raise UnsupportedError(
                "it is a preference pair, with chosen and rejected, and training on those is not implemented. "
                "To learn the better answer, make it the completion."
            )

    def _text(self) -> Text:
        text = checks.text("text", self._take("text"))
        for key in ("completion", *_SYSTEMS):
            # A text that was made from the other columns has them in it already.
            if self._first_unread([key]) and str(self._values[key]).strip() not in text:
                raise ArgumentError(
                    f"it has text and {key}, and a text is learned alone. Use prompt and completion, or remove {key}."
                )
        return Text(text)

    def _conversation(self, key: str) -> Conversation:
        messages = openai_messages(key, self._take(key))
        if plain_key(messages[-1].get("role")) != "assistant":
            self._refuse_preferences()
        return self._with_other_keys([], messages)

    def _exchange(self, question: str, answer: str) -> Conversation:
        """A prompt and its answer. Each is a text, or a list of messages."""
        prompt = self._take(question)
        completion = self._take(answer)
        is_trls = (question, answer) == ("prompt", "completion")  # Those take no `input` or `context`.
        if not is_trls:
            while key := self._first_unread(_DETAILS):
                prompt = checks.text(question, prompt) + "\n" + checks.text(key, self._take(key))
        before = self._turns(question, prompt, "user")
        after = self._turns(answer, completion, "assistant")
        if history := self._history():
            return self._with_other_keys([], [*history, *before, *after])
        conversation = self._with_other_keys(before, after)
        are_texts = isinstance(prompt, str) and isinstance(completion, str)
        is_bare = question == "prompt" and are_texts and len(conversation.messages) == 2 and not conversation.variables
        return conversation._replace(bare=(prompt, completion)) if is_bare else conversation

    @staticmethod
    def _turns(key: str, value: object, role: str) -> list[Message]:
        if isinstance(value, str):
            return [{"role": role, "content": checks.text(key, value)}]
        if not isinstance(value, list | tuple):
            raise ArgumentTypeError(f"{key} must be text or a list of messages, got {value!r:.60}")
        return openai_messages(key, value)

    def _history(self) -> list[Message]:
        """Alpaca's earlier turns, whose answers are learned too."""
        if not self._first_unread(["history"]):
            return []
        messages = []
        for index, pair in enumerate(json_list("history", self._take("history"))):
            if not isinstance(pair, list | tuple) or len(pair) != 2:
                raise ArgumentError(f"history[{index}] must be a question and its answer, got {pair!r:.60}")
            messages += [{"role": "user", "content": pair[0]}, {"role": "assistant", "content": pair[1]}]
        return messages

    def _with_other_keys(self, prompt: list[Message], rest: list[Message]) -> Conversation:
        """Add what the row has beside its turns."""
        if key := self._first_unread(MEDIA):
            raise UnsupportedError(f"it has {key}, and fine-tuning reads only text. Remove that key to do without.")
        for key in _VERDICTS:
            if plain_key(self._values.get(key)) == "false":
                raise UnsupportedError(
                    f"its {key} is false, which marks a bad answer in unpaired preference data. Remove such rows."
                )
        if key := self._first_unread(_SYSTEMS):
            system = checks.text(key, self._take(key))
            opening = (prompt or rest)[0]
            if (opening.get("role"), opening.get("content")) != ("system", system):
                prompt = [{"role": "system", "content": system}, *prompt]
        return Conversation([*prompt, *rest], len(prompt), self._variables())

    def _variables(self) -> dict[str, Any]:
        variables: dict[str, Any] = {}
        if key := self._first_unread(["chat_template_kwargs"]):
            given = from_json(key, self._take(key))
            if not isinstance(given, Mapping) or any(name in given for name in _OWN_VARIABLES):
                raise ArgumentError(f"{key} must be an object of the template's own variables, got {given!r:.60}")
            variables = {str(name): value for name, value in given.items() if value is not None}
        key = self._first_unread(_TOOLS)
        if key and not variables.get("tools"):
            variables["tools"] = from_json(key, self._take(key))
        if tools := variables.pop("tools", None):
            variables["tools"] = json_list("tools", tools)
        return variables
