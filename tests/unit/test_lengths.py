import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.paper import settings
from trialog import ConfigError
from trialog._core.config.lengths import epochs, in_batches
from trialog._core.config.parsing import parse_length
from trialog._core.config.settings import Length


@pytest.mark.parametrize(
    ("length", "config", "batches"),
    [
        (7, {}, 7),
        (1e3, {}, 1000),
        ({"batches": 7}, {}, 7),
        ({"records": 11}, {}, 2),
        ({"records": 1}, {}, 1),
        ({"records": 12}, {"resources.slots_per_trial": 3}, 4),
        ({"epochs": 3}, {}, 30),
        ({"epochs": 3}, {"records_per_epoch": 0}, 30),
        ({"epochs": 3}, {"records_per_epoch": 11}, 8),
        ({"epochs": 1}, {"records_per_epoch": 2}, 1),
    ],
)
def test_a_length_in_batches_of_four_from_a_loader_of_ten(length, config, batches):
    assert in_batches(parse_length(length, "until"), settings(config), loader_length=10) == batches


@pytest.mark.parametrize(
    "length", [0, -1, 1.5, True, "10", None, {}, {"epoch": 1}, {"epochs": 1, "batches": 1}, object]
)
def test_a_bad_length_is_refused_by_name(length):
    with pytest.raises(ConfigError, match=r"^until (must be|is of type)"):
        parse_length(length, "until")


@given(st.integers(8, 200), st.integers(1, 8), st.integers(1, 50))
def test_the_schedule_and_the_trial_agree_on_where_an_epoch_ends(records, batch_size, count):
    config = settings(
        {"records_per_epoch": records, "hyperparameters.global_batch_size": batch_size}
    )
    end = in_batches(Length(count=count, unit="epochs"), config, loader_length=3)
    calendar = epochs(config, loader_length=3)
    assert end == count * records // batch_size
    assert (calendar.containing(end - 1), calendar.containing(end)) == (count - 1, count)
