"""gpuffn chat"""

import re
import signal
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gpuffn.cli import common
from gpuffn.cli.reading import message_reader
from gpuffn.errors import ArgumentError
from gpuffn.llm.loading import LoadOptions
from gpuffn.llm.model import Model
from gpuffn.llm.stream import Stream
from gpuffn.text.image_parts import user_message
from gpuffn.text.pictures import Picture

_HELP = """\
/image FILE   Send this picture with your next message
/reset        Start over
/exit         Leave, as Ctrl-D does
/help         Show this
Ctrl-C stops an answer and keeps the conversation.
For several lines, paste them, press Alt-Enter between them, or put \"\"\" before and after them."""


class _Conversation:
    def __init__(self, model: Model, opening: list[dict[str, str]], options: dict[str, Any]) -> None:
        self._model = model
        self._opening = opening
        self._messages: list[dict[str, Any]] = opening
        self._options = options
        self._pictures: list[Picture] = []
        """These go with the next message."""
        self._stream: Stream | None = None
        self._is_interruptible = self._has_missed_one = False

    def _on_ctrl_c(self, *_: object) -> None:
        """A second Ctrl-C, while the first is being dealt with, would end the program. So it waits its turn."""
        self._has_missed_one = not self._is_interruptible
        if self._is_interruptible:
            self._is_interruptible = False
            raise KeyboardInterrupt

    def _attach(self, name: str) -> None:
        # A terminal quotes the name of a file that is dropped on it, or escapes its spaces.
        path = Path(name.strip("'\"").replace("\\ ", " "))
        picture = Picture("/image", path)
        self._model.prepare([user_message("", [picture])], {})  # A fault shows now, and costs no message.
        self._pictures.append(picture)
        common.note(f"{path.name} goes with your next message.")

    def _answer(self, question: str) -> None:
        asked = [*self._messages, user_message(question, self._pictures)]
        self._pictures = []
        self._stream = self._model.stream(asked, **self._options)
        try:
            common.write_reply(self._stream)
        finally:  # what was said before Ctrl-C is kept
            self._messages = [*asked, self._stream.completion.message]
        common.note_speed(self._stream.completion, self._model.context)

    def _turn(self, text: str) -> None:
        match text.strip():
            case "/exit":
                raise EOFError
            case "/reset":
                self._messages = self._opening
                self._pictures = []
            case "/image":
                common.note("/image needs the name of a file.")
            case command if command.startswith("/image "):
                self._attach(command.removeprefix("/image").strip())
            case "/help" | "/?":
                common.note(_HELP)
            case command if re.fullmatch("/[a-z]+", command):
                common.note(f"{command} is not a command. /help lists them.")
            case message if message:
                self._answer(text)

    def hold(self, read: Callable[[], str]) -> None:
        signal.signal(signal.SIGINT, self._on_ctrl_c)
        common.note("/help lists the commands, and Ctrl-D leaves.")
        was_stopped = False
        while True:
            try:
                try:
                    self._is_interruptible = True
                    if was_stopped:
                        common.note("Stopped.")
                    was_stopped = False
                    if self._has_missed_one:
                        self._on_ctrl_c()
                    self._turn(read())
                finally:
                    self._is_interruptible = False
            except EOFError:
                return
            except KeyboardInterrupt:
                was_stopped = True
                if self._stream:
                    self._stream.close()
                    common.write_text("\n")
            except ArgumentError as error:
                common.note(f"error: {error} That message was left out; /reset starts over.")
            self._stream = None


def chat(
    model: common.ModelArgument,
    system: common.System = None,
    max_tokens: common.MaxTokens = None,
    temperature: common.Temperature = None,
    top_k: common.TopK = None,
    top_p: common.TopP = None,
    min_p: common.MinP = None,
    repetition_penalty: common.Penalty = None,
    seed: common.Seed = None,
    thinking: common.Thinking = None,
    quantize: common.Quantize = None,
    context: common.Context = None,
    adapter: common.Adapter = None,
    precision: common.Precision = "fast",
    cache_dtype: common.CacheDtype = "f16",
    draft: common.Draft = None,
    lora: common.Lora = None,
    chat_template: common.ChatTemplateOption = None,
    gpu_memory: common.GpuMemory = None,
    vision: common.Vision = None,
    no_vision: common.NoVision = False,
    family: common.FamilyFiles = None,
) -> None:
    """Hold a conversation."""
    options = {"max_tokens": max_tokens, "temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    options |= {"repetition_penalty": repetition_penalty, "seed": seed, "enable_thinking": thinking}
    opening = [{"role": "system", "content": system}] if system is not None else []
    trial = [*opening, {"role": "user", "content": "?"}]
    loading = LoadOptions(
        quantize,
        context,
        precision,
        cache_dtype,
        draft,
        lora,
        chat_template,
        gpu_memory,
        common.vision_of(vision, no_vision),
    )
    loaded = common.load_model(lambda prompts: prompts.prepare(trial, options), model, adapter, loading)
    _Conversation(loaded, opening, options).hold(message_reader())
