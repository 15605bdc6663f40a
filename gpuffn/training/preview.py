"""An example as the model sees it."""

import itertools
import re

from gpuffn.text.tokenizer import Tokenizer
from gpuffn.training.turns import Example, Tokens


def _lines(tokens: Tokens, tokenizer: Tokenizer) -> list[str]:
    """The mark is in a margin, where no text of the example can imitate it."""
    lines = []
    pairs = zip(tokens.ids.tolist(), tokens.learned.tolist(), strict=True)
    for is_learned, stretch in itertools.groupby(pairs, lambda pair: pair[1]):
        text = b"".join(tokenizer.bytes_of(token) for token, _ in stretch).decode(errors="backslashreplace")
        margin = "+ | " if is_learned else "  | "
        for line in re.findall(r"[^\n]*\n|[^\n]+", text):
            lines.append(margin + line.replace("\n", "\\n"))
    return lines


def preview(example: Example, tokenizer: Tokenizer) -> str:
    lines = ["The first example, as the model sees it. It learns the lines marked +, and \\n is a line break."]
    for number, tokens in enumerate(example, 1):
        title = f"Sequence {number} of {len(example)}: " if len(example) > 1 else ""
        lines.append(f"{title}{len(tokens.ids):,} tokens, of which {tokens.learned.sum():,} are learned")
        lines += _lines(tokens, tokenizer)
    return "\n".join(lines)
