"""Speculative decoding on SmolLM2, greedy: drafts from the prompt, and the 135M model drafting for the 360M."""

import difflib
import statistics

import gpuffn as gf
from benchmarks.report import Report
from tests.support import SMOLLM2, llama_cpp

LARGER, ROUNDS, TOKENS = "HuggingFaceTB/SmolLM2-360M-Instruct", 3, 96
TEXT = (
    "A lighthouse works by gathering the light of one lamp into a narrow beam. Early ones burned wood or coal in an "
    "open grate, and could be seen for only a few miles. Lenses made of rings of glass changed that in the nineteenth "
    "century, because they bend almost all of the light towards the horizon. Each station flashes in its own rhythm, so "
    "a sailor can tell where he is. Most are automatic now, and the keepers have gone, but the towers are still painted "
    "in stripes so that they can be known by day."
)
COPY, FREE = f"Original:\n{TEXT}\n\nCopy:\nA lighthouse", [{"role": "user", "content": "Tell a story about a fox."}]


def compare(report, name, models, prompt, at_least=None, **options):
    """`models` is one without drafts and one with. Returns the text."""
    options |= {"max_tokens": TOKENS, "temperature": 0, "ignore_eos": True}
    rounds = [[model.generate(prompt, **options) for model in models] for _ in range(ROUNDS + 1)][1:]
    plain, drafted = rounds[0]
    assert plain == drafted
    speeds = [statistics.median(TOKENS / each[index].stats.decode_seconds for each in rounds) for index in (0, 1)]
    report.add(f"{name}: without drafts", speeds[0], "tokens/s")
    report.add(f"{name}: with drafts", speeds[1] / speeds[0], "×", at_least=at_least)
    report.add(f"{name}: drafted", drafted.stats.drafted_tokens, "tokens")
    report.add(f"{name}: accepted", drafted.stats.accepted_tokens, "tokens")
    return plain.text


def main():
    report, small = Report("drafts"), gf.load(llama_cpp.smollm2_gguf())
    models = small, gf.load(llama_cpp.smollm2_gguf(), draft="prompt")
    edits = {
        small.tokenizer.encode(word)[-1]: -100 for word in (" narrow", " coal", " almost")
    }  # it must find other words
    copied = compare(report, "a copy with edits", models, COPY, 1.5, logit_bias=edits)
    likeness = difflib.SequenceMatcher(None, copied.split(), TEXT.split()[2:][: len(copied.split())]).ratio()
    assert 0.8 < likeness < 1, copied
    compare(report, "a new story", models, FREE, 0.95)

    models = gf.load(LARGER, "q8_0"), gf.load(LARGER, "q8_0", draft=gf.load(SMOLLM2, "q4_k"))
    compare(report, "135M drafting for 360M, a copy", models, COPY)
    compare(report, "135M drafting for 360M, a new story", models, FREE)


if __name__ == "__main__":
    main()
