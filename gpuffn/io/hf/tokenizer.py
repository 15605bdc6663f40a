"""The tokenizer and the chat template of a Hugging Face folder."""

import json
from typing import Any

from gpuffn.errors import FileError, MissingFileError
from gpuffn.io.files import Folder
from gpuffn.settings import Settings
from gpuffn.text.chat import Templates
from gpuffn.text.tokenizer import Closing, Tokenizer
from gpuffn.text.vocabularies import unstated
from gpuffn.text.vocabularies.end_tokens import ends_in_template

_TOOL_USE = "additional_chat_templates/tool_use.jinja"


def _templates(folder: Folder, config: Settings) -> Templates:
    tool_use = ""
    if folder.has("chat_template.jinja"):
        chat = folder.text("chat_template.jinja")
        if folder.has(_TOOL_USE):
            tool_use = folder.text(_TOOL_USE)
    elif isinstance(config.get("chat_template"), list):
        entries = config.items("chat_template", dict)
        by_name = Settings(config.origin, {str(entry.get("name")): entry.get("template") for entry in entries})
        chat = by_name.text("default", "")
        tool_use = by_name.text("tool_use", "")
    else:
        older = folder.settings("chat_template.json", optional=True)
        chat = config.text("chat_template", older.text("chat_template", ""))
    response = config.get("response_template")
    return Templates(chat, tool_use, json.dumps(response) if response else "")


def _read_core(folder: Folder) -> Any:
    import tokenizers

    if not folder.has("tokenizer.json"):
        raise MissingFileError(f"{folder.describe('tokenizer.json')} is missing, so the model takes token ids only")
    text = folder.text("tokenizer.json")
    try:
        core = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # The library raises plain Exception.
        raise FileError(f"{folder.describe('tokenizer.json')} is damaged: {error}") from error
    core.no_truncation()
    core.no_padding()
    return core


def _add_later_tokens(core: Any, added: Settings) -> None:
    """Add the tokens that a fine-tune wrote into tokenizer_config.json alone."""
    import tokenizers

    for index in sorted(added.values, key=lambda index: (len(index), index)):  # The ids are written as text.
        token = added.section(index)
        spelling = token.text("content")
        if core.token_to_id(spelling) is None:
            flags = {flag: bool(token.get(flag)) for flag in ("lstrip", "rstrip", "normalized", "special")}
            core.add_tokens([tokenizers.AddedToken(spelling, **flags)])
            if str(core.token_to_id(spelling)) != index:
                raise FileError(f"{token.origin} is {spelling!r}, which does not follow the tokens of tokenizer.json")


def _tokenizer_class(folder: Folder, config: Settings) -> str:
    if config.get("tokenizer_class"):
        return str(config.get("tokenizer_class"))
    model = folder.settings("config.json", optional=True)
    return unstated.usual_class(str(model.get("model_type")))


def _named_tokens(folder: Folder, config: Settings) -> dict[str, str]:
    """Give the spelling of each special token that has a role, under a name such as "eos_token"."""
    older = folder.settings("special_tokens_map.json", optional=True)
    named = {}
    for key, value in [*older.values.items(), *config.values.items()]:
        spelling = value.get("content") if isinstance(value, dict) else value
        if key.endswith("_token") and isinstance(spelling, str):
            named[key] = spelling
    if "eos_token" not in named:
        for key, spelling in unstated.tokens_of_class(_tokenizer_class(folder, config)).items():
            if key not in config.values:  # A null there says that the tokenizer has no such token.
                named.setdefault(key, spelling)
    return named


def _closing(core: Any, config: Settings, eos_id: int | None) -> Closing:
    """Find the tokens that the post-processor puts after a text, and between the two texts of a pair."""
    single = core.encode("a")
    pair = core.encode("a", "a")
    if 1 not in pair.sequence_ids:
        return Closing()
    length = single.sequence_ids.count(0)
    last = tuple(single.ids[single.sequence_ids.index(0) + length :])
    if config.get("add_eos_token") and not last and eos_id is not None:
        last = (eos_id,)
    first_end = pair.sequence_ids.index(0) + length
    second_start = pair.sequence_ids.index(1)
    return Closing(last, between=tuple(pair.ids[first_end:second_start]), second_type=pair.type_ids[second_start])


def build_tokenizer(folder: Folder, chat_template: str = "") -> Tokenizer:
    """`chat_template` takes the place of all the folder's templates."""
    core = _read_core(folder)
    config = folder.settings("tokenizer_config.json", optional=True)
    _add_later_tokens(core, config.section("added_tokens_decoder"))
    named = _named_tokens(folder, config)
    probe = core.encode("a")
    opens_with_special = probe.special_tokens_mask[:1] == [1]
    if opens_with_special:
        named.setdefault("bos_token", probe.tokens[0])
    return Tokenizer(
        core,
        str(folder),
        named,
        add_bos=unstated.always_needs_bos(core) or bool(config.get("add_bos_token", opens_with_special)),
        templates=Templates(chat_template) if chat_template else _templates(folder, config),
        # The checkpoint's settings do not name the token with which another template ends a turn.
        end_spellings=ends_in_template(chat_template),
        closing=_closing(core, config, core.token_to_id(named.get("eos_token", ""))),
    )
