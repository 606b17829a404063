"""Drawn families, shapes, rows, objectives, layouts and options, each against one device and Transformers.

Set ISOSHARD_DRAWS for a longer run.
"""

import os
import random

import pytest
import ranks
from losses import LABELS, make_rows, make_starting_logprobs, make_task, reference_objective_step
from oracle import FAMILIES, assert_steps_match, make_documents, make_model

from isoshard.mesh.layout import AXES, Layout

# Each is an objective and its beta. The draws take them in turn.
OBJECTIVES = [("sft", None), ("dpo", 0.3), ("reward", None), ("sft", None), ("grpo", 0.0)]
OBJECTIVES += [("classify", None), ("distill", None), ("grpo", 0.2)]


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

    name, beta = OBJECTIVES[seed % len(OBJECTIVES)]
    family, dropout = draw(*(x for x in FAMILIES if x != "bert" or beta is None)), draw(0, 0.3)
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
    path = make_model(tmp_path / "model", family, dropout=dropout, labels=LABELS.get(name, 0), **shape)
    teacher = None
    if name == "distill":  # It is wider and deeper than the student, and of any family of the same kind.
        kind = "bert" if family == "bert" else draw("qwen2", "gemma3_text", "gpt2")
        larger = {"hidden_size": heads * 8, "num_hidden_layers": shape["num_hidden_layers"] + 1}
        teacher = make_model(tmp_path / "teacher", kind, dropout=0.2, **shape | larger)
    task = make_task(path, name, beta, teacher)
    lengths = [draw(2, 3, 150), *(generator.randint(1, 40) for _ in range(draw(name != "sft", 2, 7)))]
    documents, lora = make_documents(lengths, seed, vocabulary), draw({}, {}, {}, {"lora_rank": 2})
    options = {
        "sequence_parallel": draw(True, False),
        "micro_tokens": draw(1, 30, None),
        "recompute": draw("none", "selective", "most", "full"),
        "shard_weights": draw(True, False),
        "interleave": interleave,
    }
    print(name, beta, family, layout, shape, lengths, options, lora, dropout)
    rows = make_rows(name, documents, vocabulary, seed)
    step = task, rows, make_starting_logprobs(rows, vocabulary)
    result = on_ranks(ranks.objective_step, str(layout), *step, **options, **lora)[-1]
    expected = [on_ranks(ranks.objective_step, "dp=1", *step, **lora)[0]]
    if not (lora or ((dropout or balancing) and name not in ("dpo", "grpo", "reward"))):
        expected.append(reference_objective_step(name, path, *step[1:], beta, teacher))
    for other in expected:
        assert_steps_match(result, other, 1e-9)
        assert result[3] == pytest.approx(other[3], rel=1e-9)
