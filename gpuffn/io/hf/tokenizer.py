"""The tokenizer and the chat template of a Hugging Face folder."""

import json
from typing import Any

from gpuffn.errors import FileError, MissingFileError
from gpuffn.io.files import Folder
from gpuffn.io.gguf.tokenizer import turn_ends
from gpuffn.settings import Settings
from gpuffn.text.chat import Templates
from gpuffn.text.tokenizer import Closing, Tokenizer

_TOOL_USE = "additional_chat_templates/tool_use.jinja"


def _templates(folder: Folder, config: Settings) -> Templates:
    if folder.has("chat_template.jinja"):
        chat, tool_use = folder.text("chat_template.jinja"), folder.text(_TOOL_USE) if folder.has(_TOOL_USE) else ""
    elif isinstance(config.get("chat_template"), list):
        named = Settings(
            config.origin, {str(each.get("name")): each.get("template") for each in config.items("chat_template", dict)}
        )
        chat, tool_use = named.text("default", ""), named.text("tool_use", "")
    else:
        older = folder.settings("chat_template.json", optional=True)
        chat, tool_use = config.text("chat_template", older.text("chat_template", "")), ""
    return Templates(chat, tool_use, json.dumps(response) if (response := config.get("response_template")) else "")


def _add_later_tokens(core: Any, added: Settings) -> None:
    """Those that a fine-tune wrote into tokenizer_config.json alone."""
    import tokenizers

    for index in sorted(added.values, key=lambda index: (len(index), index)):
        token = added.section(index)
        if core.token_to_id(spelling := token.text("content")) is None:
            flags = {flag: bool(token.get(flag)) for flag in ("lstrip", "rstrip", "normalized", "special")}
            core.add_tokens([tokenizers.AddedToken(spelling, **flags)])
            if str(core.token_to_id(spelling)) != index:
                raise FileError(f"{token.origin} is {spelling!r}, which does not follow the tokens of tokenizer.json")


def _closing(core: Any, config: Settings, eos: int | None) -> Closing:
    """As the post-processor frames a text and a pair."""
    one, pair = core.encode("a"), core.encode("a", "a")
    if 1 not in pair.sequence_ids:
        return Closing()
    length, second = one.sequence_ids.count(0), pair.sequence_ids.index(1)
    last = tuple(one.ids[one.sequence_ids.index(0) + length :])
    if config.get("add_eos_token") and not last and eos is not None:
        last = (eos,)
    return Closing(last, tuple(pair.ids[pair.sequence_ids.index(0) + length : second]), pair.type_ids[second])


def build_tokenizer(folder: Folder, chat_template: str = "") -> Tokenizer:
    """`chat_template` takes the place of all the folder's templates."""
    import tokenizers

    if not folder.has("tokenizer.json"):
        raise MissingFileError(f"{folder.describe('tokenizer.json')} is missing, so the model takes token ids only")
    text = folder.text("tokenizer.json")
    try:
        core = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # the library raises plain Exception
        raise FileError(f"{folder.describe('tokenizer.json')} is damaged: {error}") from error
    core.no_truncation()
    core.no_padding()

    config = folder.settings("tokenizer_config.json", optional=True)
    older = folder.settings("special_tokens_map.json", optional=True)
    _add_later_tokens(core, config.section("added_tokens_decoder"))
    named = {}
    for key, value in [*older.values.items(), *config.values.items()]:
        spelling = value.get("content") if isinstance(value, dict) else value
        if key.endswith("_token") and isinstance(spelling, str):
            named[key] = spelling
    probe = core.encode("a")
    marked = probe.special_tokens_mask[:1] == [1]
    if marked:
        named.setdefault("bos_token", probe.tokens[0])
    # Gemma 4's tokenizer leaves its BOS to the chat template, and without one the model writes nonsense.
    add_bos = core.token_to_id("<turn|>") is not None or bool(config.get("add_bos_token", marked))
    closing = _closing(core, config, core.token_to_id(named.get("eos_token", "")))
    templates = Templates(chat_template) if chat_template else _templates(folder, config)
    # The checkpoint's settings do not name the token with which another template ends a turn.
    return Tokenizer(core, str(folder), named, add_bos, templates, turn_ends(chat_template), closing=closing)
