"""A file in any encoding gives the UTF-8 file's result once it is named, and otherwise an error."""

import gzip
import hashlib
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

from evenstep.config.data import Table, Text
from evenstep.config.settings import validate_as
from evenstep.data import load_data
from evenstep.data.codec import LoadOptions
from evenstep.data.streams import Reading
from evenstep.data.text import source as records
from evenstep.errors import UsageError

WORDS = {
    "windows-1251": ("привет", "яюность"),  # In Windows-1251, яю has the bytes of UTF-16's mark.
    "latin-1": ("größe", "café"),
    "Shift_JIS": ("表示", "ソース"),
    "iso-2022-jp": ("表示", "ソース"),
    "UTF-16LE": ("привет", "🙂"),
    "utf-16-be": ("привет", "上"),
}
TRAIN = "model=linear data=table data.target=y train.batch_size=4 train.duration=2"


def content(kind, words, rows=120, first=0):
    pairs = [(n, words[n % 2]) for n in range(first, first + rows)]
    if kind == "csv":
        return "x,kind,y\n" + "".join(f"{n / 8},{word},{words[n % 3 > 0]}\n" for n, word in pairs)
    if kind == "jsonl":
        lines = (json.dumps({"text": f"{word} {n}"}, ensure_ascii=False) for n, word in pairs)
        return "\n".join(lines)
    return "".join(f"{word} {n}" + ("\r\n" if kind == "txt" else " ") for n, word in pairs)


def load(file, **settings):
    if ".csv" in file.name:
        return load_data(Table(name="table", path=str(file), target="y", **settings))
    text = Text(name="text", path=str(file), context=4, **settings)
    return load_data(text, LoadOptions("causal_lm"))


def streamed(file, start=0, **settings):
    split = load(file, stream=True, **settings).splits["train"]
    return [tokens.tolist() for tokens, _ in split.read(Reading(0, 0, window=100), start)]


@pytest.fixture
def write(tmp_path):
    def write(name, raw):
        (tmp_path / name).write_bytes(gzip.compress(raw) if name.endswith(".gz") else raw)
        return tmp_path / name

    return write


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(records, "_CHUNK_BYTES", 7)


@pytest.mark.parametrize("name", ["a.csv", "a.txt", "a.jsonl", "a.csv.gz", "a.txt.gz"])
@pytest.mark.parametrize("encoding", WORDS)
def test_a_named_encoding_gives_the_clean_files_data(write, name, encoding):
    text = content(name.split(".")[1], WORDS[encoding])
    clean, file = load(write(f"clean-{name}", text.encode())), write(name, text.encode(encoding))
    data = load(file, encoding=encoding)
    assert (data.fingerprint, data.targets) == (clean.fingerprint, clean.targets)
    if "csv" not in name:
        assert WORDS[encoding][0] in data.codec.recipe.tokenizer.decode(
            [token for row in data.first_batch(20).input.tolist() for token in row]
        )
    if "2022" not in encoding:  # That one is valid ASCII.
        with pytest.raises(
            UsageError, match=r"line [12]: this is not text in UTF-8.*data\.encoding"
        ):
            load(file)


@pytest.mark.parametrize("name", ["a.csv", "a.txt", "a.jsonl"])
def test_the_error_names_a_line_far_into_the_file(write, name):
    lines = content(name[2:], ("a", "b"), rows=5000).encode().split(b"\n")
    lines[4320] += b"\xe9"
    with pytest.raises(UsageError, match="line 4,321: this is not text"):
        load(write(name, b"\n".join(lines)))


@pytest.mark.parametrize("mark", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark_overrules_the_setting(write, mark):
    file = write("a.csv", content("csv", WORDS["windows-1251"]).encode(mark))
    assert load(file, encoding="cp1251").targets.labels == WORDS["windows-1251"]


def test_another_encoding_never_finds_the_cached_tokens(write):
    raw = ("привет " * 20).encode("cp1251")
    file = write("a.txt", raw)
    for encoding in ("cp1252", "koi8-r", "cp1251"):
        data = load(file, encoding=encoding)
        assert data.codec.recipe.tokenizer.decode(data.splits["train"][0][0]) == raw[:5].decode(
            encoding
        )


@pytest.mark.parametrize("kind", ["txt", "jsonl", "endless"])
@pytest.mark.parametrize("encoding", WORDS)
def test_a_stream_resumes_in_any_encoding(write, small_chunks, kind, encoding):
    text, name = content(kind, WORDS[encoding]), f"a.{kind}"
    clean = streamed(write(f"clean-{name}", text.encode()))
    whole = streamed(file := write(name, text.encode(encoding)), encoding=encoding)
    assert sorted(whole) == sorted(clean)
    assert whole == clean or "16" in encoding or "2022" in encoding
    for start in (1, 70, len(whole) - 1):
        assert streamed(file, start, encoding=encoding) == whole[start:]


@pytest.mark.parametrize(
    ("encoding", "stored"),
    [("cp1252", "c841893a39f5"), ("utf-16", "0e6dd5414801"), ("utf-16-be", "0e6dd5414801")],
)
def test_a_stream_keeps_the_order_that_stored_runs_had(write, encoding, stored):
    """The digests are of what version 0.1.0 read, when it guessed these encodings."""
    file = write("a.txt", content("txt", WORDS["latin-1"], rows=1000).encode(encoding))
    samples = streamed(file, start=1000, encoding=encoding)
    assert hashlib.sha256(repr(samples).encode()).hexdigest()[:12] == stored


def test_the_spellings_of_an_encoding():
    def named(name):
        return validate_as(Text, {"name": "text", "path": "a", "encoding": name}).encoding

    assert {*map(named, ["Windows-1251", "win1251", "CP-1251", 1251])} == {"cp1251"}
    assert {*map(named, ["UTF8", "utf-8-sig"])} == {"utf-8"}
    for name in ("ansi", "base64", "", "a\0"):
        with pytest.raises(UsageError, match="no encoding that can be read"):
            named(name)


def test_a_split_may_have_an_encoding_of_its_own(write):
    text = content("csv", WORDS["windows-1251"])
    file, val = write("a.csv", text.encode()), write("b.csv", text.encode("cp1251"))
    with pytest.raises(UsageError, match=r"b\.csv, line 2.*data\.val_encoding"):
        load(file, val_path=str(val))
    splits = load(file, val_path=str(val), val_encoding="cp1251").splits
    assert splits["val"].inputs.equal(splits["train"].inputs)


def test_a_setting_that_no_file_is_read_with_is_refused(tmp_path):
    pq.write_table(
        pa.table({"text": ["ab"] * 9, "y": [*"abababbba"]}), file := tmp_path / "a.parquet"
    )
    for kind, more in ((Table, {"name": "table", "target": "y"}), (Text, {"name": "text"})):
        for key, value in (("encoding", "cp1251"), ("header", False)):
            with pytest.raises(UsageError, match=f"data.{key}=.*Leave it out"):
                load_data(kind(path=str(file), **more, **{key: value}), LoadOptions("custom"))
    with pytest.raises(UsageError, match=r"no effect without data\.val_path"):
        validate_as(Text, {"name": "text", "path": "a", "val_encoding": "cp1251"})


def test_new_files_for_a_run_have_their_own_encoding(lab):
    text, new = (content("csv", WORDS["windows-1251"], rows) for rows in (40, 7))
    for name, encoding in (("clean", "utf-8"), ("saved", "cp1251")):
        lab.write(f"{name}.csv", text.encode(encoding))
        lab.write(f"new-{name}.csv", new.encode(encoding))
    assert "data.encoding" in lab.refused("run", TRAIN, "data.path=saved.csv")
    clean = lab.train(TRAIN, "data.path=clean.csv", into="clean")
    saved = lab.train(TRAIN, "data.path=saved.csv data.encoding=windows-1251", into="saved")
    saved.assert_identical_to(clean)
    assert saved.result["run_id"] == clean.result["run_id"]

    def output(*command):
        return lab.evenstep(*command, "--json").json

    expected = output("predict clean new-clean.csv")
    assert output("predict saved new-clean.csv") == expected
    assert output("predict clean new-saved.csv data.encoding=cp1251") == expected
    assert output("predict saved saved.csv")[:7] == expected
    assert "data.encoding" in lab.refused("predict clean new-saved.csv")
    assert "no effect" in lab.refused("predict clean new-clean.csv data.sheet=a")

    expected = output("eval clean data.test_path=new-clean.csv")
    assert output("eval saved data.test_path=new-clean.csv") == expected
    assert output("eval clean data.test_path=new-saved.csv data.encoding=cp1251") == expected


def test_a_run_that_was_stored_without_an_encoding(lab):
    text = content("csv", WORDS["latin-1"], rows=40)
    lab.write("saved.csv", text.encode("cp1252"))
    lab.write("new.csv", content("csv", WORDS["latin-1"], rows=7, first=40).encode("cp1252"))
    run = lab.train(TRAIN, "data.path=saved.csv data.encoding=cp1252")
    stored = run.config
    stored["data"] = {key: value for key, value in stored["data"].items() if "encoding" not in key}
    lab.write("run/config.yaml", yaml.safe_dump(stored))
    assert "data.encoding" in lab.evenstep("eval run", code=2).err
    scores = lab.evenstep("eval run data.encoding=cp1252 data.test_path=new.csv --json").json
    assert scores["val/loss"] == pytest.approx(run.result["metrics"]["val/loss"])
    assert scores["test/count"] == 7


def test_settings_that_are_not_utf8_are_refused(lab):
    lab.write("conf/experiment/mine.yaml", "seed: 1\nname: привет\n".encode("cp1251"))
    message = lab.refused("plan +experiment=mine")
    assert "mine.yaml, line 2: this is not text in UTF-8. Save it as UTF-8." in message
