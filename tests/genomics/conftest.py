import pytest

from tests.genome.conftest import genome  # noqa: F401 (a fixture)


@pytest.fixture
def convert(cli, tmp_path, without_beam):
    """Stores a whole genome, and gives its folder."""

    def run(fasta, *flags, name="genome"):
        status, printed = cli("genome", fasta, "-o", tmp_path / name, "--workers", 1, *flags)
        assert status == 0, printed
        return tmp_path / name

    return run
