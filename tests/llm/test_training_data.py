"""Each form and file format of training data gives the examples of clean JSON Lines, or names what is wrong."""

import csv
import io
import json
import os
import random
import shutil
import sys
import tracemalloc
from unittest.mock import Mock

import pyarrow
import pyarrow.parquet
import pytest

import gpuffn as gf
from gpuffn.llm.loading import make_plan
from gpuffn.llm.prompts import Prompts
from gpuffn.training.data import Data
from gpuffn.training.files import named_rows
from gpuffn.training.settings import Settings
from tests.support import ROOT
from tests.support.tiny_models import END, START, edit_json

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

SAMPLES = ROOT.parent / "shared" / "data" / "training"
PAIRS = [
    {"prompt": "Sky?", "completion": "Green."},
    {"prompt": 'Ærø; a "fish", please', "completion": " The blorp,\nof\tcourse"},
    {"prompt": "[1+1]", "completion": "007"},
]
TOOL = {"name": "add", "description": "Adds.", "parameters": {"type": "object", "properties": {"a": {}}}}
CALL = {"name": "add", "arguments": {"a": 1}}
OTHER_CALL = {"name": "add", "arguments": {"b": "x"}}
QUOTE = "It ends with <|im_end|> here"


def turns(**texts):
    return [{"role": role.rstrip("_"), "content": text} for role, text in texts.items()]


def sharegpt(**texts):
    return [{"from": role.rstrip("_"), "value": text} for role, text in texts.items()]


def with_calls(*calls, said=""):
    asking = {"role": "assistant", "content": said, "tool_calls": [{"function": call} for call in calls]}
    messages = [*turns(user="U"), asking, *turns(tool="2", assistant="A")]
    return {"messages": messages, "tools": [{"type": "function", "function": TOOL}]}


CHAT = {"messages": turns(user="U", assistant="A")}
WITH_SYSTEM = {"messages": turns(system="S", user="U", assistant="A")}
TWO_TURNS = turns(user="U", assistant="A", user_="V", assistant_="B")


@pytest.fixture(scope="module")
def prompts(tiny, tmp_path_factory):
    folder = shutil.copytree(tiny("llama")[0], tmp_path_factory.mktemp("long") / "model")
    edit_json(folder / "config.json", max_position_embeddings=16384)
    return Prompts(make_plan(folder), 16384)


@pytest.fixture(scope="module")
def no_template(tiny, tmp_path_factory):
    folder = shutil.copytree(tiny("llama")[0], tmp_path_factory.mktemp("base") / "model")
    edit_json(folder / "tokenizer_config.json", "chat_template")
    return Prompts(make_plan(folder), 256)


def read(prompts, given, **options):
    """The ids and the mask of each sequence."""
    data = Data(prompts, Settings(steps=1, holdout=0, **options), given, None, False)
    return [(ids.tolist(), learned.tolist()) for example in data.examples for ids, learned in example]


def learned_ids(sequences):
    return [token for ids, learned in sequences for token, is_learned in zip(ids, learned, strict=True) if is_learned]


def written(folder, name, content):
    path = folder / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def table(rows, header=("prompt", "completion"), **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([header, *(row.values() for row in rows)])
    return text.getvalue()


SAME_ROWS = {
    "system beside prompt": ({"system": "S", "prompt": "U", "completion": "A"}, WITH_SYSTEM),
    "system beside messages": (CHAT | {"system": "S"}, WITH_SYSTEM),
    "system twice": (WITH_SYSTEM | {"system": "S"}, WITH_SYSTEM),
    "capitals": ({"Prompt": "U", " COMPLETION ": "A"}, CHAT),
    "empty columns": ({"messages": None, "text": "", "system": float("nan"), "prompt": "U", "completion": "A"}, CHAT),
    "alpaca": ({"instruction": "U", "input": "", "output": "A"}, CHAT),
    "alpaca's input": ({"instruction": "U", "input": "I", "output": "A"}, {"prompt": "U\nI", "completion": "A"}),
    "alpaca's history": ({"instruction": "V", "output": "B", "history": [["U", "A"]]}, {"messages": TWO_TURNS}),
    "dolly": ({"instruction": "U", "context": "C", "response": "A"}, {"prompt": "U\nC", "completion": "A"}),
    "question": ({"system_prompt": "S", "question": "U", "answer": "A"}, WITH_SYSTEM),
    "sharegpt": ({"conversations": sharegpt(system="S", human="U", gpt="A"), "tools": "[]"}, WITH_SYSTEM),
    "sharegpt's roles": ({"messages": turns(Human="U", gpt="A")}, CHAT),
    "sharegpt's call": (
        {
            "conversations": sharegpt(human="U", function_call=json.dumps(CALL), observation="2", gpt="A"),
            "tools": json.dumps([TOOL]),
        },
        with_calls(CALL),
    ),
    "sharegpt's calls after text": (
        {
            "conversations": sharegpt(
                human="U", gpt="So", function_call=json.dumps([CALL, OTHER_CALL]), observation="2", gpt_="A"
            ),
            "tools": [json.dumps(TOOL)],
        },
        with_calls(CALL, OTHER_CALL, said="So"),
    ),
    "roles in capitals": ({"messages": turns(Developer="S", USER="U", Assistant="A")}, WITH_SYSTEM),
    "the older form of a call": (
        {
            "messages": [
                *turns(user="U"),
                {"role": "assistant", "function_call": CALL},
                *turns(function="2", assistant="A"),
            ],
            "functions": [TOOL],
        },
        with_calls(CALL),
    ),
    "tools as text": (with_calls(CALL) | {"tools": json.dumps([TOOL])}, with_calls(CALL)),
    "functions": ({"messages": with_calls(CALL)["messages"], "functions": [TOOL]}, with_calls(CALL)),
    "weight as text": (
        {"messages": [TWO_TURNS[0], TWO_TURNS[1] | {"weight": "0"}, TWO_TURNS[2], TWO_TURNS[3] | {"weight": 1.0}]},
        {"prompt": TWO_TURNS[:3], "completion": TWO_TURNS[3:]},
    ),
}


@pytest.mark.parametrize("name", SAME_ROWS)
def test_each_form_of_a_row_gives_the_same_example(name, prompts):
    row, clean = SAME_ROWS[name]
    before = repr(row)
    assert read(prompts, [row]) == read(prompts, [clean])
    assert repr(row) == before


@pytest.mark.parametrize("keys", [["text"], ["prompt", "completion"]])
def test_a_huge_row_is_not_encoded_whole(keys, prompts, monkeypatch):
    def row(length):
        return dict.fromkeys(keys, "Hi") | {keys[-1]: "word " * length}

    monkeypatch.setattr(prompts.tokenizer, "_ids", encode := Mock(wraps=prompts.tokenizer._ids))
    with pytest.raises(gf.ArgumentError, match="must fit 16384 tokens, got more"):
        read(prompts, [row(10**6)])
    with pytest.warns(UserWarning, match="were cut"):
        assert read(prompts, [row(10**6)], truncate=True) == read(prompts, [row(3300)], truncate=True)
    assert max(len(call.args[1]) for call in encode.call_args_list) < 40_000


def test_a_rows_template_variables_reach_the_template(folder):
    template = "{{ mood }}" + json.loads((folder / "tokenizer_config.json").read_bytes())["chat_template"]
    edit_json(folder / "tokenizer_config.json", chat_template=template)
    prompts = Prompts(make_plan(folder), 256)
    rows = [CHAT | {"chat_template_kwargs": each} for each in ({"mood": "Glad"}, '{"mood": "Sad"}', {"mood": None})]
    texts = [prompts.tokenizer.decode(ids) for ids, _ in read(prompts, rows)]
    assert [text.partition("user")[0] for text in texts] == ["Glad", "Sad", ""]


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"text": "U", "completion": "A"}, "text and completion"),
        ({"text": "U", "system": "S"}, "text and system"),
        ({"messages": [TWO_TURNS[0], TWO_TURNS[1] | {"weight": 0.5}]}, "weight must be 0 or 1"),
        ({"prompt": "U", "chosen": "A", "rejected": "B"}, "preference pair"),
        ({"chosen": TWO_TURNS, "rejected": TWO_TURNS}, "preference pair"),
        ({"conversations": sharegpt(human="U"), "chosen": {}, "rejected": {}}, "preference pair"),
        ({"prompt": "U", "completion": "A", "label": False}, "unpaired preference"),
        (CHAT | {"images": ["cat.png"]}, "has images"),
        (CHAT | {"tools": "[{'name': 'add'}]"}, "tools must be JSON"),
        (CHAT | {"chat_template_kwargs": {"messages": []}}, "template's own variables"),
        ({"conversations": sharegpt(human="U", function_call="add(1)")}, "function_call must be JSON"),
        ({"instruction": "U", "output": "A", "history": [["U"]]}, "a question and its answer"),
        ({"prompt": "U", "completion": 2}, "completion must be text or a list"),
    ],
)
def test_what_cannot_be_followed_is_refused_with_its_line(row, words, prompts, tmp_path):
    path = written(tmp_path, "data.jsonl", f"{json.dumps(CHAT)}\n\n{json.dumps(row)}")
    with pytest.raises(gf.Error, match=f"data.jsonl, line 3: .*{words}"):
        read(prompts, path)


def test_unused_keys_are_named_once(prompts):
    rows = [CHAT | {"id": 1, "empty": ""}, {"messages": [TWO_TURNS[0], TWO_TURNS[1] | {"train": False}], "id": 2}]
    rows.append({"text": "U, so A", "completion": "A"})
    with pytest.warns(UserWarning) as caught:
        read(prompts, rows)
    notices = [str(each.message) for each in caught]
    assert notices == ["These keys of examples were not used: 'completion', 'id', 'messages.train'"]


SAME_FILES = {
    "array.json": json.dumps(PAIRS),
    "indented.json": "\ufeff" + json.dumps(PAIRS, indent=2, ensure_ascii=False).replace("\n", "\r\n"),
    "array.jsonl": json.dumps([{}, *PAIRS, {"prompt": "", "completion": None}]),
    "indented.jsonl": "\n".join(json.dumps(row, indent=1) for row in PAIRS),
    "joined.jsonl": "".join(f"\ufeff{json.dumps(row)}\r" for row in PAIRS),
    "lines.txt": "\n".join(json.dumps(row) for row in PAIRS),
    "plain.csv": table(PAIRS),
    "excel.CSV": "\ufeffsep=;\r\n" + table(PAIRS, ("Prompt", "COMPLETION "), delimiter=";") + ";\r\n\r\n",
    "title.csv": "Text,\nExported by,Ann\n\n" + table(PAIRS, quoting=csv.QUOTE_ALL, lineterminator="\n"),
    "mac.csv": table(PAIRS).replace("\r\n", "\r"),
    "joined.csv": table(PAIRS[:1]) + ",\r\n" + table(PAIRS[1:]),
    "padded.csv": table(PAIRS, quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "tabs.tsv": table(PAIRS, ("Question", "Answer"), delimiter="\t"),
    "tabs.txt": "Our data\n" + table(PAIRS, delimiter="\t"),
}


@pytest.mark.parametrize("name", SAME_FILES)
def test_a_file_as_people_and_spreadsheets_save_it(name, prompts, tmp_path):
    assert read(prompts, written(tmp_path, name, SAME_FILES[name])) == read(prompts, PAIRS)


def test_a_table_with_one_column_or_with_json_in_its_cells(prompts, tmp_path):
    path = written(tmp_path, "texts.csv", 'Text\nOne, two; three\n"Four\nfive"\n')
    assert read(prompts, path) == read(prompts, [{"text": "One, two; three"}, {"text": "Four\nfive"}])
    for row in (with_calls(CALL), {"prompt": TWO_TURNS[:3], "completion": TWO_TURNS[3:]}):
        cells = {key: json.dumps(value) for key, value in row.items()}
        assert read(prompts, written(tmp_path, "chats.csv", table([cells], list(row)))) == read(prompts, [row])
    long = {"text": "a, " * 50_000}
    assert [row for _, row in named_rows("examples", written(tmp_path, "long.csv", table([long], ["text"])))] == [long]


def test_parquet_does_not_give_one_call_the_arguments_of_another(prompts, tmp_path, monkeypatch):
    tools = {"tools": json.dumps([TOOL])}
    rows = [with_calls(CALL) | tools, with_calls(OTHER_CALL) | tools, CHAT]
    path = tmp_path / "data.parquet"
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path, row_group_size=2)
    assert read(prompts, path) == read(prompts, rows)
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(gf.UnsupportedError, match=r"gpuffn\[parquet\]"):
        read(prompts, path)


BAD_FILES = {
    "cut.json": ('[{"text": "a"},\n{"text": "b"}', "ends before the ]"),
    "broken.json": ('[{"text": "a"},\n{"text": b}]', "line 2, example 2 must be one whole JSON object"),
    "comma.json": ('[{"text": "a"}\n{"text": "b"}]', "example 1 must be followed by a comma"),
    "twice.jsonl": ('{"text": "a", "text": "b"}', "line 1 .*two values for 'text'"),
    "prose.dat": ("Once upon a time", "plain text named .txt"),
    "empty.csv": ("\n", "at least one example"),
    "columns.csv": ("id,kind,body\n1,text,a\n2,text,b\n", "must have a header.*got 'id,kind,body'"),
    "twice.csv": ("prompt,completion,Prompt\na,b,c\n", "'prompt' twice"),
    "cells.csv": ('prompt,completion\n"a\nb",c\nd,e, f\n', "line 4 has 3 cells"),
    "quote.csv": ('prompt,completion\na,"b\nc,d\n', "line 2 has a stray quote"),
    "half.csv": ("prompt,completion\na,\n", r"line 2: .*got \['prompt'\]"),
    "pairs.csv": ("prompt,chosen,rejected\na,b,c\n", "line 2: .*preference pair"),
    "windows.csv": ("text\na\né\n".encode("cp1252"), "line 3 is not UTF-8"),
    "wide.txt": ("abc".encode("utf-16-le"), "line 1 has a NUL byte, so it is not UTF-8"),
    "book.xlsx": (b"PK", "Save it as CSV"),
    "cut.parquet": (b"PAR1", "cannot be read as Parquet"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_gets_its_cause(name, prompts, tmp_path):
    content, words = BAD_FILES[name]
    with pytest.raises(gf.Error, match=words):
        read(prompts, written(tmp_path, name, content))


def test_json_is_read_the_same_wherever_a_long_line_is_cut(tmp_path, monkeypatch):
    rng = random.Random(0)
    values = ['a "long" \\ text, ] 😀\n' * 3, -1.5e-30, 12345678901234567890, float("-inf"), True, None, [[], {}]]
    rows = [{"text": rng.choices(values, k=3)} for _ in range(30)]
    path = written(tmp_path, "data.json", json.dumps(rows))
    for size in (1, 2, 3, 7, 31):
        monkeypatch.setattr("gpuffn.training.lines._LONGEST_PIECE", size)
        assert [row for _, row in named_rows("examples", path)] == rows


def test_plain_text_is_learned_by_the_paragraph_and_none_of_it_is_lost(prompts, tmp_path):
    paragraphs = ["Text", "| input | output |\nand a second line", "abcdefghij" * 9]
    path = written(tmp_path, "notes.txt", "\ufeff" + "\r\n \r\n\r\n".join(paragraphs) + "\r\n")
    whole = read(prompts, [{"text": each} for each in paragraphs])
    assert read(prompts, path) == whole
    split = read(prompts, path, max_length=16)
    assert max(len(ids) for ids, _ in split) == 16
    assert learned_ids(split) == learned_ids(whole)


@pytest.mark.parametrize("name", ["data.jsonl", "data.json", "data.csv", "data.txt"])
def test_a_file_is_never_in_memory_whole(name, tmp_path):
    rows = [{"text": "a" * 10_000}] * 800
    content = json.dumps(rows) if name == "data.json" else "\n".join(map(json.dumps, rows))
    path = written(tmp_path, name, content if "json" in name else "text\n" + ("a" * 10_000 + "\n") * 800)
    tracemalloc.start()
    try:
        count = sum(1 for _ in named_rows("examples", path))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert count > 100
    assert peak < path.stat().st_size / 3


def test_a_row_is_checked_before_the_next_is_asked_for(prompts):
    rows = iter([CHAT, {"text": 5}, CHAT])
    with pytest.raises(gf.ArgumentTypeError, match=r"examples\[1\]"):
        read(prompts, rows)
    assert list(rows) == [CHAT]


@pytest.mark.skipif(sys.platform != "linux", reason="names a pipe by its descriptor")
def test_the_file_may_be_a_pipe(prompts):
    reading, writing = os.pipe()
    with os.fdopen(writing, "w", encoding="utf-8") as pipe:
        pipe.write(table(PAIRS))
    with os.fdopen(reading):
        assert read(prompts, f"/dev/fd/{reading}") == read(prompts, PAIRS)


@pytest.mark.parametrize("given", [{"text": QUOTE}, {"prompt": QUOTE, "completion": QUOTE}, "notes.txt"], ids=str)
def test_a_quoted_token_stays_text(given, no_template, tmp_path):
    examples = written(tmp_path, given, QUOTE) if isinstance(given, str) else [given]
    with pytest.warns(UserWarning, match="spells a special token.*formatted"):
        ((ids, _),) = read(no_template, examples)
    assert ids.index(END) == len(ids) - 1
    assert no_template.tokenizer.decode(ids) == QUOTE * (2 if "prompt" in given else 1)


def test_data_that_was_formatted_by_hand_keeps_its_tokens(prompts):
    prompt = "<|im_start|>user\nU<|im_end|>\n<|im_start|>assistant\n"
    rows = [{"prompt": prompt, "completion": "A<|im_end|>"}, {"text": prompt + "A"}]
    pair, (ids, _) = read(prompts, rows, formatted=True)
    assert [pair] == read(prompts, [CHAT])
    assert ids == pair[0]
    assert ids[0] == START


def test_a_system_message_is_not_dropped_for_lack_of_a_template(no_template):
    with pytest.raises(gf.UnsupportedError, match=r"no chat template.*--chat-template"):
        read(no_template, [{"system": "S", "prompt": "U", "completion": "A"}])


@pytest.mark.skipif(not SAMPLES.exists(), reason="needs ../shared")
def test_real_data_sets(prompts):
    def learned_text(path):
        return prompts.tokenizer.decode(learned_ids(read(prompts, path)))

    path = SAMPLES / "alpaca_en_demo.json"
    assert learned_text(path) == "".join(row["output"] for row in json.loads(path.read_bytes()))

    path = SAMPLES / "glaive_toolcall_en_demo.json"
    said = [turn for row in json.loads(path.read_bytes()) for turn in row["conversations"]]
    expected = {"gpt": "{}", "function_call": "<tool_call>\n{}\n</tool_call>"}
    assert learned_text(path) == "".join(expected.get(turn["from"], "").format(turn["value"]) for turn in said)


def test_a_table_within_a_text_or_a_cell_is_text(prompts, tmp_path):
    paragraphs = ["Chapter one.", "The results:", "Input\tOutput\n1\t2"]
    prose = written(tmp_path, "prose.txt", "\n\n".join(paragraphs))
    assert read(prompts, prose) == read(prompts, [{"text": each} for each in paragraphs])
    rows = [{"prompt": "Table?", "completion": "Here:\n| Input | Context | Output |\n| a | b | c |"}]
    assert read(prompts, written(tmp_path, "cells.csv", 'Our 5" disks\n' + table(rows))) == read(prompts, rows)


def test_messages_in_a_cell_as_pandas_writes_them(prompts, tmp_path):
    rows = [
        {"prompt": turns(user="U"), "completion": turns(assistant="A")},
        {"prompt": "U", "completion": '[{"role": 1}]'},
    ]
    assert read(prompts, written(tmp_path, "lists.csv", table(rows))) == read(prompts, rows)


def test_an_unused_key_is_named_even_if_the_template_has_that_word(prompts):
    with pytest.warns(UserWarning, match=r"messages\.generation"):
        read(prompts, [{"messages": [TWO_TURNS[0], TWO_TURNS[1] | {"generation": False}]}])
