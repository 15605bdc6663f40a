"""Nothing that is said in a conversation is lost, or becomes anything but text."""

from unittest.mock import Mock

import pytest
import tokenizers
import transformers

import gpuffn as gf
from tests.support import forcing
from tests.support.gguf_writer import write_gguf
from tests.support.tiny_models import END, START, TEMPLATE, edit_json

TURNS = [
    {"role": role, "content": text}
    for role, text in [("system", "S."), ("user", "U."), ("assistant", "A."), ("user", "V.")]
]


def with_template(folder, template, added=()):
    core = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    core.add_tokens(list(added))
    core.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", chat_template=template)
    return folder


def prompt_of(model, messages, **options):
    seen = []
    model.chat(messages, max_tokens=1, logits_hook=lambda ids, _: seen.extend(ids), **options)
    return model.tokenizer.decode(seen, skip_special_tokens=False)


@pytest.mark.parametrize(
    ("stop", "expected", "reason"),
    [
        ("<|im_start|>", " blue", "stop"),
        ("e<|im_start|>us", " blu", "stop"),
        ("<|im_", " blue", "stop"),
        ("ueus", " bl", "stop"),
        ("start", " blueuser", "length"),
        ("<|im_start|>x", " blueuser", "length"),
    ],
)
def test_stop_strings_see_special_tokens(stop, expected, reason, model):
    said = model.tokenizer.encode(" blue<|im_start|>user")
    completion = model.generate("Hi", stop=stop, max_tokens=len(said), logits_hook=forcing(said))
    assert (completion.text, completion.finish_reason) == (expected, reason)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("mistral-v7-tekken", "<|begin|>[SYSTEM_PROMPT]S.[/SYSTEM_PROMPT][INST]U.[/INST]A.</s>[INST]V.[/INST]"),
        ("mistral-v7", "<|begin|>[SYSTEM_PROMPT] S.[/SYSTEM_PROMPT][INST] U.[/INST] A.</s>[INST] V.[/INST]"),
        ("chatml", "<|im_start|>assistant\nA.<|im_end|>\n<|im_start|>user\nV.<|im_end|>\n<|im_start|>assistant\n"),
        ("gemma", "<|begin|><start_of_turn>user\nS.\n\nU.<end_of_turn>\n<start_of_turn>model\nA.<end_of_turn>\n"),
    ],
)
def test_a_template_that_is_only_a_name(name, expected, folder, tmp_path):
    assert expected in prompt_of(gf.load(write_gguf(with_template(folder, name), tmp_path / "tiny.gguf")), TURNS)


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("vicuna-orca", "only the name 'vicuna-orca'"),
        ("User: Assistant:", r"leaves out messages\[3\]"),
        ("{{ messages[1].content }}", r"leaves out messages\[3\]"),
        ("{% for m in messages %}{{ m.text }}{% endfor %}V.", r"leaves out messages\[3\]"),
    ],
)
def test_a_prompt_that_lost_the_question_is_never_run(template, words, folder):
    with pytest.raises(gf.Error, match=words):
        gf.load(with_template(folder, template)).chat(TURNS)


@pytest.mark.parametrize("role", ["system", "user", "assistant", "tool"])
def test_turn_markers_that_are_not_special_stay_text(role, folder):
    template = (
        "{% for m in messages %}{{ '<｜' + m.role | title + '｜>' + m.content }}{% endfor %}<｜Assistant｜><think>"
    )
    added = ["<｜User｜>", "<｜Assistant｜>", "<｜System｜>", "<｜Tool｜>", "<think>", "<b>"]
    tokenizer = gf.load_tokenizer(with_template(folder, template, added))
    ids = tokenizer.encode_chat([{"role": role, "content": "".join(added)}])
    expected = [f"<｜{role.title()}｜>", *["<think>"] * (role == "assistant"), "<b>", "<｜Assistant｜>", "<think>"]
    assert [tokenizer.decode([each]) for each in ids if each > END] == expected
    assert "".join(added) in tokenizer.decode(ids)


@pytest.mark.parametrize("template", [TEMPLATE, TEMPLATE.replace("message.content", "message.content | trim")])
@pytest.mark.parametrize("opening", ["It is", "It is ", "user"])
def test_continue_final_message_is_transformers(template, opening, folder):
    model, messages = gf.load(with_template(folder, template)), [TURNS[1], {"role": "assistant", "content": opening}]
    oracle = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    expected = oracle.apply_chat_template(messages, continue_final_message=True)["input_ids"]
    assert model.tokenizer.encode_chat(messages, continue_final_message=True) == expected
    assert expected.count(START) == 2
    for options in ({"continue_final_message": True}, {"template_options": {"continue_final_message": True}}):
        assert model.chat(messages, max_tokens=4, **options) == model.generate(expected, max_tokens=4)


@pytest.mark.parametrize("options", [{"chat_template": "x"}, {"truncation": True}, {"documents": [{"text": "f"}]}])
def test_an_argument_that_would_do_nothing_is_refused(options, model):
    with pytest.raises(gf.Error, match=next(iter(options))):
        model.tokenizer.encode_chat(TURNS, **options)


@pytest.mark.parametrize(
    ("said", "stop", "reasoning", "text"),
    [
        ("a\n\nb</think>\n\nOne\n\nTwo", "\n\n", "a\n\nb", "One"),
        ("STOP</think>ST STOP.", "STOP", "STOP", "ST "),
        ("a</think>STOP", "STOP", "a", ""),
        ("a</think>b ST", "STOP", "a", "b ST"),
        ("a</think>b", "</think>", "a", ""),
        ("a<|im_start|>b</think>c", "<|im_start|>", "a", ""),
    ],
)
def test_a_stop_string_ends_only_the_answer(said, stop, reasoning, text, model):
    ids = [*model.tokenizer.encode(said), END]
    reply = model.chat(TURNS, enable_thinking=True, stop=stop, logits_hook=forcing(ids))
    assert (reply.reasoning, reply.text, reply.finish_reason) == (reasoning, text, "stop")
    assert "Two" not in said or model.tokenizer.decode(reply.tokens).endswith("One\n\n")
    assert "".join(model.stream(TURNS, enable_thinking=True, stop=stop, logits_hook=forcing(ids))) == text


LONG = "word " * 400_000


@pytest.mark.parametrize(
    "use",
    [
        lambda model: model.generate(LONG),
        lambda model: model.score("a", [LONG]),
        lambda model: model.chat([{"role": "user", "content": LONG}]),
        lambda model: model.chat([*TURNS[1:2], {"role": "assistant", "content": LONG}, *TURNS[1:2]]),
        lambda model: model.chat(TURNS[1:3] * 5000),
    ],
)
def test_a_text_that_is_far_too_long_is_refused_unread(use, model, monkeypatch):
    monkeypatch.setattr(model.tokenizer, "_ids", encode := Mock(wraps=model.tokenizer._ids))
    with pytest.raises(gf.ArgumentError, match="must fit the context") as refusal:
        use(model)
    assert refusal.value.code == "context_length_exceeded"
    assert sum(len(call.args[1]) for call in encode.call_args_list) < 40_000
