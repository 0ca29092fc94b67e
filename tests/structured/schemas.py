"""Schemas of many kinds, by whether a table holds them."""


def record(optional=(), **properties):
    return {
        "type": "object",
        "properties": properties,
        "required": [name for name in properties if name not in optional],
    }


def array(items, **bounds):
    return {"type": "array", "items": items, **bounds}


INTEGER, BOOLEAN, WORD = {"type": "integer"}, {"type": "boolean"}, {"type": "string", "maxLength": 8}
POINT = record(x=INTEGER, y=INTEGER)
TREE = record(["left"], value=BOOLEAN, left={"$ref": "#/$defs/tree"}) | {"additionalProperties": False}
CHAIN = {str(n): record(a={"$ref": f"#/$defs/{n + 1}"}) for n in range(6)}
IN_A_TABLE = {
    "boolean": BOOLEAN,
    "number": {"type": "number"},
    "string": {"type": "string"},
    "string with bounds": {"type": "string", "minLength": 2, "maxLength": 5, "title": "A name"},
    "enum": {"enum": ["red", "green", "green light", None, 1, 10, 1.5, True]},
    "enum with a type": {"type": "string", "enum": ['say "hi"', "a.b", "\\", "line\nbreak"]},
    "unicode enum": {"enum": ["café", "日本語", "🙂"]},
    "const": record(version={"const": 2}),
    "two types": {"type": ["string", "null"], "maxLength": 4},
    "any of": {"anyOf": [INTEGER, POINT, {"type": "null"}]},
    "record": record(name=WORD, age=INTEGER, member=BOOLEAN),
    "optional": record(["b", "c"], a=BOOLEAN, b=WORD, c=INTEGER),
    "all optional": record(["a", "b", "c"], a=BOOLEAN, b=BOOLEAN, c=BOOLEAN),
    "optional first": record(["a"], a=BOOLEAN, b=BOOLEAN),
    "unicode names": record(**{"größe": INTEGER, "名前": WORD, "a.b (c)": BOOLEAN}),
    "nested": record(owner=record(name=WORD, place=POINT)),
    "array": array(BOOLEAN),
    "array with bounds": array(POINT, minItems=1, maxItems=2),
    "arrays": array(array(BOOLEAN, minItems=2, maxItems=2), maxItems=3),
    "empty array": array(BOOLEAN, maxItems=0),
    "numbers of two kinds": {"type": "number", "enum": [1, 2.5]},
    "a chain of references": {"$ref": "#/$defs/0", "$defs": CHAIN | {"6": BOOLEAN}},
    "references": record(a={"$ref": "#/$defs/point"}, b={"$ref": "#/$defs/point"}) | {"$defs": {"point": POINT}},
}
ON_THE_HOST = {
    "integer with bounds": {"type": "integer", "minimum": 17, "maximum": 230},
    "number with bounds": record(p={"type": "number", "exclusiveMinimum": 0, "maximum": 1}),
    "narrow bounds": {"type": "number", "exclusiveMinimum": 1, "maximum": 1.5},
    "bounds of 64 bits": {"type": "integer", "minimum": -(2**63), "exclusiveMaximum": 2**63},
    "multiple": {"type": "integer", "multipleOf": 7, "minimum": 0, "maximum": 100},
    "pattern": {"type": "string", "pattern": "^.{2}-[0-9]$"},
    "date": {"type": "string", "format": "date"},
    "recursive": {"$ref": "#/$defs/tree", "$defs": {"tree": TREE}},
    "any object": {"type": "object"},
    "map": {"type": "object", "additionalProperties": BOOLEAN},
    "required but not listed": record(a=BOOLEAN) | {"required": ["a", "b"]},
    "escaped name": record(**{'a"b': BOOLEAN}),
    "tuple": {"type": "array", "prefixItems": [BOOLEAN, INTEGER], "items": False, "minItems": 2},
    "all of": {"allOf": [{"type": "string", "minLength": 2}, {"maxLength": 3}]},
    "one of": {"oneOf": [BOOLEAN, WORD]},
    "enum against its type": {"type": "integer", "enum": [1, "a", 2]},
    "enum with a bound": {"enum": ["a", "b", "long"], "maxLength": 2},
    "beside a reference": {"$ref": "#/$defs/word", "minLength": 3, "$defs": {"word": WORD}},
}
SCHEMAS = IN_A_TABLE | ON_THE_HOST
