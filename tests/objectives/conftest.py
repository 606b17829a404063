import pytest
from oracle import make_model


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model"), dropout=0.2)


@pytest.fixture
def command(cli, on_ranks, monkeypatch):
    """Run a command on the ranks that are already there. It must end with ``status``."""
    monkeypatch.setattr(
        "isoshard.commands.launch.run", lambda main, layout, *a, device: on_ranks(main, str(layout), *a)
    )

    def call(*arguments, status=0):
        ended, stdout, stderr = cli(*arguments)
        assert ended == status, stdout + stderr
        return stdout, stderr

    return call
