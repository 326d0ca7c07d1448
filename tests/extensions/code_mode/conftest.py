import pytest

from tests.support.programs import Shop


@pytest.fixture
def shop():
    return Shop()
