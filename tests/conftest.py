import os
import sys
from functools import partial

import pytest
import torch
from hypothesis import HealthCheck, settings
from pool import Pools, separate_machines

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# Only the ranks of the fixtures below see a GPU, so that all other tests are the same on every machine.
HAS_GPU, GPUS = torch.cuda.device_count() > 0, os.environ.get("CUDA_VISIBLE_DEVICES", "0")
os.environ["CUDA_VISIBLE_DEVICES"] = ""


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


@pytest.fixture(
    scope="session",
    params=["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not HAS_GPU, reason="there is no GPU"))],
)
def on_device(request):
    """As ``on_ranks``, over NCCL on one GPU or over Gloo. ``on_device.device`` says which."""
    pools = Pools(partial(separate_machines, request.param, GPUS), is_own_process=True)
    run = partial(pools.run)
    run.device = request.param
    yield run
    pools.close()


@pytest.fixture(scope="session")
def on_gpu():
    """``on_gpu(main, *args)`` is the result of one rank on a GPU."""
    if not HAS_GPU:
        pytest.skip("there is no GPU")
    pools = Pools(partial(separate_machines, "cuda", GPUS), is_own_process=True)
    yield lambda main, *args: pools.run(main, "dp=1", *args)[0]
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
