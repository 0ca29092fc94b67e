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
