"""What a JSON schema says. A schema may come from a server's client, so no question about one takes long."""

import functools
import time
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from fractions import Fraction
from typing import Any
from urllib.parse import unquote

import regex

from gpuffn.text.fields import compiled

Schema = Mapping[str, Any]
_CONSTRAINTS = frozenset(
    """type enum const $ref $dynamicRef $recursiveRef anyOf oneOf allOf not if then else format
    properties required additionalProperties patternProperties propertyNames minProperties maxProperties
    dependencies dependentRequired dependentSchemas unevaluatedProperties
    items prefixItems additionalItems contains minContains maxContains minItems maxItems uniqueItems unevaluatedItems
    minLength maxLength pattern minimum maximum exclusiveMinimum exclusiveMaximum multipleOf""".split()  # noqa: SIM905
)
_UNIONS = ("anyOf", "oneOf", "allOf")
_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
_SECONDS = 1.0
_deadline = ContextVar[float]("deadline")


def constraints(schema: Schema) -> set[str]:
    """Those of a schema's keywords that may rule out a value."""
    return schema.keys() & _CONSTRAINTS


def referred(reference: str, root: Schema) -> object:
    """The part of `root` that a `$ref` points to, or None."""
    start, *keys = unquote(reference).split("/")
    target: object = root if start == "#" else None
    for key in keys:
        if isinstance(target, list):
            target = {str(index): item for index, item in enumerate(target)}
        target = target.get(key.replace("~1", "/").replace("~0", "~")) if isinstance(target, Mapping) else None
    return target


def alternatives(schema: object, root: Schema, seen: set[int] | None = None) -> list[Schema]:
    """The plain schemas that a schema's unions and references come to, each with the keywords that stood beside those."""
    seen = set() if seen is None else seen
    if not isinstance(schema, Mapping) or id(schema) in seen:
        return []
    seen.add(id(schema))
    members = [each for key in _UNIONS if isinstance(schema.get(key), list) for each in schema[key]]
    if isinstance(reference := schema.get("$ref"), str):
        members.append(referred(reference, root))
    if not members:
        return [schema]
    beside = {key: value for key, value in schema.items() if key not in (*_UNIONS, "$ref")}
    return [joined(beside, plain) for each in members for plain in alternatives(each, root, seen)]


def joined(outer: Schema, inner: Schema) -> Schema:
    """The keywords of both, with the properties that either lists."""
    both = {**outer, **inner}
    if all(isinstance(each.get("properties"), Mapping) for each in (outer, inner)):
        both["properties"] = {**outer["properties"], **inner["properties"]}
    if all(isinstance(each.get("required"), list) for each in (outer, inner)):
        both["required"] = [*outer["required"], *inner["required"]]
    return both


def choices_of(schema: Schema) -> list[Any]:
    if "const" in schema:
        return [schema["const"]]
    return schema["enum"] if isinstance(schema.get("enum"), list) else []


def type_of(value: object) -> str:
    return next((name for kind, name in _TYPES.items() if isinstance(value, kind)), "null")


def types_of(schemas: Sequence[Schema]) -> set[str]:
    """The types that any of the schemas names."""
    types = set()
    for schema in schemas:
        named = schema["type"] if isinstance(schema.get("type"), list) else [schema.get("type")]
        types |= {each for each in named if isinstance(each, str)}
        types |= {type_of(each) for each in choices_of(schema)}
        if schema.get("nullable"):
            types.add("null")
    return types


def is_only_text(schemas: Sequence[Schema]) -> bool:
    return types_of(schemas) - {"null"} == {"string"}


def is_any_text(schemas: Sequence[Schema]) -> bool:
    """Whether the schemas ask for a string, or perhaps null, and nothing more."""
    return is_only_text(schemas) and all(constraints(schema) == {"type"} for schema in schemas)


def _seconds_left() -> float:
    left = _deadline.get() - time.thread_time()
    if left <= 0:
        raise TimeoutError
    return left


def _matches(pattern: str, text: str) -> bool:
    return bool(compiled(pattern, regex.VERSION0).search(text, timeout=_seconds_left()))


def member_schemas(schema: Schema, key: str) -> list[Any]:
    """The schemas that an object's schema has for one of its members. Patterns take from the latest `Judge`'s time."""
    listed = schema.get("properties")
    found = [listed[key]] if isinstance(listed, Mapping) and key in listed else []
    patterns = schema.get("patternProperties")
    if isinstance(patterns, Mapping):
        found += [each for pattern, each in patterns.items() if _matches(pattern, key)]
    return found or ([schema["additionalProperties"]] if "additionalProperties" in schema else [])


def item_schemas(schema: Schema, index: int) -> list[Any]:
    """The schemas that an array's schema has for one of its items."""
    first = schema.get("prefixItems", schema.get("items"))
    if isinstance(first, list) and index < len(first):
        return [first[index]]
    return [schema["items"]] if isinstance(schema.get("items"), Mapping | bool) else []


@functools.cache
def _validator() -> Any:
    """It is jsonschema's, with a limit on the time that patterns and references take, and with decimal multiples."""
    from jsonschema import Draft202012Validator, ValidationError, validators

    def reference(*arguments: Any) -> Any:
        _seconds_left()
        return Draft202012Validator.VALIDATORS["$ref"](*arguments)

    def pattern(validator: Any, pattern: str, value: object, schema: Schema) -> Iterator[Exception]:
        if isinstance(value, str) and not _matches(pattern, value):
            yield ValidationError("pattern")

    def members(validator: Any, keyword: object, value: object, schema: Schema) -> Iterator[Exception]:
        """The three keywords about members are checked together, under the first of them that the schema has."""
        if keyword is not next(schema[name] for name in about_members if name in schema):
            return
        for key, member in value.items() if isinstance(value, dict) else ():
            for each in member_schemas(schema, key):
                yield from validator.descend(member, each)

    def items(validator: Any, _: object, value: object, schema: Schema) -> Iterator[Exception]:
        for index, item in enumerate(value if isinstance(value, list) else ()):
            for each in item_schemas(schema, index):
                yield from validator.descend(item, each)

    def multiple(validator: Any, step: float, value: object, schema: Schema) -> Iterator[Exception]:
        if type_of(value) in ("integer", "number") and Fraction(str(value)) % Fraction(str(step)):
            yield ValidationError("multipleOf")

    about_members = ("properties", "patternProperties", "additionalProperties")
    keywords = {"$ref": reference, "pattern": pattern, "items": items, "multipleOf": multiple}
    keywords |= dict.fromkeys(about_members, members)
    return validators.extend(Draft202012Validator, keywords | {"unevaluatedProperties": None})


def _in_one_dialect(schema: Any) -> Any:
    """The schema as the draft of 2020 has it. jsonschema would change to another validator wherever one is named."""
    if isinstance(schema, list):
        return list(map(_in_one_dialect, schema))
    if not isinstance(schema, Mapping):
        return schema
    changed = {key: _in_one_dialect(each) for key, each in schema.items()}
    if isinstance(schema.get("$schema"), str):
        del changed["$schema"]
    for bound, flag in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(schema.get(flag), bool) and changed.pop(flag) and bound in schema:
            changed[flag] = changed.pop(bound)
    return changed


class Judge:
    """Says whether values fit a schema or a part of it. All its answers together take at most a second."""

    def __init__(self, root: Schema) -> None:
        import referencing

        self.root = _in_one_dialect(root)
        # With an empty registry, a reference to an address is not fetched.
        self._validator = _validator()(self.root, registry=referencing.Registry())
        _deadline.set(time.thread_time() + _SECONDS)

    def fits(self, value: object, schema: object) -> bool:
        """No value fits a schema that is damaged, or that takes too long."""
        try:
            return bool(self._validator.evolve(schema=schema).is_valid(value))
        except Exception:  # A damaged schema can make jsonschema raise anything.
            return False
