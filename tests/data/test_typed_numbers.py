"""Numbers as people type them, in a flag, a plan or the page."""

import pytest

from gpucast_data.fields import Field
from gpucast_data.io.cells import field_value
from gpucast_data.schema.errors import InputError

COUNT = Field(name="seq_len", type="integer", help="")
AMOUNT = Field(name="ttft_ms", type="number", help="")
TOKENS = Field(name="train_tokens", type="number", help="", maximum=1e15)


@pytest.mark.parametrize(
    ("field", "text", "number"),
    [
        (COUNT, "2,000", 2000),
        (COUNT, "8k", 8000),
        (COUNT, " 8 K ", 8000),
        (COUNT, "8Ki", 8192),
        (COUNT, "16.1k", 16100),
        (AMOUNT, "2,000", 2000),
        (AMOUNT, "1,500", 1500),
        (AMOUNT, "0,500", 0.5),
        (AMOUNT, "1,5k", 1500),
        (TOKENS, "1,024", 1024),
        (TOKENS, "1T", 10**12),
        (TOKENS, "300B", 3 * 10**11),
        (TOKENS, "2.5M", 2_500_000),
    ],
)
def test_a_typed_number_is_read(field, text, number):
    assert field_value(field, text) == number


@pytest.mark.parametrize(
    ("field", "text"),
    [
        (AMOUNT, "500m"),
        (AMOUNT, "1,234"),
        (COUNT, "k"),
        (COUNT, "1..k"),
        (COUNT, "1.0001k"),
        (Field(name="bytes", type="integer", help="", maximum=2**40), "16B"),
    ],
)
def test_a_doubtful_number_is_refused_by_name(field, text):
    with pytest.raises(InputError, match=field.name):
        field.check(field_value(field, text))
