import csv
import io
import json

import pytest

from jaxinfer.cli.prompt_files import Format, read_prompts

TEXT = "first\n\n  \nzwei \u2028 é\n"
JSONL = '{"prompt": "first"}\n\n  \n"zwei \u2028 é"\n'


def read(tmp_path, name, data, kind=Format.AUTO):
    (tmp_path / name).write_bytes(data)
    return [(line.number, line.record) for line in read_prompts(str(tmp_path / name), kind)]


@pytest.mark.parametrize(("name", "text"), [("a.txt", TEXT), ("a", TEXT), ("a.JSONL", JSONL), ("a", JSONL)])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_marks_line_ends_and_blank_lines_change_nothing(tmp_path, name, text, encoding, newline):
    expected = [(1, {"prompt": "first"}), (4, {"prompt": "zwei \u2028 é"})]
    for variant in (text, text.rstrip("\n")):
        assert read(tmp_path, name, variant.replace("\n", newline).encode(encoding)) == expected


def test_text_that_looks_like_json(tmp_path):
    assert read(tmp_path, "a.txt", b"{x}") == read(tmp_path, "a", b"{x}", Format.TEXT) == [(1, {"prompt": "{x}"})]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"prompt": "cut', "not JSON"),
        (b'{"question": "a"}', '"prompt" or "messages"'),
        (b'{"prompt": "a", "messages": []}', '"prompt" or "messages"'),
        (b"[", "JSON array"),
        (b"1", "must be a string, or an object"),
        (b'{"prompt": " "}', "empty"),
        (b'{"prompt": "a", "top_p": 3}', "top_p=3"),
        (b'{"prompt": "a", "stop": ""}', "none of them empty"),
        (b'"caf\xe9"', "not UTF-8"),
        ('"a"'.encode("utf-16-le"), "not UTF-8"),
    ],
)
def test_a_bad_line_is_named_by_its_number(tmp_path, line, message):
    with pytest.raises(ValueError, match=f"^Line 3 of .*{message}"):
        read(tmp_path, "a.jsonl", b'"good"\r\n\r\n' + line)


def test_a_column_with_gaps(tmp_path):
    (tmp_path / "a").write_text('{"prompt": "a", "max_tokens": 3.0, "seed": null, "top_p": 0.5}')
    assert repr(read_prompts(str(tmp_path / "a"), Format.AUTO)[0].sampling) == "{'max_tokens': 3, 'top_p': 0.5}"


def test_no_prompts(tmp_path):
    with pytest.raises(ValueError, match="no prompts"):
        read(tmp_path, "a.txt", b"\xef\xbb\xbf\r\n")
    with pytest.raises(ValueError, match="Cannot read"):
        read_prompts(str(tmp_path), Format.AUTO)


TABLE = [{"id": "007", "prompt": 'Say "hi", twice;\nor not'}, {"id": "8", "prompt": "é"}]


@pytest.mark.parametrize("name", ["a.csv", "a.TSV", "a"])
@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_table(tmp_path, name, delimiter, encoding):
    writer = csv.DictWriter(text := io.StringIO(), TABLE[0], delimiter=delimiter)
    writer.writeheader()
    writer.writerows(TABLE)
    assert read(tmp_path, name, text.getvalue().encode(encoding)) == [(2, TABLE[0]), (4, TABLE[1])]


def test_a_table_as_a_spreadsheet_saves_it(tmp_path):
    text = "My prompts;;\n;;\n Prompt ;Temperature;max_tokens;stop;\na;0,5;3.0;END;\n;;;;\nb;;;;\n"
    (tmp_path / "a.csv").write_text(text)
    first, second = read_prompts(str(tmp_path / "a.csv"), Format.AUTO)
    assert (first.number, first.record["prompt"], second.number, second.sampling) == (4, "a", 6, {})
    assert repr(first.sampling) == "{'temperature': 0.5, 'max_tokens': 3, 'stop': 'END'}"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,question\n1,a", 'no column named "prompt"'),
        ("prompt\nOne, two", "Line 2 .* 2 cells for 1 columns"),
        ('id,prompt\n1,a\n2,"cut', "Line 3 .* not a row"),
        ("id,prompt\n1,", "Line 2 .* empty"),
        ("prompt,Prompt\na,b", "two columns named"),
        ('prompt,max_tokens\na,"1,000"', "max_tokens='1,000'"),
    ],
)
def test_a_bad_table(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, "a.csv", text.encode())


@pytest.mark.parametrize("name", ["a.json", "a"])
@pytest.mark.parametrize("indent", [None, 2])
def test_a_json_array(tmp_path, name, indent):
    text = json.dumps([*TABLE, "c"], indent=indent)
    assert read(tmp_path, name, text.encode()) == [(1, TABLE[0]), (2, TABLE[1]), (3, {"prompt": "c"})]
    with pytest.raises(ValueError, match="not JSON"):
        read(tmp_path, name, text[:-3].encode())
    with pytest.raises(ValueError, match=r"Item 2 of .*either"):
        read(tmp_path, name, json.dumps(["a", {"id": 1}], indent=indent).encode())


def test_indented_objects_one_after_another(tmp_path):
    text = "\n".join(json.dumps(each, indent=2) for each in TABLE)
    assert read(tmp_path, "a", text.encode()) == [(1, TABLE[0]), (5, TABLE[1])]


@pytest.mark.parametrize(
    "line",
    [
        "[INST] Hi [/INST]",
        "[1] is a footnote",
        "Be quick, prompt, and kind.",
        "[] is empty",
        '["a" is quoted',
        "Improve this, prompt, please",
    ],
)
def test_text_that_looks_like_an_array_or_a_header(tmp_path, line):
    assert read(tmp_path, "a", line.encode()) == [(1, {"prompt": line})]


def test_columns_as_people_name_them(tmp_path):
    assert read(tmp_path, "a.csv", b"Prompt,Max Tokens,top-k,messages\na,3,4,") == [
        (2, {"prompt": "a", "max_tokens": 3, "top_k": 4})
    ]
    assert read(tmp_path, "a.csv", b"```\n|prompt|id|\n|---|:-:|\n|a|1|\n```") == [(4, {"prompt": "a", "id": "1"})]
