import pytest

from pagemoe.pager.errors import PagemoeError
from pagemoe.units import format_size, parse_resident, parse_size

SIZES = {"8GiB": 8 << 30, "8g": 8 << 30, "8GB": 8 * 10**9, " 1.5 MiB ": 3 << 19, ".5k": 512, "12B": 12, 7: 7, 2e9: 2e9}


@pytest.mark.parametrize("text", SIZES)
def test_sizes_are_read_as_people_write_them(text):
    assert parse_size("budget", text) == SIZES[text]


@pytest.mark.parametrize("text", ["", "lots", "-1GiB", -1, "8 GiBs", "1e9", "nan", float("inf"), True, "9" * 400])
def test_a_bad_size_names_its_option(text):
    with pytest.raises(PagemoeError, match="host_memory must be a size"):
        parse_size("host_memory", text)


@pytest.mark.parametrize(("text", "slots"), [(3, 3), ("3", 3), (999, 100), ("29%", 29), ("0.1%", 1), ("100%", 100)])
def test_resident_is_a_count_or_a_share(text, slots):
    assert parse_resident(text, 100) == slots


@pytest.mark.parametrize("text", [0, -1, "0%", "101%", 0.25, "half", True, ""])
def test_a_bad_resident_is_refused(text):
    with pytest.raises(PagemoeError, match="resident must be"):
        parse_resident(text, 100)


def test_sizes_are_printed_with_three_digits():
    assert [format_size(n) for n in (5, 1536, 25 << 20, 300 << 30)] == ["5 B", "1.50 KiB", "25.0 MiB", "300 GiB"]
