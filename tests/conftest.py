import os
import sys

import pytest
from hypothesis import HealthCheck, settings
from pool import Pools

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keep tokens out of the user's cache, and downloaded models in it."""
    from huggingface_hub import constants

    os.environ["HF_HOME"] = constants.HF_HOME
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def on_ranks():
    """``on_ranks(main, layout, *args)`` is ``isoshard.run`` on ranks that stay alive between tests."""
    pools = Pools()
    yield pools.run
    pools.close()


@pytest.fixture
def cli(monkeypatch, capfd):
    """Runs the command in this process, and gives its exit status, output and errors."""
    from isoshard.cli.app import main

    def call(*arguments):
        capfd.readouterr()
        monkeypatch.setattr(sys, "argv", ["isoshard", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, *capfd.readouterr()

    return call
