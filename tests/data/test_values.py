import pytest

from fsdet.data.formats.values import parse_pixels


@pytest.mark.parametrize(
    "texts",
    [
        ("12.5", "1360"),
        ("12,5", "1360"),
        ("12,5", "1.360"),
        ("12,500", "1.360,0"),
        ("12.5", "1,360.0"),
        ("12,5", "1\xa0360"),
    ],
)
def test_separators_of_any_locale_give_the_same_pixels(texts):
    assert parse_pixels(texts, ["xmin", "xmax"], "object 1") == [12.5, 1360]
