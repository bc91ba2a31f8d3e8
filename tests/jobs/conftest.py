import pytest


@pytest.fixture
def contents(tmp_path):
    """Every file under the working folder, to show that a command changed nothing."""
    return lambda: {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}
