"""`gpuffn`, with a script in place of a model's judgement: python -m tests.support.scripted serve …

It thinks, calls get_weather, and answers from the result. A user can ask for another call with `Call: JSON`.
The template, the grammar and the parser are the real ones.
"""

import json
import re

import gpuffn.cli
from gpuffn.llm.model import Model


def _call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def _words(prompt):
    if not (result := re.search(r"<tool_response>\n(.*)\n", prompt)):
        if asked := re.search(r"Call: (\{.*\})", prompt):
            return f"<think></think><tool_call>\n{asked[1]}\n</tool_call>"
        return f"<think>Look.</think>{_call('get_weather', city='Oslo')}"
    return (
        _call("final_result", sky=result[1]) if "final_result" in prompt else f"<think>Seen.</think>It is {result[1]}."
    )


def _prepare(model, prompt, options, text=False, prepare=Model.prepare):
    if not options.get("tools"):
        return prepare(model, prompt, options, text)
    ids, tokenizer = prepare(model, prompt, options, text).history, model.tokenizer
    shown = tokenizer.decode(ids)
    words = _words(shown).removeprefix("<think>") if shown.endswith("<think>") else _words(shown)
    said = [*tokenizer.encode(words, add_bos=False), tokenizer.eos_id]

    def hook(history, logits):
        logits[said[min(len(history) - len(ids), len(said) - 1)]] += 100

    return prepare(model, prompt, {**options, "logits_hook": hook}, text)


if __name__ == "__main__":
    Model.prepare = _prepare
    gpuffn.cli.main()
