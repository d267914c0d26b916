from scripts import public_names


def test_no_public_name_is_removed_or_renamed():
    gone = sorted(public_names.recorded() - public_names.current())
    assert not gone, "Users' scripts rely on these. Keep them working beside any new name."


def test_every_public_name_is_recorded():
    new = sorted(public_names.current() - public_names.recorded())
    assert not new, "To record these, run: python scripts/public_names.py"
