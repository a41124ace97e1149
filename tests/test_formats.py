import pytest

from dfm.errors import UserError
from dfm.formats import parse_record
from dfm.inference.source import Notes


@pytest.mark.parametrize(
    ("content", "message"),
    [(b'{"format_version": 2, "anything": 1}', "upgrade dfm"), (b'{"format_version": 1}', "mend"), (b"{", "mend")],
)
def test_a_newer_record_is_told_from_a_damaged_one(content, message):
    with pytest.raises(UserError, match=message):
        parse_record(Notes, content, "dfm.json", "mend it")
