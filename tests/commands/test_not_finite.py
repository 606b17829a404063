"""Steps that are not finite, and getting past them."""

import pytest
from safetensors.torch import load_file


@pytest.mark.parametrize("rate", [1e30, 1e39])
def test_what_is_not_finite_reaches_no_checkpoint(train, tmp_path, rate):
    status, stderr = train(9, "--precision", "fp32", "--lr", rate, "--save-every", 1)
    assert (status, "try a lower rate" in stderr, (tmp_path / "run" / "model").exists()) == (1, True, False)
    files = list((tmp_path / "run").glob("checkpoints/*/*.safetensors"))
    assert len(files) == (rate < 1e38)
    assert all(x.isfinite().all() for file in files for x in load_file(file).values())
