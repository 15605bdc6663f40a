"""Tools, and vocabularies that have the markers of a family."""

import json

import tokenizers

from tests.support import ROOT
from tests.support.tiny_models import edit_json, write_tokenizer

TEMPLATES = ROOT.parent / "shared" / "data" / "templates"
HERMES_TOKENS = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>"]
GEMMA_TOKENS = ["<|turn>", "<turn|>", "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>']
GEMMA_TOKENS += ["<|tool_response>", "<tool_response|>"]
HARMONY_TOKENS = ["<|start|>", "<|end|>", "<|channel|>", "<|message|>", "<|constrain|>", "<|call|>", "<|return|>"]
MISTRAL_TOKENS = ["[INST]", "[/INST]", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", "[TOOL_RESULTS]", "[/TOOL_RESULTS]"]
LLAMA_TOKENS = ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", "<|eom_id|>", "<|python_tag|>"]
GRANITE_TOKENS = ["<|start_of_role|>", "<|end_of_role|>", "<|end_of_text|>", "<|tool_call|>"]
DEEPSEEK_TOKENS = ["<｜User｜>", "<｜Assistant｜>", "<｜end▁of▁sentence｜>", "<think>", "</think>"]


def closed(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def tool(name, parameters, **others):
    return {"type": "function", "function": {"name": name, "description": "", "parameters": parameters, **others}}


WEATHER = tool("get_weather", closed(city={"type": "string"}), description="Get the current weather in a city")


def write_vocabulary(folder, template, markers, end="<|im_end|>", **config):
    """As in the real vocabularies, tags of the plainest kind are added tokens that are not special."""
    folder.mkdir(exist_ok=True)
    write_tokenizer(folder)
    core = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    for marker in markers:
        core.add_tokens([tokenizers.AddedToken(marker, special=marker not in HERMES_TOKENS, normalized=False)])
    core.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", chat_template=template, eos_token=end, **config)
    if not (folder / "config.json").exists():
        (folder / "config.json").write_text(json.dumps({"model_type": "llama"}))
    return folder
