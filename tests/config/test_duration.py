from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evenstep.config.fields import Duration, Unit


@pytest.mark.parametrize(
    ("written", "amount", "unit"),
    [
        (500, 500, Unit.STEPS),
        (1e3, 1000, Unit.STEPS),
        ("10_000 steps", 10_000, Unit.STEPS),
        ("3epochs", 3, Unit.EPOCHS),
        ("1 Epoch", 1, Unit.EPOCHS),
        ("2.5EPOCHS", Fraction(5, 2), Unit.EPOCHS),
        ("1e6samples", 10**6, Unit.SAMPLES),
        ("2e9tokens", 2 * 10**9, Unit.TOKENS),
        ("0.1%", Fraction(1, 10), Unit.PERCENT),
        ("45s", 45, Unit.SECONDS),
        ("30 min", 1800, Unit.SECONDS),
        ("2h", 7200, Unit.SECONDS),
        ("12:00:00", 43200, Unit.SECONDS),
    ],
)
def test_spellings(written, amount, unit):
    assert Duration.parse(written) == Duration(Fraction(amount), unit)


@pytest.mark.parametrize(
    "written",
    [
        "",
        "epochs",
        "3 weeks",
        "5m",
        -1,
        "-3epochs",
        True,
        None,
        "nan",
        1e400,
        "1e99",
        "1e-99h",
        [3],
    ],
)
def test_what_is_not_a_duration_is_refused(written):
    with pytest.raises(ValueError, match="duration"):
        Duration.parse(written)


@pytest.mark.parametrize(("written", "hint"), [(0.1, "10%"), (2.5, "2.5epochs")])
def test_a_bare_fraction_is_not_guessed_at(written, hint):
    with pytest.raises(ValueError, match=hint):
        Duration.parse(written)


@given(st.decimals(0, 10**12, places=6), st.sampled_from(Unit))
def test_the_stored_form_reads_back_exactly(amount, unit):
    duration = Duration.parse(f"{amount:f}{unit}")
    assert duration.amount == Fraction(amount)
    assert Duration.parse(str(duration)) == duration


@given(st.text() | st.text("0123456789.e+-_ %:sepochmin", max_size=12))
def test_any_text_parses_or_is_refused(text):
    try:
        duration = Duration.parse(text)
    except ValueError:
        return
    assert Duration.parse(str(duration)) == duration
