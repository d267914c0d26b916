import gzip
import itertools

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from evenstep.config.data import Text
from evenstep.data import load_data
from evenstep.data.codec import LoadOptions
from evenstep.data.streams import Reading
from evenstep.data.text import source as records
from evenstep.errors import UsageError
from tests.support.layouts import assert_same_run, on
from tests.support.pretrained import as_lines

GPT = (
    "model=gpt model.layers=1 model.width=8 task=causal_lm data=text data.stream=true "
    "data.context=8 log.every=1"
)


def rows(count, start=0):
    return [{"text": f"row {n}" + " é" * (n % 5)} for n in range(start, start + count)]


def train_split(path, **settings):
    text = Text(name="text", path=str(path), tokenizer="bytes", context=24, holdout=7, **settings)
    return load_data(text, LoadOptions("causal_lm")).splits["train"]


def listed(samples):
    return [tokens.tolist() for tokens, _ in samples]


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(records, "_CHUNK_BYTES", 300)
    monkeypatch.setattr(records, "_CHUNK_ROWS", 20)


@pytest.mark.parametrize("pack", [True, False])
@pytest.mark.parametrize("kind", ["jsonl", "jsonl.gz", "parquet", "txt", "utf16.txt"])
def test_a_stream_gives_the_cached_samples_from_any_start(tmp_path, kind, pack):
    for part, some in enumerate([rows(300), rows(3, 300), rows(200, 303)]):
        file, plain = tmp_path / f"{part}.{kind}", "".join(f"{row['text']}\r\n" for row in some)
        if kind == "parquet":
            pq.write_table(pa.Table.from_pylist(some), file, row_group_size=70)
        elif "txt" in kind:
            file.write_bytes(plain.encode("utf-16" if "16" in kind else "utf-8-sig"))
        else:
            raw = as_lines(some).encode()
            file.write_bytes(gzip.compress(raw) if "gz" in kind else raw)
    files = tmp_path / f"*.{kind}"
    cached, stream = (
        train_split(files, pack=pack, split_seed=None),
        train_split(files, pack=pack, stream=True),
    )
    expected = listed(cached[index] for index in range(len(cached)))
    assert (stream.size, listed(stream.read(Reading()))) == (len(expected), expected)

    orders = [listed(stream.read(Reading(0, epoch, window=100))) for epoch in range(4)]
    assert sorted(orders[0]) == sorted(expected)
    assert len({repr(order) for order in orders}) > 1
    for start in (1, 64, 150, stream.size - 1, stream.size):
        assert listed(stream.read(Reading(0, 0, window=100), start)) == orders[0][start:]


def test_a_start_near_the_end_reads_only_the_end(tmp_path, monkeypatch):
    (file := tmp_path / "rows.jsonl").write_text(as_lines(rows(3000)))
    stream, parsed, parse = train_split(file, stream=True), [], records._object_in
    monkeypatch.setattr(records, "_object_in", lambda *given: parsed.append(1) or parse(*given))
    assert len(list(stream.read(Reading(), stream.size - 2))) == 2
    assert len(parsed) < 30


def test_a_file_that_changes_while_it_is_read_is_noticed(tmp_path):
    (file := tmp_path / "rows.jsonl").write_text(as_lines(rows(3000)))
    samples = train_split(file, stream=True).read(Reading())
    list(itertools.islice(samples, 5))
    with file.open("a") as appended:
        appended.write(as_lines(rows(1)))
    with pytest.raises(UsageError, match=r"rows\.jsonl was altered"):
        list(samples)


def test_three_epochs_of_a_counted_stream(lab):
    lab.write("rows.jsonl", as_lines(rows(2048)))
    command = f"{GPT} data.path=rows.jsonl data.pack=false data.holdout=0 train.duration=3epochs"
    assert lab.plan(command, "train.batch_size=1")["steps"] == 6144
    spread = f"{command} train.batch_size=2 hardware.devices=2 scheduler=cosine"
    assert lab.train(spread, "train.stop_after=1").result["steps"] == 3072
    assert "2,048 samples × 3 epochs" in lab.last.out


def test_files_of_7_and_3_rows_on_two_ranks(lab):
    lab.write("a.jsonl", as_lines(rows(7)))
    lab.write("b.jsonl", as_lines(rows(3)))
    data = "data.path=*.jsonl data.val_path=*.jsonl data.pack=false"
    run = lab.train(GPT, data, "train.batch_size=4 train.duration=2epochs", on(2, "fsdp"))
    assert (run.series("val/count"), run.series("samples")[-1]) == ([10], 20)


def test_resume_is_exact_and_works_on_another_layout(lab):
    lab.write("rows.jsonl", as_lines(rows(300)))
    command = f"{GPT} data.path=rows.jsonl train.batch_size=64 train.shuffle_window=100"
    command += " train.duration=2epochs precision=fp64 optimizer=sgd"
    unbroken = lab.train(command, into="unbroken")
    lab.train(command, "train.stop_after=3 hardware.workers=1")
    lab.train(command).assert_identical_to(unbroken)
    lab.train(command, "train.stop_after=9", into="moved")
    assert_same_run(lab.train(command, on(2, "zero micro=8"), into="moved"), unbroken)


def test_changed_data_is_never_continued_in_silence(lab):
    lab.write("rows.jsonl", as_lines(rows(50)))
    command = f"{GPT} data.path=rows.jsonl train.batch_size=4 train.duration=6 train.stop_after=2"
    lab.evenstep("run", command)
    (first,) = lab.runs()
    lab.write("rows.jsonl", as_lines(rows(50)).replace("row 25", "row 52"))
    assert "the data has changed" in lab.refused("run", command, f"run_dir={first.path}")
    again = lab.evenstep("run", command)
    assert f"data has changed since run {first.result['run_id']}" in again.err
    assert [run.state for run in lab.runs()] == [("paused", 2)] * 2
