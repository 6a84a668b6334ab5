"""CSV and TSV as spreadsheets save them, and how a file's format is chosen."""

import csv
import gzip
import io
import os
import random
import threading

import pytest
import zstandard

from tests.data.test_prepare import LINES, parquet, texts_in
from tests.data.test_prepare import TEXTS as JSON_TEXTS
from yunmo_megatron.cli import main
from yunmo_megatron.data.readers import Reader

TEXTS = ["one, two; three\tfour", 'a "quoted"\nsecond line', "größer 你好 \u2028 😀"]
KEY = ("--text-key", "body")


def table(delimiter=",", header=("id", "body", "note"), **dialect):
    out = io.StringIO()
    rows = [[text if "body" in name.lower() else "7" for name in header] for text in TEXTS]
    csv.writer(out, delimiter=delimiter, **dialect).writerows([header, *rows])
    return out.getvalue()


FORMS = {
    "comma.csv": table(),
    "semicolon.CSV": table(";").encode("utf-8-sig"),
    "tab.tsv": table("\t", lineterminator="\n"),
    "tab.csv": table("\t"),
    "unicode-text.txt": table("\t").encode("utf-16"),
    "no-extension": table(";", quoting=csv.QUOTE_ALL).encode("utf-8-sig"),
    "declared.csv": f"sep=|\r\n{table('|')}".encode("utf-8-sig"),
    "declared.txt": f'"sep=;"\r\n{table(";")}',
    "crlf-in-cells.csv": table(lineterminator="\n").replace("\n", "\r\n"),
    "old-mac.csv": table(lineterminator="\n").replace("\n", "\r"),
    "a.csv.gz": gzip.compress(table().encode("utf-16")),
    "a.tsv.zst": zstandard.compress(table("\t").encode()),
    "one-column.csv": table(header=["body"]),
    "one-column-with-bare-commas.txt": table("|", header=["Body"]),
    "stray.csv": table(header=["ID", " Body\xa0", "Note "]),
    "commas-in-names.csv": table(";", header=["price, net", "body", "size, in cm, rounded"]),
    "titled.csv": f"Survey\r\n,,\r\n{table()}",
    "blank-rows.csv": "\r\n" + table().replace("\r\n", "\r\n\r\n,,\r\n \r\n8,,9\r\n"),
    "short-rows.csv": table().replace(",7\r\n", "\r\n"),
    "trailing-delimiters.csv": table().replace("7\r\n", "7,,\r\n"),
    "joined.csv": table().replace("7\r\n", "7\r\n\ufeffid,body,note\r\n", 1),
    "spaced.csv": table().replace("id,body,", "id, body, ").replace("7,", "7, ").replace(",7", ", 7"),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_documents(prepare, tmp_path, capsys, name):
    assert prepare(name, FORMS[name], *KEY) == 0 and texts_in(tmp_path / "out/data") == TEXTS
    assert ("WARNING" in capsys.readouterr().err) == (name == "titled.csv")


def test_random_tables_are_read_back(tmp_path):
    rng = random.Random(0)
    for _ in range(500):
        names = rng.sample(["id", "a, b", "c;d", "Long name", "é", ""], rng.randrange(4))
        names.insert(column := rng.randint(0, len(names)), rng.choice(["body", "Body", "BODY "]))
        rows = [
            ["".join(rng.choices('ab ,;\t\n"\\é\x85😀', k=rng.randrange(12))) for _ in names]
            for _ in range(rng.randrange(40))
        ]
        path = tmp_path / rng.choice(["a.csv", "a.tsv", "a.txt", "a"])
        with path.open("w", encoding=rng.choice(["utf-8", "utf-8-sig", "utf-16"]), newline="") as file:
            quoting, ending = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]), rng.choice(["\n", "\r\n"])
            writer = csv.writer(file, delimiter=rng.choice(",;\t"), quoting=quoting, lineterminator=ending)
            writer.writerows([names, *rows])
        documents = Reader(text_key="body", max_record_mib=1, reject=pytest.fail).documents(path)
        assert list(documents) == [row[column] for row in rows if row[column].strip()], path.read_bytes()


@pytest.mark.parametrize("name", ["a.csv", "a.txt"])
def test_a_cell_may_be_very_long(prepare, tmp_path, name):
    text = "word, word\n" * 100_000
    assert prepare(name, f'id,body\n1,"{text}"\n2,end\n', *KEY) == 0
    assert texts_in(tmp_path / "out/data") == [text, "end"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (b"1,bare, comma,2", "the header has 3 cells and this row has 4"),
        (b"a stray line", "the header has 3 cells and this row has 1"),
        (b'1,"Hello" she said,2', "a quote opens a cell"),
        (b"1,caf\xe9,2", "it is neither UTF-8 nor UTF-16"),
        (b'1,"' + b"x\n" * (2 << 20) + b'",2', "the record is over the limit of 1 MiB"),
    ],
    ids=range(5),
)
def test_a_bad_row_is_named_or_skipped_and_counted(prepare, tmp_path, capsys, row, message):
    content, flags = table().encode() + row + b"\r\n9,last,9", (*KEY, "--max-record-mib", "1")
    assert prepare("bad.csv", content, *flags) == 2 and f"bad.csv, line 6: {message}" in capsys.readouterr().err
    assert prepare("bad.csv", content, *flags, "--skip-bad-records") == 0
    assert "1 skipped" in capsys.readouterr().out and texts_in(tmp_path / "out/data") == [*TEXTS, "last"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "id;content\n1;a\n", "no column 'body'. Its columns are 'id', 'content'"),
        ("a.txt", "id\tcontent\n1\ta\n", "no column 'body'. Its columns are 'id', 'content'"),
        ("a.csv", "content\na, b\nc, d\n", "'content'"),
        ("a.parquet", parquet(["a"]), "no column 'body'. Its columns are 'text'"),
        ("a.csv", "Body,BODY\na,b\n", "columns 1 and 2 are each named 'body'"),
        ("a.csv", "id,part\n1,head\n2,body\n3,foot\n", "has 'body' in line 3, but its first row is 'id', 'part'"),
        ("a.csv", "Survey\nbody\na\n", "If line 2 is the header, delete the lines above it"),
        ("a.csv", "n°,corps\n1,a\n".encode("cp1252"), "Save the table as 'CSV UTF-8'"),
        ("a.csv", 'id,body\n1,"open\n2,b\n3,c\n', "the rows up to line 4 run together"),
        ("a.csv.gz", gzip.compress(table().encode())[:-5], "cut short"),
    ],
    ids=range(10),
)
def test_an_unclear_table_is_refused_even_when_skipping(prepare, tmp_path, capsys, name, content, message):
    assert prepare(name, content, *KEY, "--skip-bad-records") == 2 and message in capsys.readouterr().err
    assert not list(tmp_path.glob("out/*"))


def test_a_workbook_is_named_as_one(prepare, capsys):
    assert prepare("a.xlsx", b"PK\x03\x04\0\0", *KEY) == 2 and "Save its sheet as" in capsys.readouterr().err


def test_a_missing_column_is_found_before_any_file_is_tokenized(tmp_path, capsys):
    (tmp_path / "a.jsonl").write_text("not JSON")
    (tmp_path / "z.csv").write_text("id,content\n1,a\n")
    assert main(["prepare", str(tmp_path), "--output", str(tmp_path / "data"), *KEY]) == 2
    assert "z.csv has no column" in capsys.readouterr().err


@pytest.mark.parametrize("flags", [(), ("--by-line",)])
@pytest.mark.parametrize("name", ["a.txt", "a", "a.csv"])
def test_with_a_key_json_lines_is_known_by_its_content(prepare, tmp_path, name, flags):
    assert prepare(name, f"\n{LINES}", "--text-key", "text", *flags) == 0
    assert texts_in(tmp_path / "out/data") == JSON_TEXTS


@pytest.mark.parametrize(
    "text",
    [
        "Roses are red, violets are blue\nSugar is sweet, and so are you\n",
        "It moves the head, body, and both of the arms.\nThen it stops.\n",
        "Parts\n\nhead\nbody\n",
        "f(a, b)\ng(c, d)\n",
        "{{infobox}} A page.",
    ],
)
def test_prose_stays_prose_and_the_unused_key_gets_a_warning(prepare, tmp_path, capsys, text):
    assert prepare("a.txt", text, *KEY) == 0 and texts_in(tmp_path / "out/data") == [text]
    assert "WARNING: No input uses --text-key 'body'" in capsys.readouterr().err


def test_without_a_key_only_a_column_named_text_makes_a_table(prepare, tmp_path, capsys):
    assert prepare("a.csv", "id,Text\n1,a\n2,b\n") == 0 and texts_in(tmp_path / "out/data") == ["a", "b"]
    assert prepare("a.txt", "id,text\n1,a\n") == 0 and texts_in(tmp_path / "out/data") == ["id,text\n1,a\n"]
    assert "WARNING" not in capsys.readouterr().err
    assert prepare("a.csv", "id,body\n1,a\n") == 0 and texts_in(tmp_path / "out/data") == ["id,body\n1,a\n"]
    assert "--text-key. Its columns are 'id', 'body'" in capsys.readouterr().err
    assert prepare("a.csv", "id,text\n1,a\n", "--by-line") == 0
    assert texts_in(tmp_path / "out/data") == ["id,text", "1,a"] and "plain text" in capsys.readouterr().err


def test_a_folder_may_mix_formats(tmp_path, capsys):
    files = {"a.txt": "Prose.", "b/c.tsv": table("\t"), "d.jsonl": '{"body": "e"}', "f.csv": "id,body\n"}
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content.encode())
    assert main(["prepare", str(tmp_path), "--output", str(tmp_path / "data"), *KEY]) == 0
    assert texts_in(tmp_path / "data") == ["Prose.", *TEXTS, "e"]
    out, err = capsys.readouterr()
    assert f"Read as plain text: {tmp_path}/a.txt." in out and "f.csv has no text" in err and "No input" not in err


def test_a_table_may_come_through_a_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=[table().encode()], daemon=True).start()
    assert main(["prepare", str(pipe), "--output", str(tmp_path / "data"), *KEY]) == 0
    assert texts_in(tmp_path / "data") == TEXTS
