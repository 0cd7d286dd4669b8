import pytest
from joining.launchers import Launchers


@pytest.fixture
def start(tmp_path):
    return Launchers(tmp_path)
