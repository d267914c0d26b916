"""Writing a file or a folder under a temporary name, and then renaming it."""

import pytest

from evenstep import cache
from evenstep.runs.files import replacing


@pytest.mark.parametrize("make", ["touch", "mkdir"])
def test_a_draft_appears_whole_or_leaves_nothing(tmp_path, make):
    with pytest.raises(KeyboardInterrupt), replacing(tmp_path / "out") as draft:
        getattr(draft, make)()
        raise KeyboardInterrupt
    assert not [*tmp_path.iterdir()]
    with replacing(tmp_path / "out") as draft:
        getattr(draft, make)()
        assert not (tmp_path / "out").exists()
    assert [*tmp_path.iterdir()] == [tmp_path / "out"]


def test_without_locks_the_first_cache_entry_to_be_finished_stays(tmp_path, monkeypatch):
    def no_locks(*_):
        raise OSError("no locks")

    def overtaken(folder):
        cache.cached("kind", "key", lambda theirs: (theirs / "file").write_text("first"))
        return (folder / "file").write_text("the second")

    monkeypatch.setenv("EVENSTEP_CACHE", str(tmp_path))
    monkeypatch.setattr(cache.fcntl, "flock", no_locks)
    folder, size = cache.cached("kind", "key", overtaken)
    assert ((folder / "file").read_text(), size) == ("first", 5)
    assert not [*folder.parent.glob(".*")]
