"""Seeded random JSON Schemas, of every keyword that kmoe enforces. Some value fits each."""

NAMES = ["a", "b", "ab", "name", "é", 'q"', "x y", "n\\", "🙂", ""]
PATTERNS = [
    r"^[a-c]{2,4}$", r"^\d{3}-\d{2}$", r"^(yes|no|é+)$", r"^[^a-z\n]{1,3}$", r'^"\\\t?$', r"^a.?b", r"^(?:x|y{2})+?z$",
    r"^[\u03b1-\u03c9_\w]{3}$", r"^$|^-$",
]  # fmt: skip
FORMATS = ["date", "time", "date-time", "uuid", "ipv4", "ipv6", "email"]


def random_value(rng, depth=2):
    kind = rng.randrange(7 if depth else 5)
    if kind == 5:
        return [random_value(rng, depth - 1) for _ in range(rng.randrange(3))]
    if kind == 6:
        return {name: random_value(rng, depth - 1) for name in rng.sample(NAMES, rng.randrange(3))}
    return [None, rng.random() < 0.5, rng.randint(-99, 99), rng.randint(-99, 99) / 8, rng.choice(NAMES)][kind]


def random_number(rng):
    schema = {"type": rng.choice(["integer", "number"])}
    scale = 10 ** rng.randrange(7)
    low = rng.randint(-scale, scale) + rng.choice([0, 0, 0.5, 0.1])
    step = rng.choice([2, 3, 7, 10, 100]) if rng.random() < 0.25 else 1
    width = rng.choice([2 * step + 1, scale + 2 * step + 1])
    if step > 1:
        schema["multipleOf"] = step
    elif schema["type"] == "number" and rng.random() < 0.5:
        width = rng.choice([1, 0.001, 0.25])
    if rng.random() < 0.7:
        schema[rng.choice(["minimum", "exclusiveMinimum"])] = low
    if rng.random() < 0.7:
        schema[rng.choice(["maximum", "exclusiveMaximum"])] = low + width
    return schema


def random_string(rng):
    least = rng.randrange(4)
    lengths = {"minLength": least, "maxLength": least + rng.randrange(1, 8)}
    more = [{}, lengths, lengths, {"pattern": rng.choice(PATTERNS)}, {"format": rng.choice(FORMATS)}]
    return {"type": "string", **rng.choice([*more, {"pattern": "^[a-f]*$", **lengths}])}


def random_array(rng, depth):
    schema = {"type": "array", "minItems": rng.randrange(3), "items": random_part(rng, depth)}
    if rng.random() < 0.8:
        schema["maxItems"] = schema["minItems"] + rng.randrange(3)
    if rng.random() < 0.3:
        schema["prefixItems"] = [random_part(rng, depth) for _ in range(rng.randint(2, 3))]
        schema["items"] = rng.choice([schema["items"], False])
    return schema


def random_object(rng, depth):
    if rng.random() < 0.15:
        names = {"propertyNames": random_string(rng), "minProperties": rng.randrange(2), "maxProperties": 2}
        return {"type": "object", "additionalProperties": random_part(rng, depth), **names}
    names = rng.sample(NAMES, rng.randrange(4))
    schema = {"type": "object", "properties": {name: random_part(rng, depth) for name in names}}
    schema["required"] = [name for name in names if rng.random() < 0.6]
    if rng.random() < 0.5:
        schema["additionalProperties"] = rng.choice([False, False, True, random_part(rng, 0)])
    return schema


def random_combination(rng, depth):
    def tagged(tag):
        members = {"kind": {"const": tag}, "value": random_part(rng, depth)}
        return {"type": "object", "properties": members, "required": ["kind"]}

    both = [{"properties": {name: random_part(rng, depth)}, "required": [name]} for name in rng.sample(NAMES, 2)]
    return rng.choice(
        [
            {"anyOf": [random_part(rng, depth) for _ in range(rng.randint(1, 3))]},
            {"oneOf": [tagged("x"), tagged("y"), random_string(rng), random_number(rng)]},
            {"type": "object", "allOf": both},
            {"type": "integer", "minimum": -20, "anyOf": [{"maximum": -15}, {"multipleOf": 9, "maximum": 50}]},
        ]
    )


def random_part(rng, depth):
    leaves = [
        random_number,
        random_string,
        lambda rng: {"type": rng.sample(["null", "boolean", "integer"], rng.randint(1, 2))},
        lambda rng: {"enum": [random_value(rng) for _ in range(rng.randint(1, 4))]},
        lambda rng: {"type": "integer", "minimum": 2, "enum": [1, 2, 2.5, "3", 4]},
        lambda rng: rng.choice([{"const": random_value(rng)}, {"$ref": "#/$defs/chain"}, {"description": "any"}]),
    ]
    if not depth or rng.random() < 0.3:
        return rng.choice(leaves)(rng)
    return rng.choice([random_object, random_object, random_array, random_combination])(rng, depth - 1)


def random_schema(rng):
    link = {"anyOf": [{"type": "null"}, {"$ref": "#/$defs/chain"}]}
    chain = {"type": "object", "properties": {"next": link}, "required": ["next"]}
    return {**random_part(rng, 3), "$defs": {"chain": chain}}
