"""The bytes that a layer sends under 1D and 2D, counted by running a rank on tensors without data."""

import argparse
import json
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest import mock

from benchmarks.harness import table

HIDDEN = 4096
LAYER = {
    "model_type": "gpt2",
    "n_layer": 1,
    "n_embd": HIDDEN,
    "n_head": 64,
    "n_positions": 512,
    "attn_pdrop": 0,
}


def count(options: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(LAYER))
        rows = []
        for side in (2, 4, 8):
            for tokens in (4096, 16_384, 65_536):
                line, grid = (
                    _mean_sent(folder, f"tp={size}", tokens) for size in (side**2, f"{side}x{side}")
                )
                rows.append(
                    [
                        str(side**2),
                        f"{tokens:,}",
                        f"{line / 2**20:,.0f}",
                        f"{grid / 2**20:,.0f}",
                        f"{grid / line:.2f}",
                    ]
                )
    title = f"traffic: MiB a rank sends in a layer's forward and backward, hidden size {HIDDEN:,}, bf16"
    table(title, ["ranks", "tokens", "1D", "2D", "2D / 1D"], rows)


def _mean_sent(folder: str, text: str, tokens: int) -> float:
    """With sizes that divide, all ranks send as much, so the first stands for them."""
    from benchmarks.mesh.lone_rank import lone_mesh
    from isoshard.commands.synthetic import layers_alone, random_documents
    from isoshard.engine.model import Model
    from isoshard.mesh.layout import Layout

    mesh = lone_mesh(Layout.parse(text), "meta", fills=False)
    arch = layers_alone(folder.architecture)
    model = Model(replace(folder, architecture=arch), mesh, precision="bf16", micro_tokens=tokens)
    before = mesh.job.log.sent
    with mock.patch.object(Model, "_total"):
        model.start_backward(random_documents(arch, tokens // 512, 512, 0))
    return mesh.job.log.sent - before
