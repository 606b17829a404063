"""The example of online reinforcement learning, with a tiny model and a task to match."""

import runpy
from pathlib import Path
from statistics import mean

from oracle import make_model
from tokenizer import VOCABULARY, add_tokenizer

EXAMPLE = Path(__file__).parents[2] / "examples" / "online_rl.py"


def test_the_reward_rises(on_ranks, tmp_path):
    add_tokenizer(make_model(tmp_path, vocab_size=VOCABULARY))

    def letters(text):
        return sum(character.isascii() and character.isalpha() for character in text)

    first, second = on_ranks(runpy.run_path(str(EXAMPLE))["train"], "dp=2", str(tmp_path), letters, 20, 0.02)
    assert first == second
    assert mean(first[-3:]) > 2 * mean(first[:3])
