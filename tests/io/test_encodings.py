"""Text files in UTF-8, UTF-16 and Windows-1252, including concatenated exports."""

import pytest

import evenhand as eh
from evenhand._io import shards


@pytest.fixture(params=[False, True], ids=["in memory", "streamed"])
def read_groups(request, tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "BYTES_PER_SHARD", 40)

    def read_content(content, name="t.csv"):
        (path := tmp_path / name).write_bytes(content)
        read = eh.scan_predictions if request.param else eh.read_predictions
        predictions = read(path, scores="p", groups="g")
        return [group for part in (predictions if request.param else [predictions]) for group in part.groups["g"]]

    return read_content


def format_rows(groups):
    return "".join(f"{group},0.5\r\n" for group in groups)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-8-sig"])
@pytest.mark.parametrize(
    "groups",
    [
        ["España", "Perú"],
        ["Tromsø", "Å", "Ö"],
        ["£10", "€20", "18–24", "5 m³"],
        ["männlich", "Québec", "São João", "agréée", "¿Sí?", "Þórður"],
    ],
    ids=lambda groups: groups[0],
)
def test_western_european_names_are_decoded(read_groups, encoding, groups):
    assert read_groups(f"g,p\n{format_rows(groups)}".encode(encoding)) == groups


@pytest.mark.parametrize("encodings", [("utf-8", "cp1252"), ("cp1252", "utf-8"), ("cp1252", "utf-8-sig")])
def test_concatenated_exports_do_not_split_groups(read_groups, encodings):
    groups = ["España", "Côte d’Or", "Perú"] * 3
    first, second = (format_rows(groups).encode(encoding) for encoding in encodings)
    assert read_groups(b"g,p\n" + first + second) == groups * 2


def test_json_lines_may_mix_encodings(read_groups):
    line = '{"p": 0.5, "g": "España"}\n'
    content = line.encode("cp1252") + line.encode() + line.replace("España", "Россия").encode()
    assert read_groups(content, "t.jsonl") == ["España", "España", "Россия"]


@pytest.mark.parametrize(
    ("encoding", "groups"),
    [
        ("cp1251", ["женский", "мужской"]),
        ("cp1250", ["mężczyzna", "kobieta"]),
        ("cp1253", ["Άνδρας", "Γυναίκα"]),
        ("cp932", ["男性", "女性"]),
        ("gb18030", ["男性", "女性"]),
    ],
)
def test_other_code_pages_raise(read_groups, encoding, groups):
    with pytest.raises(eh.InputError, match="UTF-8"):
        read_groups(f"g,p\n{format_rows(groups)}".encode(encoding))


def test_utf16_appended_to_utf8_raises(read_groups):
    with pytest.raises(eh.InputError, match="UTF-"):
        read_groups(b"g,p\na,0.5\n" + "b,0.5\n".encode("utf-16"))
