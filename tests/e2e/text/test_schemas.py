"""Which texts a schema's masks let through. The scripted daemon fails a reply that a mask forbids."""

import json
import random

import jsonschema
import pytest
from chats import Rejected, whole
from schemas import random_schema, random_value

pytestmark = pytest.mark.sanitizer_every(1)

PAIR = {"properties": {"a": {"type": "integer"}, "b": {"type": "null"}}, "required": ["b"], "type": "object"}
TREE = {"type": "array", "items": {"$ref": "#"}, "maxItems": 2}
# A schema, texts that pass, and texts that do not.
CASES = [
    ({}, ['{"a": [1, -0.5e+3, "\\u00e9\\n", null]}', "true"], ["{a: 1}", "[1,]", "01", "1.", '"\n"', '"\\x"', "1 2"]),
    ({"type": "integer", "minimum": -12, "exclusiveMaximum": 130}, ["-12", "0", "129"], ["-13", "130", "1.5", "-"]),
    ({"type": "number", "exclusiveMinimum": 0, "maximum": 0.25}, ["0.001", "0.25"], ["0", "0.0", "0.2501", "1"]),
    ({"type": "number", "minimum": 1, "exclusiveMinimum": True}, ["1.5"], ["1"]),
    ({"type": "integer", "multipleOf": 7}, ["0", "-49", "1001"], ["50", "1"]),
    (
        {"type": "string", "minLength": 2, "maxLength": 3},
        ['"é🙂"', '"a\\n\\""'],
        ['"🙂"', '"abcd"', '"\\ud83d\\ude42"'],
    ),
    ({"type": "string", "pattern": "b\\d+$"}, ['"ab12"'], ['"b"', '"b1a"']),
    ({"type": "string", "format": "date"}, ['"2024-02-29"'], ['"2023-02-29"', '"2024-04-31"', '"2024-1-1"']),
    ({"enum": ["a", 1, None, {"k": [1]}], "type": ["string", "object"]}, ['"a"', '{"k": [1]}'], ["1", '"ab"', "{}"]),
    ({"type": "string", "format": "path"}, ['"x/y z"'], ["1"]),
    ({"type": "string", "format": "uuid4", "contentEncoding": "base64"}, ['"any"'], ["1"]),
    ({"type": "string", "format": "json-pointer"}, ['""', '"/a~1b/0"'], ['"a"', '"/~"']),
    ({"type": "string", "format": "uri-reference"}, ['"../a?b"', '"https://a.org/"'], ['"a b"']),
    (PAIR, ['{"b":null}', '{\n  "a": 1,\n  "b": null\n}'], ["{}", '{"a": 1}', '{"b": 1}', '{"b": null, "c": 1}']),
    (PAIR | {"additionalProperties": {"type": "string"}}, ['{"b": null, "ab": ""}'], ['{"b": null, "a": ""}']),
    ({"type": "array", "prefixItems": [{"const": 1}], "items": False, "minItems": 1}, ["[1]"], ["[]", "[1, 1]"]),
    (TREE, ["[[], [[[], []]]]"], ["[[], [], []]", "[[1]]", "[[]"]),
    ({"allOf": [{"type": "integer", "minimum": 3}, {"maximum": 4}]}, ["3", "4"], ["2", "5"]),
    ({"anyOf": [{"type": "null"}, PAIR]}, ["null", '{"b": null}'], ["0", '{"b":' + " " * 200 + "null}"]),
]
UNENFORCED = {
    "unevaluatedProperties": False, "$dynamicRef": "#a", "$ref": "https://schemas.test/a", "multipleOf": 0,
}  # fmt: skip
# What masks cannot enforce: the keyword, its schema, a value that fits, and one that does not.
CHECKED = [
    ("uniqueItems", {"uniqueItems": True}, [1, "1", [1]], [{"a": 1}, 2, {"a": 1.0}]),
    ("multipleOf", {"multipleOf": 0.01}, 19.99, 19.995),
    ("multipleOf", {"multipleOf": 1024, "type": "integer"}, 4096, 4097),
    ("pattern", {"pattern": "^(?!-)[a-z[-]+\\d$"}, "a-[1", "-a1"),
    ("pattern", {"pattern": "^(?=a)a$"}, "a", "b\na"),
    ("pattern", {"format": "email", "pattern": "^(?!x)"}, "a@b.org", "x@b.org"),
    ("pattern", {"enum": ["ab", "cd"], "pattern": "^a"}, "ab", "cd"),
    (
        "maxLength",
        {"format": "uri", "minLength": 1, "maxLength": 28},
        "http://a.org:11434/b",
        "http://a.org/" + "b" * 16,
    ),
    ("format", {"format": "regex"}, "a+", "("),
    ("not", {"not": {"type": "string"}}, 1, "a"),
    ("maximum", {"if": {"type": "integer"}, "then": {"maximum": 3}, "else": {"type": "null"}}, None, 4),
    ("contains", {"contains": {"const": 1}}, [2, 1], [2]),
    ("maxContains", {"contains": {"const": 1}, "maxContains": 1}, [2, 1], [1, 1]),
    ("additionalProperties", {"patternProperties": {"^a": {}}, "additionalProperties": False}, {"ab": 1}, {"b": 1}),
    ("dependentRequired", {"dependentRequired": {"a": ["b"]}}, {"a": 1, "b": 1}, {"a": 1}),
    ("minProperties", {"minProperties": 2}, {"a": 1, "b": 1}, {"a": 1}),
    ("oneOf", {"oneOf": [{"minimum": 1}, {"maximum": 2}]}, 3, 2),
]


def reply(gateway, schema):
    return whole(gateway, response_format={"type": "json_schema", "json_schema": {"name": "x", "schema": schema}})[1]


@pytest.fixture
def passes(scripted, gateway):
    def check(schema, text):
        scripted.say(text)
        try:
            assert reply(gateway, schema) == text
        except Rejected as error:
            assert "the mask forbids" in str(error)
            return False
        return True

    return check


@pytest.mark.parametrize("schema, good, bad", CASES)
def test_texts(passes, schema, good, bad):
    assert [text for text in good + bad if passes(schema, text)] == good


def test_any_json_passes_the_empty_schema_and_its_own_const(passes):
    rng = random.Random(1)
    for _ in range(15):
        value = random_value(rng)
        text = json.dumps(value, ensure_ascii=False, indent=rng.choice([None, 2]))
        assert passes({}, text) and passes({"const": value}, text) and not passes({"const": [value]}, text), text


def test_bounds_agree_with_jsonschema(passes):
    rng = random.Random(2)
    for _ in range(60):
        low, high = sorted(rng.sample(range(-1200, 1200), 2))
        scale = rng.choice([1, 8, 1000])
        schema = {"type": "number", rng.choice(["minimum", "exclusiveMinimum"]): low / scale}
        schema[rng.choice(["maximum", "exclusiveMaximum"])] = high / scale
        value = (rng.choice([low, high]) + rng.choice([-1, 0, 0, 1])) / scale
        assert passes(schema, repr(value)) == jsonschema.Draft202012Validator(schema).is_valid(value), (schema, value)


@pytest.mark.parametrize("keyword, schema, good, bad", CHECKED)
def test_what_masks_cannot_enforce_is_checked_at_the_end(scripted, gateway, passes, keyword, schema, good, bad):
    schema = {"type": "object", "properties": {"deep": schema}}
    assert passes(schema, json.dumps({"deep": good}))
    scripted.say(json.dumps({"deep": bad}))
    with pytest.raises(Rejected, match=f'does not meet "{keyword}" at #/properties/deep'):
        reply(gateway, schema)


def test_the_check_at_the_end_agrees_with_jsonschema(scripted, gateway):
    rng, verdicts = random.Random(3), []
    for _ in range(400):
        schema, value = random_schema(rng), random_value(rng)
        # Masks allow any value under "not", which leaves it all to the check.
        schema = {"$defs": schema.pop("$defs"), "not": {"not": schema}}
        scripted.say(json.dumps(value, ensure_ascii=False))
        verdicts.append(
            jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker()).is_valid(value)
        )
        try:
            assert json.loads(reply(gateway, schema)) == value and verdicts[-1], (schema, value)
        except Rejected as error:
            assert "does not meet" in str(error) and not verdicts[-1], (schema, value)
    assert 15 < sum(verdicts) < 385


@pytest.mark.parametrize("keyword", UNENFORCED)
def test_what_is_not_enforced_is_refused_by_name(scripted, gateway, keyword):
    with pytest.raises(Rejected) as refusal:
        reply(gateway, {"type": "object", "properties": {"deep": {keyword: UNENFORCED[keyword]}}})
    assert refusal.value.status == 400 and keyword in str(refusal.value) and "deep" in str(refusal.value)


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "integer", "minimum": 2, "maximum": 1},
        {"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]},
        {"$ref": "#/$defs/absent"},
        {"type": "text"},
        {"type": "string", "pattern": "("},
        {"allOf": [{"anyOf": [{"minimum": i}, {"maximum": i}]} for i in range(40)]},
    ],
)
def test_a_schema_that_nothing_fits_or_that_is_wrong_is_refused(scripted, gateway, schema):
    with pytest.raises(Rejected) as refusal:
        reply(gateway, schema)
    assert refusal.value.status == 400
