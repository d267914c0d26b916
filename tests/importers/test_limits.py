"""A value beyond a limit is capped with a note, and an error names the file's own key."""

import pytest

from evenstep.errors import UsageError
from tests.importers.test_table import CASES, file_of
from tests.support.importing import SMALL, imported, setting


def test_a_time_out_that_stands_for_never_imports_and_runs(lab):
    lab.write("a.yaml", "learning_rate: 1.0e-4\nmax_steps: 1\nddp_timeout: 180000000")
    said = " ".join(lab.evenstep("import a.yaml --out conf/experiment/a.yaml").out.split())
    assert "ddp_timeout=180000000 is beyond a limit, so it is capped: parallel.timeout=365d" in said
    assert lab.train("+experiment=a", SMALL).config["parallel"]["timeout"] == "8760h"


@pytest.mark.parametrize(
    ("trainer", "name", "value", "key", "capped"),
    [
        ("huggingface", "ddp_timeout", 10**15, "parallel.timeout", "8760h"),
        ("huggingface", "dataloader_num_workers", 512, "hardware.workers", 256),
        ("huggingface", "ddp_bucket_cap_mb", 10**7, "parallel.bucket_size", "999999M"),
        ("huggingface", "save_steps", 2**63, "checkpoint.every", 10**18),
        ("huggingface", "seed", 2**32 + 5, "seed", 5),
        ("huggingface", "project", "p" * 200, "wandb.project", "p" * 128),
        ("mindformers", "dataloader_num_workers", 10**20, "hardware.workers", 256),
        ("cerebras", "job_time_sec", 10**9, "hardware.time", "8760h"),
        ("clika", "print_ma_window_size", 10**15, "log.window", 2**40),
    ],
)
def test_a_value_beyond_a_limit_is_capped(tmp_path, trainer, name, value, key, capped):
    result = imported(tmp_path, file_of(trainer, {name: value}), trainer)
    config = result.config
    assert (config[key] if key == "seed" else setting(config, key)) == capped
    assert any(name in note and "capped" in note for note in result.differences)


@pytest.mark.parametrize("trainer", CASES)
def test_an_error_names_the_files_own_key(tmp_path, trainer):
    refusals = 0
    for base, values in CASES[trainer]:
        for name in (name for name, value in values.items() if type(value) in (int, float)):
            try:
                imported(tmp_path, file_of(trainer, base | {name: -3}), trainer)
            except UsageError as error:
                assert f"{name}=-3" in str(error)
                refusals += 1
    assert refusals
