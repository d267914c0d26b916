import gzip

import pytest
import torch
from sklearn.datasets import load_digits

from evenstep.data import builtin as fashion_mnist
from evenstep.data import load_data
from evenstep.errors import UsageError
from tests.support.datasets import TEXT, write_fashion
from tests.support.settings import make_settings


def load(**data):
    return load_data(make_settings(data=data).data)


def test_the_digits_are_scikit_learns():
    splits, reference = load(name="digits", split_seed=None, holdout=899).splits, load_digits()
    inputs, targets = (
        torch.cat(pair) for pair in zip(splits["train"][:], splits["val"][:], strict=True)
    )
    assert len(splits["train"]) == 898
    assert (inputs * 16).tolist() == reference.data.tolist()
    assert targets.tolist() == reference.target.tolist()


def test_the_split_seed_picks_the_held_out_digits():
    assert load(name="digits").fingerprint != load(name="digits", split_seed=1).fingerprint
    with pytest.raises(UsageError, match="leaves none of the 1,797"):
        load(name="digits", holdout=2000)


def test_each_character_is_a_target_once(tmp_path):
    (tmp_path / "input.txt").write_text(TEXT)
    data, alphabet = load(name="shakespeare", path=str(tmp_path), context=7), sorted(set(TEXT))
    cut = len(TEXT) * 9 // 10
    for split, text in (("train", TEXT[:cut]), ("val", TEXT[cut:])):
        inputs, targets = data.splits[split][:]
        assert "".join(alphabet[i] for i in targets[targets != -100]) == text[1:]
        assert "".join(alphabet[i] for i in inputs[targets != -100]) == text[:-1]
    assert data.size.tokens_per_sample == 7


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_text_as_windows_saves_it(tmp_path, encoding):
    (tmp_path / "clean").write_text(TEXT)
    (tmp_path / "saved").write_bytes(TEXT.replace("\n", "\r\n").encode(encoding))
    clean, saved = (load(name="shakespeare", path=str(tmp_path / n)) for n in ("clean", "saved"))
    assert clean.fingerprint == saved.fingerprint


def test_fashion_files_packed_or_not(tmp_path):
    settings = {"name": "fashion_mnist", "path": str(write_fashion(tmp_path)), "holdout": 0.25}
    packed = load(**settings)
    image, label = packed.splits["val"][3]
    assert (packed.size.train, packed.size.val, packed.size.test) == (30, 10, 10)
    assert (image.shape, label, image[0, 3].sum(), image.sum()) == ((1, 28, 28), 3, 28, 28)
    for file in list(tmp_path.iterdir()):
        file.with_suffix("").write_bytes(gzip.decompress(file.read_bytes()))
        file.unlink()
    assert load(**settings).fingerprint == packed.fingerprint


@pytest.mark.parametrize("name", ["digits", "fashion_mnist", "shakespeare"])
@pytest.mark.parametrize("content", [None, b"", b"\x1f\x8b broken", b"\xff\xd8 a photo"])
def test_missing_or_broken_files_are_explained(tmp_path, name, content):
    for file in ["digits.csv.gz", "input.txt", *fashion_mnist.FASHION_MNIST_FILES.checksums] * (
        content is not None
    ):
        (tmp_path / file).write_bytes(content)
    with pytest.raises(UsageError, match=r"data\.path"):
        load(name=name, path=str(tmp_path))


@pytest.mark.skipif(
    not fashion_mnist.FASHION_MNIST_FILES.system_folder.exists(),
    reason="needs Debian's dataset-fashion-mnist",
)
def test_debians_fashion_mnist_is_found_and_passes_the_checksums(tmp_path, monkeypatch):
    monkeypatch.setenv("EVENSTEP_CACHE", str(tmp_path))
    monkeypatch.setattr("evenstep.data.builtin._download", lambda *_: pytest.fail("downloaded"))
    size = load(name="fashion_mnist").size
    assert (size.train, size.val, size.test) == (55_000, 5_000, 10_000)
