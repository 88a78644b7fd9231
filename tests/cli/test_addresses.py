import pytest

from otel_witness.addresses import Address
from otel_witness.errors import UsageError


@pytest.mark.parametrize(
    ("text", "parsed"),
    [("80", "127.0.0.1:80"), (" http://localhost:80/ ", "localhost:80"), ("[::1]:0", "[::1]:0")],
)
def test_an_address_as_users_type_it(text, parsed):
    assert str(Address.parse(text)) == parsed


@pytest.mark.parametrize("text", ["", "localhost", "localhost:65536", "9" * 5000])
def test_what_is_no_address(text):
    with pytest.raises(UsageError, match="write HOST:PORT"):
        Address.parse(text)
