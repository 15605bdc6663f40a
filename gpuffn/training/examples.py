"""From a row to its tokens, and which of those the loss covers."""

from gpuffn import checks
from gpuffn.errors import ArgumentError, UnsupportedError, too_long
from gpuffn.llm.prompts import Prompts
from gpuffn.text.history import reads_key
from gpuffn.text.messages import checked_messages
from gpuffn.training.rows import Conversation, Paragraph, Row, Text
from gpuffn.training.turns import Example, Tokens, Turns

_MESSAGE_KEYS = {"role", "content", "name", "reasoning_content", "tool_calls", "tool_call_id", "weight"}


class ExampleReader:
    def __init__(self, prompts: Prompts, formatted: bool = False, truncate: bool = False) -> None:
        """With `formatted`, texts have the model's markup in them already."""
        self._tokenizer = prompts.tokenizer
        self._turns = Turns(prompts)
        self._formatted = formatted
        self._truncate = truncate
        self._context = prompts.context
        self.unused_keys: set[str] = set()
        """The keys that were not read, in all the rows so far."""
        self.quoted_tokens = False
        """Whether any text so far spelled a special token, which stayed text."""

    def read(self, given: object) -> Example:
        row = Row(given)
        content = row.content()
        self.unused_keys.update(row.unused_keys)
        if isinstance(content, Text):
            return [Tokens.of(self._turns.ended(self._encode(self._start_of(content.text))), 1)]
        if content.bare and (self._formatted or not self._tokenizer.chat_template):
            return [self._continuation(*content.bare)]
        return self._conversation(content)

    def read_paragraph(self, paragraph: Paragraph, limit: int) -> list[Example]:
        """As many examples of at most `limit` tokens as it takes to learn each token once."""
        ids = self._encode(paragraph.text)
        if paragraph.is_finished:
            ids = self._turns.ended(ids)
        opening = list(self._tokenizer.opening)
        examples = [[Tokens.of(ids[:limit], 1)]] if len(ids) > 1 else []
        # Each later example starts from the last token of the one before.
        stride = max(1, limit - len(opening) - 1)
        for start in range(limit, len(ids), stride):
            examples.append([Tokens.of(opening + ids[start - 1 : start + stride], len(opening) + 1)])
        return examples

    def _start_of(self, text: str) -> str:
        """Encoding all of a huge text would take gigabytes, and no example has room for it."""
        start = self._tokenizer.start_of(text, self._context)
        if len(start) < len(text) and not self._truncate:
            raise too_long(
                f"an example must fit {self._context} tokens, got more. Shorten it, or let truncate drop its end."
            )
        return start

    def _quoted(self, text: str) -> str:
        """The text with a stand-in for each marker that it spells."""
        hidden: str = text if self._formatted else self._tokenizer.markers.hidden(text)
        if hidden != text:
            self.quoted_tokens = True
        return hidden

    def _encode(self, text: str) -> list[int]:
        hidden = self._quoted(checks.text("text", text))
        if hidden == text:
            return self._tokenizer.encode(text, add_eos=False)
        return [*self._tokenizer.opening, *self._tokenizer.ids_of(hidden)]

    def _continuation(self, prompt: str, completion: str) -> Tokens:
        ids = self._encode(self._start_of(prompt))
        own = self._tokenizer.encode_after(ids, self._quoted(self._start_of(completion)))
        if not own:
            raise ArgumentError("completion must not be empty")
        return Tokens.of(self._turns.ended(ids + own), len(ids))

    def _conversation(self, conversation: Conversation) -> Example:
        template = self._tokenizer.chat_template
        if not template:
            raise UnsupportedError(
                "it is a conversation, and the model has no chat template. Load it with one, such as "
                "chat_template='chatml' or --chat-template chatml."
            )
        messages = checked_messages(conversation.messages)
        for message in messages:
            message["content"] = self._start_of(message["content"])
            others = (key for key in message if key not in _MESSAGE_KEYS and not reads_key(template, str(key)))
            self.unused_keys.update(f"messages.{key}" for key in others)
        return self._turns.conversation(messages, conversation.first, conversation.variables)
