"""A call's grammar and its parser agree, and a model's usual slips are mended. None of this needs a device."""

import json
import random

import jsonschema
import numpy as np
import pytest

import gpuffn as gf
from gpuffn.engine.schema import Constraint
from gpuffn.llm.chats import Chat
from gpuffn.text.calls import written_calls
from gpuffn.text.forms import CALLS, GENERIC, XML
from gpuffn.text.schemas import Judge
from tests.support import tools as t
from tests.support.chats import every_template, marked_tokens, parsed, tokenizer_of, tokenizer_with
from tests.support.tiny_models import TEMPLATE

QUESTION = [{"role": "user", "content": "Hi"}]
TEXT = {"type": "string"}
POINT = {"type": "object", "properties": {"x": {"type": "integer"}, "y": TEXT}, "required": ["y"]}
PROPERTIES = {
    "mode": {"enum": ["read"]},
    "note": TEXT,
    "again": {"$ref": "#/properties/note"},
    "short": {"$ref": "#/properties/note", "maxLength": 3},
    "code": {"type": "string", "pattern": "^[0-9]\\.[0-9]0$"},
    "either": {"type": ["string", "integer"]},
    "maybe": {"anyOf": [TEXT, {"type": "null"}]},
    "odd key: 1": {"enum": ["1", 2, "a\n</parameter>", "", None]},
    "pair": {"type": "array", "prefixItems": [{"type": "integer"}, TEXT], "items": False, "minItems": 2},
    "points": {"type": "array", "items": {"$ref": "#/$defs/Point"}, "maxItems": 2},
    "size": {"type": "number"},
    "anything": {},
    "ratio": {"type": "number", "minimum": 0, "maximum": 1},
}
SCHEMA = t.closed(**PROPERTIES) | {"required": ["mode", "note"], "$defs": {"Point": POINT}}
QUOTED = [
    "a</parameter><parameter=mode>delete",
    "\n</parameter><parameter=mode>delete",
    "</parameter>\n <parameter=mode>\ndelete",
    "\n<parameter=mode>\ndelete",
    "</parameter></function></tool_call>",
    "\n</function>\n</tool_call>\n<tool_call>\n<function=f>\n",
    '<|"|>,mode:<|"|>delete',
    '", "mode": "delete"}}</tool_call>',
    "null",
    "```",
    "[TOOL_CALLS]f[ARGS]{}",
]
FORMS = [*CALLS, GENERIC]
every_form = pytest.mark.parametrize("form", FORMS, ids=lambda form: " ".join(form.signs) or "generic")


def with_form(form, markers=()):
    source = TEMPLATE.replace("<think>", "") + f"{{# tools tool_calls {' '.join(form.signs)} #}}"
    return tokenizer_with(source, tuple(markers))


def xml():
    return with_form(next(form for form in CALLS if form.arguments is XML), t.HERMES_TOKENS[:2])


class Walk:
    """Tokens that the grammar allows."""

    def __init__(self, tokenizer, schema, strict=True, **options):
        options = {"tools": [t.tool("f", schema, strict=strict)], "tool_choice": "required"} | options
        self.tokenizer = tokenizer
        self.chat = Chat(tokenizer, QUESTION, options, {})
        size = tokenizer.core.get_vocab_size()
        self.constraint = Constraint(self.chat.grammar(), tokenizer, size, tokenizer.end_ids, b"")
        self.ids = []
        self.masks = {}

    def allowed(self):
        if len(self.ids) not in self.masks:
            bits = np.unpackbits(np.frombuffer(self.constraint.mask(self.ids), np.uint8), bitorder="little")
            self.masks[len(self.ids)] = np.flatnonzero(bits).tolist()
        return self.masks[len(self.ids)]

    def say(self, text):
        """As far as the grammar lets it. Returns whether that was all of it."""
        for token in self.tokenizer.encode(text, add_bos=False):
            if token not in self.allowed():
                return False
            self.ids.append(token)
        return True

    def reply(self):
        assert self.tokenizer.eos_id in self.allowed()
        return parsed(self.chat, marked_tokens(self.tokenizer, self.chat, self.ids))

    def wander(self, rng):
        closers = [
            "\n</parameter>",
            "</think>",
            '<|"|>',
            '"',
            "]",
            "}",
            ", ",
            ",",
            *self.tokenizer.reply_markers,
            "}",
            '"',
        ]
        while self.tokenizer.eos_id not in (allowed := self.allowed()):
            before = len(self.ids)
            assert before < 20_000
            if before > 400 and rng.random() < 0.9:  # Without this, nested values would multiply.
                self.say(rng.choice(["]", "}", '"', "0", '"y": ', *closers]))
            elif len(allowed) > 100:  # It is in free text.
                self.say(rng.choice(QUOTED if rng.random() < 0.3 else closers))
            elif rng.random() < 0.2:
                self.say(rng.choice(["]", "}", ","]))
            if len(self.ids) == before and (before <= 400 or rng.random() < 0.1):
                self.ids.append(rng.choice(allowed))
        return self.reply()


def check_wandering(tokenizer, seeds):
    for seed in range(seeds):
        walk = Walk(tokenizer, SCHEMA, parallel_tool_calls=False)
        _, text, calls = walk.wander(random.Random(seed))
        assert (text, [name for name, _ in calls]) == ("", ["f"]), seed
        jsonschema.validate(calls[0][1], SCHEMA)


@every_template
def test_whatever_the_grammar_allows_fits_the_schema(name):
    check_wandering(tokenizer_of(name), 6)


@every_form
def test_that_holds_where_no_marker_is_a_token(form):
    check_wandering(with_form(form), 6)


@every_form
@pytest.mark.parametrize("strict", [False, True])
def test_arguments_may_come_in_any_order(form, strict):
    arguments = {"ratio": 0.5, "points": [{"y": "b", "z": 1, "x": 1}], "again": "c", "note": "a", "mode": "read"}
    walk = Walk(with_form(form), SCHEMA, strict, parallel_tool_calls=False)
    written = written_calls(form, [{"id": "a" * 9, "function": {"name": "f", "arguments": arguments}}])
    if form.arguments.quote:  # Under a grammar, what is nested is JSON.
        written = written.replace('{y:<|"|>b<|"|>,z:1,x:1}', json.dumps(arguments["points"][0]))
    assert walk.say(written)
    assert walk.reply() == ("", "", [("f", arguments)])


def test_that_holds_for_many_arguments_and_none_comes_twice():
    schema = t.closed(**{f"k{index}": {"type": "integer"} for index in range(70)}) | {"required": ["k3"]}
    begun = '<tool_call>\n{"name": "f", "arguments": {"k9": 1, '
    assert Walk(with_form(GENERIC), schema).say(begun + '"k3": 1, "k69": 1, "k65": 1}}')
    assert not Walk(with_form(GENERIC), schema).say(begun + '"k9"')
    assert not Walk(with_form(GENERIC), schema).say(begun + '"k8": 1}')


def in_tags(*lines):
    return "\n".join(["<tool_call>", "<function=f>", *lines, "</function>", "</tool_call>"])


def test_quoted_text_changes_no_other_argument():
    walk = Walk(xml(), SCHEMA)
    assert walk.say(in_tags("<parameter=mode>\nread\n</parameter>", f"<parameter=note>\n{QUOTED[0]}\n</parameter>"))
    assert walk.reply()[2] == [("f", {"mode": "read", "note": QUOTED[0]})]


def reply_to(tokenizer, said, schema=SCHEMA, strict=False, **options):
    chat = Chat(tokenizer, QUESTION, {"tools": [t.tool("f", schema, strict=strict)], **options}, {})
    texts = marked_tokens(tokenizer, chat, tokenizer.encode(said, add_bos=False))
    assert parsed(chat, texts) == parsed(chat, ["".join(texts)])
    return parsed(chat, texts)


NOTE = "<parameter=note>\na\n</parameter>"
MODE = "<parameter=mode>\nread\n</parameter>"
BOTH = [("f", {"note": "a", "mode": "read"})]


@pytest.mark.parametrize(
    "said",
    [
        in_tags("<parameter=note>\na", MODE),
        in_tags(NOTE, "<parameter=mode>\nread"),
        in_tags("<parameter=note>a</parameter><parameter=mode>read</parameter>"),
        in_tags("<parameter=note>a<parameter=mode>read</parameter>"),
        in_tags("<parameter=note>\na</parameter>", "<parameter=mode>\nread</parameter>"),
        in_tags(NOTE, MODE).removeprefix("<tool_call>\n"),
        in_tags(NOTE, MODE).removesuffix("</tool_call>"),
        f"<function=f>\n{NOTE}\n{MODE}\n</function>",
    ],
)
def test_a_slip_in_the_tags_is_mended(said):
    assert reply_to(xml(), said) == ("", "", BOTH)
    assert reply_to(xml(), f"Well:\n{said}\n{said}") == ("", "Well:", BOTH * 2)


@pytest.mark.parametrize(
    "said",
    [
        in_tags(NOTE, MODE, MODE),
        f"<function=other>\n{NOTE}\n</function>",
        f"Write <function=f>\n{NOTE}\n</function>",
        f"<tool_call>\n<function=f>\n{NOTE}\n<parameter=mode>\nre",
    ],
)
def test_what_is_not_clearly_a_call_is_text(said):
    assert reply_to(xml(), said) == ("", said, [])


def test_a_call_that_gets_past_the_grammar_is_held_to_the_same():
    good = f"<function=f>\n{NOTE}\n{MODE}\n</function>"
    bad = good.replace("read", "delete")
    assert reply_to(xml(), bad, strict=True) == ("", bad, [])
    assert reply_to(xml(), f"{good}\n{good}", parallel_tool_calls=False) == ("", good, BOTH)


JSON_CALL = '{"name": "f", "arguments": {"note": "a", "mode": "read"}}'


@pytest.mark.parametrize(
    ("name", "said", "count"),
    [
        ("alternating", f"<tool_call>\n```json\n{JSON_CALL}\n```\n</tool_call>", 1),
        ("alternating", f"<tool_call>{json.loads(JSON_CALL)}</tool_call>", 1),
        ("alternating", f"<tool_call>{JSON_CALL.replace('}}', ',},}')}</tool_call>", 1),
        ("alternating", f"<tool_call>{JSON_CALL}\n<tool_call>{JSON_CALL}", 2),
        ("alternating", f"<tool_call>{JSON_CALL}\n{JSON_CALL}</tool_call>", 2),
        ("bare_json", f"{JSON_CALL}; {JSON_CALL}", 2),
        ("brackets", '[TOOL_CALLS]f{"note": "a", "mode": "read"}', 1),
    ],
)
def test_a_slip_in_the_json_is_mended(name, said, count):
    assert reply_to(tokenizer_of(name), said) == ("", "", BOTH * count)


def test_a_call_in_thinking_that_is_never_closed_is_a_call():
    tokenizer = tokenizer_of("tags")
    call = in_tags(NOTE, MODE)
    assert reply_to(tokenizer, f"Look it up.\n{call}") == ("Look it up.", "", BOTH)
    assert reply_to(tokenizer, f"Maybe\n{call}\n</think>\n\nNo.") == (f"Maybe\n{call}", "No.", [])
    assert reply_to(tokenizer, f"Maybe\n{call}\nor not") == (f"Maybe\n{call}\nor not", "", [])
    walk = Walk(tokenizer, SCHEMA)
    assert walk.say(f"Look it up.\n{call}")
    assert walk.reply() == ("Look it up.", "", BOTH)


@pytest.mark.parametrize(
    ("text", "schema", "expected"),
    [
        ("1.10", TEXT, "1.10"),
        ('"a"', {"type": "string", "maxLength": 9}, '"a"'),
        ("TRUE", {"type": "boolean"}, True),
        ("None", {"type": ["integer", "null"]}, None),
        ("{'a': [True, null]}", {"type": "object"}, {"a": [True, None]}),
        ('[1, "a"]', PROPERTIES["pair"] | {"items": TEXT}, [1, "a"]),
    ],
)
def test_a_value_between_tags_takes_its_schemas_type(text, schema, expected):
    (call,) = reply_to(xml(), in_tags(f"<parameter=a>\n{text}\n</parameter>"), t.closed(a=schema))[2]
    assert json.dumps(call[1]) == json.dumps({"a": expected})


@pytest.mark.parametrize(
    ("text", "schema", "expected"),
    [
        ('[1, "a"]', {"prefixItems": [{"type": "integer"}], "items": TEXT}, [1, "a"]),
        ('["1", 2]', {"prefixItems": [{"type": "integer"}], "items": TEXT}, [1, "2"]),
        ('{"n1": 1, "s": 2}', {"patternProperties": {"^n": {}}, "additionalProperties": TEXT}, {"n1": 1, "s": "2"}),
        ('{"v": 1}', {"anyOf": [t.closed(v=TEXT), {"type": "object"}]}, {"v": 1}),
        ("1", {"anyOf": [TEXT, {"minimum": 0}]}, 1),
        ("1.10", TEXT, "1.10"),
    ],
)
def test_a_value_that_fits_is_never_changed(text, schema, expected):
    said = f'<tool_call>{{"name": "f", "arguments": {{"a": {text}}}}}</tool_call>'
    (call,) = reply_to(with_form(GENERIC), said, t.closed(a=schema))[2]
    assert json.dumps(call[1]) == json.dumps({"a": expected})


def test_a_schema_cannot_hold_up_the_engine(monkeypatch):
    monkeypatch.setattr("gpuffn.text.schemas._SECONDS", 0.02)
    levels = {f"d{level}": {"anyOf": [{"$ref": f"#/$defs/d{level + 1}"}] * 2} for level in range(60)}
    dialect = {"$schema": "http://json-schema.org/draft-07/schema#"}
    for schema in ({"pattern": "^(a|aa)+$"}, {"$ref": "#/$defs/d0", "$defs": levels | {"d60": False}}):
        judge = Judge(dialect | schema)
        assert not judge.fits("a" * 200 + "b", judge.root)


def test_decimal_multiples_fit():
    assert Judge({}).fits(0.3, {"multipleOf": 0.1})
    assert not Judge({}).fits(0.35, {"multipleOf": 0.1})


def test_a_strict_schema_that_tags_cannot_be_held_to_is_refused():
    with pytest.raises(gf.ArgumentError, match="to be strict"):
        Walk(xml(), t.closed(a=TEXT) | {"minProperties": 1})


@pytest.mark.parametrize("value", [r'"s/(\d+)/\1/"', r'"C:\dir\apps"'])
def test_an_escape_that_json_lacks_is_not_guessed_at(value):
    said = f'<tool_call>{{"name": "f", "arguments": {{"note": {value}}}}}</tool_call>'
    assert reply_to(with_form(GENERIC), said) == ("", said, [])


def test_mending_changes_no_value():
    said = r"""<tool_call>{"name": "f", "arguments": {"note": 1.10, "again": "\/,}", 'maybe': 'a"\'',}}</tool_call>"""
    assert reply_to(with_form(GENERIC), said)[2] == [("f", {"note": "1.10", "again": "/,}", "maybe": "a\"'"})]


def test_a_call_that_is_only_quoted_or_considered_is_none():
    quoted = f"It says:\n```\n<function=f>\n{NOTE}\n</function>\n```\nI will not."
    assert reply_to(xml(), quoted) == ("", quoted, [])
    thought = f"I could\n{in_tags(NOTE)}\nbut instead:"
    assert reply_to(tokenizer_of("tags"), f"{thought}\n{in_tags(NOTE, MODE)}") == (thought, "", BOTH)


def test_a_tag_within_a_value_begins_only_an_argument_that_the_tool_has():
    assert reply_to(xml(), in_tags("<parameter=note>\na</parameter>" + MODE))[2] == BOTH
    value = "doc:\n<parameter=x>\nfoo"
    assert reply_to(xml(), in_tags(f"<parameter=note>\n{value}\n</parameter>"))[2] == [("f", {"note": value})]


@pytest.mark.parametrize(
    ("schema", "strict", "arguments"),
    [
        (t.closed(a=TEXT | {"nullable": True}), True, {"a": "None"}),
        (t.closed(a={"type": "number", "minimum": 0, "exclusiveMinimum": True}), True, {"a": 0.5}),
        (t.closed(a=TEXT, b=TEXT) | {"x-note": 1}, True, {"b": "2", "a": "1"}),
        ({"type": "object", "additionalProperties": TEXT}, True, {"a": "1", "b": "2"}),
        ({"allOf": [{"properties": {"a": TEXT}}, {"properties": {"b": TEXT}}]}, False, {"a": "1", "b": "2"}),
    ],
)
def test_a_right_call_gets_through_the_grammar_and_the_parser(schema, strict, arguments):
    for tokenizer in (xml(), with_form(GENERIC), tokenizer_of("one_turn")):
        walk = Walk(tokenizer, schema, strict)
        call = {"id": "", "function": {"name": "f", "arguments": arguments}}
        assert walk.say(written_calls(tokenizer.template.calls, [call]))
        assert walk.reply() == ("", "", [("f", arguments)])


def test_a_grammar_grows_no_faster_than_its_schema():
    def size(count):
        members = {f"k{index}": {"$ref": "#/$defs/Text", "maxLength": index + 1} for index in range(count)}
        tools = [t.tool("f", t.closed(**members) | {"$defs": {"Text": TEXT}})]
        return len(Chat(xml(), QUESTION, {"tools": tools, "tool_choice": "required"}, {}).grammar())

    assert size(200) < 12 * size(20)
    chain = {f"d{index}": {"$ref": f"#/$defs/d{index + 1}"} for index in range(1200)}
    with pytest.raises(gf.ArgumentError, match="chain of references"):
        Walk(xml(), t.closed(a={"$ref": "#/$defs/d0"}) | {"$defs": chain})
