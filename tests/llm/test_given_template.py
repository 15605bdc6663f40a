"""`chat_template=` takes the place of a checkpoint's own templates."""

import json

import pytest
import transformers
import typer
from typer.testing import CliRunner

import gpuffn as gf
from gpuffn.cli.run import run
from gpuffn.ray import Generate
from tests.support.gguf_writer import write_gguf
from tests.support.loras import with_peft
from tests.support.tiny_models import END, SPECIALS, edit_json
from tests.support.tools import WEATHER

HELLO = [{"role": "user", "content": "Hello"}]
GIVEN = "{% for message in messages %}\nQ: {{ message.content }}\n{% endfor %}\nA:"


def prompt_of(tokenizer, **options):
    return tokenizer.decode(tokenizer.encode_chat(HELLO, **options), skip_special_tokens=False)


@pytest.mark.parametrize("kind", ["folder", "gguf"])
def test_a_template_is_the_same_as_text_and_in_any_file(kind, folder, tmp_path):
    source = folder if kind == "folder" else write_gguf(folder, tmp_path / "tiny.gguf")
    oracle = transformers.AutoTokenizer.from_pretrained(folder)
    expected = oracle.apply_chat_template(HELLO, chat_template=GIVEN, tokenize=False)
    from_windows = "\ufeff" + GIVEN.replace("\n", "\r\n")
    files = {"clean.jinja": GIVEN, "windows.txt": from_windows, "config.json": json.dumps({"chat_template": GIVEN})}
    for name, text in files.items():
        (tmp_path / name).write_bytes(text.encode())
    for given in [GIVEN, from_windows, str(tmp_path / "clean.jinja"), *(tmp_path / name for name in files)]:
        tokenizer = gf.load_tokenizer(source, chat_template=given)
        assert tokenizer.chat_template == GIVEN
        assert prompt_of(tokenizer) == expected


def test_a_named_template_brings_the_end_of_its_turns(folder):
    edit_json(folder / "tokenizer_config.json", "chat_template", eos_token=SPECIALS[0])
    tokenizer = gf.load_tokenizer(folder, chat_template="chatml")
    assert prompt_of(tokenizer) == "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"
    assert END in tokenizer.end_ids


@pytest.mark.parametrize(
    ("given", "kind", "words"),
    [
        ("chatlm", gf.MissingFileError, "chatml, gemma.*got 'chatlm'"),
        ("templates/mine.jinja", gf.MissingFileError, "templates/mine.jinja"),
        ("", gf.MissingFileError, "chat_template must be"),
        ("{{ .System }} {{ .Prompt }}", gf.ArgumentError, "Jinja template that reads messages"),
        ("{% for message in messages %}", gf.ArgumentError, "chat_template cannot be used"),
        (5, gf.ArgumentTypeError, "chat_template must be"),
    ],
)
def test_what_is_no_template_is_refused_at_once(given, kind, words, tiny):
    with pytest.raises(kind, match=words):
        gf.load(tiny("llama")[0], chat_template=given)


def test_a_file_that_holds_no_template_is_refused(tiny):
    folder = tiny("llama")[0]
    with pytest.raises(gf.FileError, match="chat_template must be text, and is missing"):
        gf.load_tokenizer(folder, chat_template=folder / "config.json")


def test_the_checkpoints_other_templates_give_way_too(folder):
    own = [{"name": "default", "template": "own {{ messages }}"}, {"name": "tool_use", "template": "own {{ tools }}"}]
    response = {"fields": {"content": {"open": "<answer>"}}}
    edit_json(folder / "tokenizer_config.json", chat_template=own, response_template=response)
    tokenizer = gf.load_tokenizer(folder, chat_template=GIVEN)
    assert prompt_of(tokenizer, tools=[WEATHER]).endswith("Hello\nA:")
    assert not tokenizer.template.templates.response


def test_a_template_that_renders_only_with_tools_is_taken(tiny):
    calls = '{% for call in messages[-1].tool_calls %}<tool_call>{"arguments": {}}</tool_call>{% endfor %}'
    given = "{% for tool in tools %}{{ tool.function.name }} {% endfor %}" + calls + GIVEN
    assert "get_weather" in prompt_of(gf.load_tokenizer(tiny("llama")[0], chat_template=given), tools=[WEATHER])


def test_a_command_and_ray_use_it(tiny):
    folder = tiny("llama")[0]
    expected = gf.load(folder).generate("Q: Hello\nA:", max_tokens=4).text
    app = typer.Typer()
    app.command()(run)
    done = CliRunner().invoke(app, [str(folder), "Hello", "--max-tokens", "4", "--chat-template", GIVEN])
    assert done.stdout_bytes.decode() == expected + "\n"
    step = Generate(folder, chat=True, chat_template=GIVEN, adapter=gf.default_device().info, max_tokens=4)
    assert list(step({"prompt": ["Hello"]})["text"]) == [expected]


def test_a_saved_lora_keeps_the_template_that_it_was_given(tiny, tmp_path):
    folder, base = tiny("llama")
    with_peft(base, tmp_path / "lora")
    gf.load(folder, lora=tmp_path / "lora", chat_template=GIVEN).save_lora(tmp_path / "saved")
    assert gf.load_tokenizer(tmp_path / "saved").chat_template == GIVEN
    assert "<|im_start|>" in prompt_of(gf.load_tokenizer(tmp_path / "saved", chat_template="chatml"))
    gf.load(folder, lora=tmp_path / "lora").save_lora(tmp_path / "saved", overwrite=True)
    assert gf.load_tokenizer(tmp_path / "saved").chat_template == gf.load_tokenizer(folder).chat_template
