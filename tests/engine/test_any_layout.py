"""Drawn families, shapes, documents, layouts and options, each against one device and Transformers.

Set ISOSHARD_DRAWS for a longer run.
"""

import os
import random

import pytest
import ranks
from oracle import FAMILIES, assert_steps_match, make_documents, make_model, reference_step

from isoshard.mesh.layout import AXES, Layout
from isoshard.model.hf.folder import ModelFolder


def draw_layout(draw, has_experts):
    sizes = dict.fromkeys(["rows", *AXES], 1)
    for factor in draw([2], [3], [2, 2], [2, 3], [2, 2, 2], [2, 2, 2]):
        sizes[draw(*(axis for axis in sizes if has_experts or axis != "ep"))] *= factor
    rows = sizes.pop("rows")
    return Layout(**sizes | {"tp": sizes["tp"] * rows}, tp_rows=rows if rows > 1 else draw(None, None, 1))


@pytest.mark.parametrize("seed", range(int(os.environ.get("ISOSHARD_DRAWS", 60))))
def test_every_gradient(on_ranks, tmp_path, seed):
    generator = random.Random(seed)

    def draw(*choices):
        return generator.choice(choices)

    family, dropout = draw(*FAMILIES), draw(0, 0.3)
    has_experts = family in ("mixtral", "qwen3_moe")
    layout, kv_heads, vocabulary, interleave = (
        draw_layout(draw, has_experts),
        draw(1, 2, 3, 5),
        draw(3, 11, 97),
        draw(1, 2),
    )
    heads = kv_heads * max(draw(1, 2, 3), -(-layout.grid[1] * layout.ulysses // kv_heads))
    shape = {
        "num_hidden_layers": max(2, layout.pp * interleave) + draw(0, 1),
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "hidden_size": heads * draw(3, 7),
        "head_dim": draw(4, 6),
        "intermediate_size": draw(1, 3, 23),
        "vocab_size": vocabulary,
        "tie_word_embeddings": draw(True, False),
    }
    balancing = draw(0.0, 0.5) if has_experts else 0
    if has_experts:
        experts = "num_local_experts" if family == "mixtral" else "num_experts"
        shape |= {experts: max(3, layout.ep) + draw(0, 1, 4), "router_aux_loss_coef": balancing}
    folder = ModelFolder.open(make_model(tmp_path, family, dropout=dropout, **shape))
    lengths = [draw(2, 3, 150), *(generator.randint(1, 40) for _ in range(draw(0, 2, 7)))]
    documents, lora = make_documents(lengths, seed, vocabulary), draw({}, {}, {}, {"lora_rank": 2})
    options = {
        "sequence_parallel": draw(True, False),
        "micro_tokens": draw(1, 30, None),
        "recompute": draw("none", "selective", "most", "full"),
        "shard_weights": draw(True, False),
        "interleave": interleave,
    }
    print(family, layout, shape, lengths, options, lora, dropout)
    main = ranks.second_step if lora else ranks.step
    result = on_ranks(main, str(layout), folder, documents, **options, **lora)[-1]
    assert_steps_match(result, on_ranks(main, "dp=1", folder, documents, **lora)[0], 1e-9)
    if not (dropout or balancing or lora):
        assert_steps_match(result, reference_step(tmp_path, documents), 1e-9)
