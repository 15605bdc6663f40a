"""A `tokenizers` tokenizer from the vocabulary in a GGUF file."""

from typing import Any

from gpuffn.errors import FileError, MissingFileError, UnsupportedError
from gpuffn.settings import Settings
from gpuffn.text.chat import Templates
from gpuffn.text.tokenizer import Closing, Tokenizer

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4
_LONGEST_PIECE = 256  # deriving merges is quadratic in this

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_EAST_ASIAN = "[\u0800-\u9fa5\uac00-\ud7ff]+"
_PUNCTUATION = "[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]"
# Letters that have a case, less those that DeepSeek's list of them leaves out.
_OLD_CASED = (
    "[\\p{Lu}\\p{Ll}\\p{Lt}&&[^\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8f\u2d00-\u2d2d\ua790-\ua7ff\uab30-\uab68"
    "\U00010570-\U000105bc\U00016e40-\U00016e7f\U0001d400-\U0001dfff]]"
)


def _words(digits: str, marks: str = "") -> str:
    return rf"{_CONTRACTION}|{_LEAD}[\p{{L}}{marks}]+|\p{{N}}{digits}| ?[^\s\p{{L}}{marks}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased_words(digits: str, ending: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


# By tokenizer.ggml.pre: the patterns that split text before BPE, one after another.
FAMILIES = {
    **dict.fromkeys(["llama-bpe", "llama3", "llama-v3", "dbrx", "smaug-bpe"], (_words("{1,3}"),)),
    **dict.fromkeys(["qwen2", "deepseek-r1-qwen"], (_words(""),)),
    "qwen35": (_words("", r"\p{M}"),),
    "gpt-2": (_GPT2,),
    **dict.fromkeys(["smollm", "starcoder", "refact"], (r"\p{N}", _GPT2)),
    "deepseek-coder": (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _EAST_ASIAN, r"\p{N}"),
    "deepseek-llm": (r"[\r\n]", rf"\s?{_OLD_CASED}+", rf"\s?{_PUNCTUATION}+", r"\s+\z", _EAST_ASIAN, r"\p{N}+"),
    "tekken": (_cased_words(""),),
    "gpt-4o": (_cased_words("{1,3}", f"{_CONTRACTION}?"),),
}
_WHOLE_WORDS_FIRST = {"llama-bpe", "llama3", "llama-v3", "tekken"}
_WITH_BOS = _WHOLE_WORDS_FIRST
_COMPOSED = {"qwen2", "deepseek-r1-qwen", "qwen35"}
TEMPLATE_KEYS = "tokenizer.chat_template", "tokenizer.chat_template.tool_use", "gpuffn.response_template"
IGNORE_MERGES_KEY = "gpuffn.ignore_merges"
"""GGUF takes this setting from a vocabulary's family, and not every vocabulary follows its family."""
# A GGUF has room for few end tokens, so converters leave the rest to be known by their spelling.
_END_SPELLINGS = {"<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>"}
_END_SPELLINGS |= {"<end_of_turn>", "<turn|>", "<eos>", "<|tool_response>", "<｜end▁of▁sentence｜>", "<|EOT|>"}
# These end a text only where the file marks them as control tokens. In Gemma, "</s>" is an HTML tag.
_WEAK_END_SPELLINGS = {"</s>", "<|fim_pad|>", "<fim_pad>", "<|repo_name|>", "<reponame>", "<|file_sep|>"}
# In gpt-oss these end a turn, and <|end|> only one of its messages.
_HARMONY_ENDS = {"<|return|>", "<|call|>"}
# By tokenizer.ggml.model: llama.cpp's ids for the tokens that a file does not name.
_USUAL_IDS = {
    "llama": {"bos": 1, "eos": 2, "unknown": 0},
    "bert": {"bos": 101, "seperator": 102, "unknown": 100, "padding": 0},  # its spelling
    "t5": {"eos": 1, "unknown": 2, "padding": 0},
}


def turn_ends(template: str) -> set[str]:
    """The spellings of the known end tokens that a chat template writes."""
    is_harmony = any(spelling in template for spelling in _HARMONY_ENDS)
    return {spelling for spelling in (_HARMONY_ENDS if is_harmony else _END_SPELLINGS) if spelling in template}


def named_end_tokens(metadata: Settings) -> list[int]:
    keys = [f"tokenizer.ggml.{kind}_token_id" for kind in ("eos", "eot", "eom")]
    named = [metadata.integer(key, minimum=-1, maximum=2**32) for key in keys if key in metadata.values]
    named += metadata.listed("tokenizer.ggml.eos_token_ids", int)
    if metadata.get("general.architecture") == "gpt-oss":
        tokens = metadata.listed("tokenizer.ggml.tokens", str)
        return [index for index in named if tokens[index : index + 1] != ["<|end|>"]]
    return named


def _named_id(metadata: Settings, kind: str) -> int:
    usual = _USUAL_IDS.get(metadata.text("tokenizer.ggml.model"), {}).get(kind, -1)
    return metadata.integer(f"tokenizer.ggml.{kind}_token_id", usual, -1, 2**32)


def _stored_merges(metadata: Settings) -> list[tuple[str, str]]:
    merges = metadata.items("tokenizer.ggml.merges", str)
    return [(merge[:space], merge[space + 1 :]) for merge in merges if merge and (space := merge.find(" ", 1))]


def _derived_merges(metadata: Settings, tokens: list[str], types: list[int]) -> list[tuple[str, str]]:
    """SentencePiece joins the neighbours whose union scores best. So every way to make a piece is a merge."""
    scores = metadata.items("tokenizer.ggml.scores", (int, float), len(tokens))
    pieces = {token: score for token, score, kind in zip(tokens, scores, types, strict=True) if kind == _NORMAL}
    return [
        (piece[:cut], piece[cut:])
        for piece in sorted(pieces, key=lambda piece: -pieces[piece])
        for cut in reversed(range(1, min(len(piece), _LONGEST_PIECE)))
        if piece[:cut] in pieces and piece[cut:] in pieces
    ]


def byte_level(family: str, vocabulary: dict[str, int], merges: list[tuple[str, str]]) -> Any:
    import tokenizers as lib

    core = lib.Tokenizer(lib.models.BPE(vocabulary, merges, ignore_merges=family in _WHOLE_WORDS_FIRST))
    splits = [lib.pre_tokenizers.Split(lib.Regex(pattern), "isolated") for pattern in FAMILIES[family]]
    to_bytes = lib.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.pre_tokenizer = lib.pre_tokenizers.Sequence([*splits, to_bytes])
    core.decoder = lib.decoders.ByteLevel()
    if family in _COMPOSED:
        core.normalizer = lib.normalizers.NFC()
    return core


def _sentencepiece(vocabulary: dict[str, int], merges: list[tuple[str, str]], space_prefix: bool) -> Any:
    import tokenizers as lib

    unknown = "<unk>" if "<unk>" in vocabulary else None
    core = lib.Tokenizer(lib.models.BPE(vocabulary, merges, unk_token=unknown, byte_fallback=True, fuse_unk=True))
    decoders = [lib.decoders.Replace("▁", " "), lib.decoders.ByteFallback(), lib.decoders.Fuse()]
    core.normalizer = lib.normalizers.Replace(" ", "▁")
    if space_prefix:
        # Text after a special token gets a space if it has none. Mistral's vocabularies with [INST] never add that one.
        scheme = "first" if "[INST]" in vocabulary else "always"
        core.pre_tokenizer = lib.pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    core.decoder = lib.decoders.Sequence(decoders + [lib.decoders.Strip(" ", left=1)] * space_prefix)
    return core


def _wordpiece(metadata: Settings, tokens: list[str]) -> Any:
    """The file marks the starts of words, where WordPiece marks their other pieces."""
    import tokenizers as lib

    pieces = [
        token[1:] if token.startswith("▁") else token if token.startswith("[") and token.endswith("]") else f"##{token}"
        for token in tokens
    ]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    core = lib.Tokenizer(lib.models.WordPiece(vocabulary, unk_token=pieces[_named_id(metadata, "unknown")]))
    has_capitals = any(token.startswith("▁") and token.isascii() and token != token.lower() for token in tokens)
    lowercase = bool(metadata.get("tokenizer.ggml.normalizer.lowercase", not has_capitals))
    core.normalizer = lib.normalizers.BertNormalizer(
        lowercase=lowercase, strip_accents=metadata.get("tokenizer.ggml.normalizer.strip_accents")
    )
    core.pre_tokenizer, core.decoder = lib.pre_tokenizers.BertPreTokenizer(), lib.decoders.WordPiece()
    return core


def _unigram(metadata: Settings, tokens: list[str]) -> Any:
    import tokenizers as lib

    scores = metadata.items("tokenizer.ggml.scores", (int, float), len(tokens))
    core = lib.Tokenizer(lib.models.Unigram(list(zip(tokens, scores, strict=True)), _named_id(metadata, "unknown")))
    if table := metadata.listed("tokenizer.ggml.precompiled_charsmap", int):
        core.normalizer = lib.normalizers.Precompiled(bytes(byte % 256 for byte in table))
    scheme = "always" if metadata.get("tokenizer.ggml.add_space_prefix", True) else "never"
    splits = [lib.pre_tokenizers.WhitespaceSplit()] * bool(metadata.get("tokenizer.ggml.remove_extra_whitespaces"))
    core.pre_tokenizer = lib.pre_tokenizers.Sequence([*splits, lib.pre_tokenizers.Metaspace(prepend_scheme=scheme)])
    core.decoder = lib.decoders.Metaspace(prepend_scheme=scheme)
    return core


def _closing(metadata: Settings, model: str, count: int) -> Closing:
    end = _named_id(metadata, "seperator" if model == "bert" else "eos")
    if not (model == "bert" or metadata.get("tokenizer.ggml.add_eos_token", model == "t5")) or not 0 <= end < count:
        return Closing()
    return Closing((end,), (end, end), 0) if model == "t5" else Closing((end,), (end,), int(model == "bert"))


def _adds_space(metadata: Settings, model: str) -> bool:
    return model == "llama" and bool(metadata.get("tokenizer.ggml.add_space_prefix", True))


def _core(metadata: Settings, model: str, tokens: list[str], types: list[int]) -> Any:
    import tokenizers as lib

    vocabulary = {token: index for index, token in enumerate(tokens)}
    if model == "gpt2":
        if (family := metadata.text("tokenizer.ggml.pre", "(missing)")) not in FAMILIES:
            raise UnsupportedError(
                f"{metadata.origin}: tokenizer.ggml.pre = {family!r} is not one of {sorted(FAMILIES)}"
            )
        core = byte_level(family, vocabulary, _stored_merges(metadata))
        core.model.ignore_merges = bool(metadata.get(IGNORE_MERGES_KEY, core.model.ignore_merges))
    elif model in ("llama", "gemma4"):
        merges = _derived_merges(metadata, tokens, types) if model == "llama" else _stored_merges(metadata)
        core = _sentencepiece(vocabulary, merges, _adds_space(metadata, model))
    elif model in ("bert", "t5"):
        core = (_wordpiece if model == "bert" else _unigram)(metadata, tokens)
    else:
        raise UnsupportedError(f"{metadata.origin}: tokenizer.ggml.model = {model!r} is not implemented")
    # Phi-3's markers swallow the white space after them, which a GGUF cannot record.
    strips = model == "llama" and metadata.get("general.architecture") == "phi3"
    core.add_tokens(
        [
            lib.AddedToken(
                token,
                special=kind != _USER_DEFINED,
                normalized=False,
                rstrip=strips and token not in ("<unk>", "<s>", "<|endoftext|>"),
            )
            for token, kind in zip(tokens, types, strict=True)
            if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED) and token
        ]
    )
    return core


def build_tokenizer(metadata: Settings, chat_template: str = "") -> Tokenizer:
    """`chat_template` takes the place of all the file's templates."""
    model = metadata.text("tokenizer.ggml.model", "none")
    if model in ("none", "no_vocab") or "tokenizer.ggml.tokens" not in metadata.values:
        raise MissingFileError(f"{metadata.origin} has no tokenizer, so it takes token ids only")
    tokens = metadata.items("tokenizer.ggml.tokens", str)
    types = metadata.with_defaults(**{"tokenizer.ggml.token_type": [_NORMAL] * len(tokens)}).items(
        "tokenizer.ggml.token_type", int, len(tokens)
    )
    # Some converters mark a model's turn markers as ordinary added tokens.
    markers = _END_SPELLINGS | _HARMONY_ENDS | {"<start_of_turn>", "<|im_start|>"}
    types = [_CONTROL if token in markers else kind for token, kind in zip(tokens, types, strict=True)]
    try:
        core = _core(metadata, model, tokens, types)
    except (FileError, UnsupportedError):
        raise
    except Exception as error:  # the library raises plain Exception
        raise FileError(f"{metadata.origin}: its vocabulary is damaged: {error}") from error

    named = {}
    for name, key in {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}.items():
        if 0 <= (index := _named_id(metadata, key)) < len(tokens):
            named[f"{name}_token"] = tokens[index]
    usually_bos = model != "gpt2" or metadata.get("tokenizer.ggml.pre") in _WITH_BOS
    is_gemma = "<start_of_turn>" in tokens or model == "gemma4"
    ends = _END_SPELLINGS if is_gemma else _END_SPELLINGS | _WEAK_END_SPELLINGS
    if _HARMONY_ENDS.issubset(tokens):
        ends = ends - {"<|end|>"} | _HARMONY_ENDS
    own_templates = Templates(*(metadata.text(key, "") for key in TEMPLATE_KEYS))
    return Tokenizer(
        core,
        metadata.origin,
        named,
        add_bos=model == "bert" or bool(metadata.get("tokenizer.ggml.add_bos_token", usually_bos)),
        templates=Templates(chat_template) if chat_template else own_templates,
        end_spellings=ends,
        adds_space=_adds_space(metadata, model),
        closing=_closing(metadata, model, len(tokens)),
    )
