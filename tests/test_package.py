import sys
import zipfile

from tests.support.lab import REPOSITORY


def test_the_wheel_trains_in_an_empty_folder(lab, tmp_path):
    lab.execute(
        [sys.executable], "-m build --wheel --no-isolation --outdir", [tmp_path, REPOSITORY]
    )
    (wheel,) = tmp_path.glob("*.whl")
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")
    env = {"PYTHONPATH": str(tmp_path / "site")}
    where = "from evenstep.compose import BUILT_IN_CONF; print(BUILT_IN_CONF)"
    assert lab.execute([sys.executable, "-c", where], env=env).stdout.startswith(str(tmp_path))
    lab.execute([sys.executable], "-m evenstep run +experiment=digits", env=env)
    assert [run.state for run in lab.runs()] == [("finished", 460)]
