"""Pairs and groups: their forms, their tokens beside TRL's, their refusals and their lengths."""

from types import SimpleNamespace

import datasets
import pyarrow
import pyarrow.parquet
import pytest
import trl
from data_rows import contents, reply, user, write_rows
from tokenizer import CALLS, REASONING, add_tokenizer

from isoshard import InputError, load_data

QUESTION, GOOD, BAD = user("Sky?"), reply("Blue"), reply("Green")
PAIR = {"prompt": [QUESTION], "chosen": [GOOD], "rejected": [BAD]}
TEXT_PAIR = {"prompt": "The sky is", "chosen": " blue", "rejected": " green"}
ID_PAIR = {"prompt_ids": [5, 6], "chosen_ids": [7, 8, 9], "rejected_ids": [7, 10]}
GROUP = {"prompt": [QUESTION], "completions": [[GOOD], "Green", reply("Red")], "rewards": [1, 0.25, -2]}
ID_GROUP = {"prompt_ids": [5, 6], "completion_ids": [[7, 8, 9], [10]], "rewards": [0.1, 0]}
SAMPLED = ID_GROUP | {"logprobs": [[-0.1, -0.2, -0.3], [-4]]}
WHOLE_CHATS = {"chosen": [QUESTION, GOOD], "rejected": [QUESTION, BAD]}
ASKED_AGAIN = {"chosen": [BAD, QUESTION, GOOD], "rejected": [GOOD, QUESTION, BAD]}

ORDINARY_PAIRS = [
    TEXT_PAIR,
    TEXT_PAIR | {"chosen": " blue</s>"},
    {"prompt": "It is a", "chosen": "b", "rejected": "c"},  # The prompt's end merges with one side.
    {"chosen": "The sky is blue", "rejected": "The sky is green"},
    {"chosen": "The sky is blue", "rejected": "The sky is blue, no"},
    PAIR,
    WHOLE_CHATS,
    PAIR | {"prompt": [user("Hi"), reply("Ahoy"), QUESTION], "tools": [{"name": "look"}]},
]


def prepared_by(trainer, row, tokenizer):
    arguments = SimpleNamespace(dataset_num_proc=None, max_length=None)
    rows = datasets.Dataset.from_list([row])
    return trainer._prepare_dataset(SimpleNamespace(_tokenizer=tokenizer), rows, tokenizer, arguments, "")[0]


@pytest.mark.parametrize("row", ORDINARY_PAIRS)
def test_a_pair_has_the_tokens_that_trl_gives_it(load, model, row):
    tokenizer = add_tokenizer(model, CALLS, merges=[("a", "b")])
    theirs = prepared_by(trl.DPOTrainer, row, tokenizer)
    prompt, sides = theirs["prompt_ids"], (theirs["chosen_ids"], theirs["rejected_ids"])
    ours = contents(load(row, merges=[("a", "b")])[0])
    assert ours == [(prompt + side, [-100] * len(prompt) + side) for side in sides]

    theirs = prepared_by(trl.RewardTrainer, row, tokenizer)
    scored = load(row, merges=[("a", "b")], objective="reward")[0]
    assert [document.ids.tolist() for document in scored] == [theirs["chosen_ids"], theirs["rejected_ids"]]
    assert scored.targets == 2


def shared_gpt(message):
    return {"from": {"user": "human", "assistant": "gpt"}[message["role"]], "value": message["content"]}


@pytest.mark.parametrize("objective", ["dpo", "reward"])
@pytest.mark.parametrize(
    ("row", "plain"),
    [
        (PAIR | {"chosen": "Blue", "rejected": "Green"}, PAIR),
        (PAIR | {"prompt": "Sky?"}, PAIR),
        (ASKED_AGAIN | {"prompt": "Sky?"}, ASKED_AGAIN | {"prompt": [QUESTION]}),
        (WHOLE_CHATS | {"prompt": [QUESTION]}, PAIR),
        (WHOLE_CHATS | {"prompt": "Sky?", "question": "Sky?", "score_chosen": 8}, PAIR),
        (WHOLE_CHATS | {"prompt": "Sky?", "messages": [QUESTION, GOOD]}, PAIR),
        (
            {
                "conversations": [shared_gpt(QUESTION)],
                "chosen": shared_gpt(GOOD),
                "rejected": shared_gpt(BAD),
            },
            PAIR,
        ),
        ({"instruction": "Sky?", "input": "", "chosen": "Blue", "rejected": "Green"}, PAIR),
        (PAIR | {"system": "s"}, PAIR | {"prompt": [{"role": "system", "content": "s"}, QUESTION]}),
        (
            {"chosen_ids": [5, 6, 7], "rejected_ids": [5, 6, 8]},
            ID_PAIR | {"chosen_ids": [7], "rejected_ids": [8]},
        ),
    ],
)
def test_other_ways_of_writing_the_same_pair(load, row, plain, objective):
    data, _ = load(row, plain, objective=objective)
    assert data.row_count == 2
    assert contents(data.row(0).documents) == contents(data.row(1).documents)


def test_token_ids_are_taken_as_they_are_without_a_tokenizer(original):
    data = load_data(write_rows(original, ID_PAIR | {"margin": 0.3}, ID_PAIR), original)
    assert (data.objective, data.notes()) == ("dpo", [])
    assert contents(data.row(0).documents) == [
        ([5, 6, 7, 8, 9], [-100, -100, 7, 8, 9]),
        ([5, 6, 7, 10], [-100, -100, 7, 10]),
    ]
    assert [(row.completion_of, row.margin) for row in map(data.row, (0, 1))] == [([0, 1], 0.3), ([0, 1], 0)]


def test_a_completion_is_several_documents_where_the_chat_rule_needs_that(load):
    turns = [reply("(hm)Which?"), user("Ours"), reply("(ah)Blue")]
    data, learnt = load(PAIR | {"chosen": turns}, template=REASONING)
    assert data.row(0).completion_of == [0, 0, 1]
    assert [targets for _, targets in learnt] == ["(hm)Which?<end>", "(ah)Blue<end>", "()Green<end>"]
    assert load(PAIR | {"chosen": turns}, template=REASONING, objective="reward")[0].row(0).completion_of == [
        0,
        1,
    ]

    group = {"prompt": [QUESTION], "completions": [[BAD], turns], "rewards": [2, 3]}
    row = load(group, template=REASONING)[0].row(0)
    assert (row.completion_of, row.rewards) == ([0, 1, 1], (2, 3))


def test_a_group_keeps_its_rewards_and_its_samplers_logprobs(load):
    data, learnt = load(SAMPLED, GROUP, SAMPLED | {"logprobs": [[-1, -2, -3], [0]]})
    first, second, third = map(data.row, range(3))
    assert data.objective == "grpo"
    assert (first.rewards, second.rewards, second.completion_of) == ((0.1, 0), (1, 0.25, -2), [0, 1, 2])
    assert [targets for _, targets in learnt[2:5]] == ["Blue<end>", "Green<end>", "Red<end>"]
    assert [one.tolist() for one in first.sampler_logprobs] == SAMPLED["logprobs"]
    assert second.sampler_logprobs is None
    assert [one.tolist() for one in third.sampler_logprobs] == [[-1, -2, -3], [0]]


def test_a_sampled_completion_may_be_empty(load):
    _, learnt = load({"prompt": "Say", "completions": ["", " hi"], "rewards": [0, 1]})
    assert learnt == [("<s>Say", "</s>"), ("<s>Say", " hi</s>")]


def test_row_steps_are_the_steps_in_rows(load):
    data, _ = load(*(ID_PAIR | {"chosen_ids": [20] * length} for length in range(1, 9)))
    row_steps = list(data.row_steps(25, epoch=1, seed=3))
    flat = [contents(document for row in step for document in row.documents) for step in row_steps]
    assert flat == [contents(step) for step in data.steps(25, epoch=1, seed=3)]
    numbers = [row.number for step in row_steps for row in step]
    assert numbers != sorted(numbers) == list(range(8))
    assert all(row.documents[0].targets == row.number + 1 for step in row_steps for row in step)


def test_the_digest_tells_rewards_margins_and_logprobs_apart(load):
    rows = ID_PAIR, ID_PAIR | {"margin": 1}, ID_GROUP, ID_GROUP | {"rewards": [0.2, 0]}, SAMPLED
    rows += (SAMPLED | {"logprobs": [[-0.1, -0.2, -0.3], [-5]]},)
    assert len({load(row)[0].digest for row in rows}) == len(rows)
    assert load(ID_PAIR | {"id": 4})[0].digest == load(ID_PAIR)[0].digest


@pytest.mark.parametrize(
    "row", [PAIR | {"margin": 0.5}, ID_PAIR, SAMPLED, GROUP | {"completions": list("abc")}]
)
def test_parquet_gives_what_json_does(load, model, row):
    expected = load(row)[0].digest
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), model.parent / "rows.parquet")
    assert load_data(model.parent / "rows.parquet", model).digest == expected


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (PAIR | {"rejected": [GOOD]}, "the same tokens"),
        ({"chosen": "Blue", "rejected": "Blue"}, "the same tokens"),
        (TEXT_PAIR | {"rejected": " blue</s>"}, "the same tokens"),
        (ID_PAIR | {"rejected_ids": [7, 8, 9]}, "the same tokens"),
        (TEXT_PAIR | {"chosen": " "}, "reply in chosen is empty"),
        ({"chosen": "Blue", "rejected": ""}, "reply in rejected is empty"),
        (PAIR | {"rejected": [reply("")]}, "reply in rejected is empty"),
        (PAIR | {"rejected": []}, "rejected must be a list of objects"),
        (WHOLE_CHATS | {"rejected": [QUESTION]}, "reply in rejected is empty"),
        (ID_PAIR | {"chosen_ids": []}, "reply in chosen_ids is empty"),
        (PAIR | {"chosen": [reply("Blue", weight=0)]}, "chosen has no reply that is learnt"),
        (PAIR | {"chosen": [{"role": "asistant", "content": "a"}]}, "in chosen, message 1 has the role"),
        (PAIR | {"rejected": None}, "has no rejected"),
        ({"chosen": "Blue", "rejected": "Green"}, "has no prompt"),
        ({"chosen_ids": [5], "rejected_ids": [6]}, "has no prompt"),
        ({"question": "Sky?", "chosen": "It is blue", "rejected": "It is red"}, "has question"),
        (PAIR | {"images": ["sky.png"]}, "has images"),
        (PAIR | {"margin": "wide"}, "margin must be a finite number"),
        (ID_PAIR | {"chosen_ids": [999]}, "token id 999 is outside"),
        (GROUP | {"rewards": [1, 0]}, "each of the 3 completions"),
        (GROUP | {"rewards": None}, "has no rewards"),
        (GROUP | {"rewards": [1, float("nan"), 0]}, "reward 2 must be a finite number"),
        (GROUP | {"rewards": [1, 0, float("-inf")]}, "reward 3 must be a finite number"),
        (GROUP | {"rewards": [None, 0, 1]}, "reward 1 must be a finite number"),
        (GROUP | {"completions": ["a"], "rewards": [1]}, "two or more completions"),
        (GROUP | {"prompt": None}, "no prompt"),
        (GROUP | {"logprobs": [[-1]] * 3}, "give prompt_ids and completion_ids"),
        (ID_GROUP | {"completion_ids": [7, 8]}, "completion 1 of completion_ids must be a flat list"),
        (ID_GROUP | {"prompt_ids": []}, "prompt_ids is empty"),
        (ID_GROUP | {"logprobs": [[-1, -1, -1]]}, "a list for each of the 2 completions"),
        (ID_GROUP | {"logprobs": [[-1, -1], [-1]]}, "completion 1 has 3 tokens, but its logprobs are 2"),
        (ID_GROUP | {"logprobs": [[-1, -1, -1], [0.5]]}, "completion 2 is 0.5, but none can be above 0"),
        (ID_GROUP | {"logprobs": [[-1, -1, -1], [float("nan")]]}, "must be a finite number"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_row_is_refused_with_its_place_and_cause(load, row, cause):
    with pytest.raises(InputError, match=f"rows.jsonl, line 2: .*{cause}"):
        load(ID_GROUP if "rewards" in row else ID_PAIR, row)


@pytest.mark.parametrize(
    ("objective", "first", "second", "cause"),
    [
        ("auto", PAIR, {"text": "a"}, "suits --objective sft or distill, but the first row is a pair"),
        ("auto", {"text": "a"}, GROUP, "suits --objective grpo, but the first row is a text"),
        ("sft", {"text": "a"}, PAIR, "suits --objective dpo or reward, but sft needs"),
        (
            "distill",
            {"text": "a"},
            PAIR | {"prompt": None, "messages": [QUESTION]},
            "dpo or reward, but distill",
        ),
        ("grpo", GROUP, ID_PAIR, "suits --objective dpo or reward, but grpo needs a group"),
        (
            "reward",
            PAIR,
            {"text": "a", "label": 1},
            "suits --objective sft or distill or classify, but reward",
        ),
    ],
)
def test_a_row_of_another_kind_is_refused_with_the_objective_that_it_suits(
    load, objective, first, second, cause
):
    with pytest.raises(InputError, match=f"line 2: .*{cause}"):
        load(first, second, objective=objective)


def test_a_text_file_suits_no_pairs(model):
    (model.parent / "tale.txt").write_text("Once")
    with pytest.raises(InputError, match=r"tale\.txt: .*but dpo needs a pair"):
        load_data(model.parent / "tale.txt", model, objective="dpo")


def test_a_pair_that_seq_len_leaves_nothing_to_compare_is_dropped_and_named(load):
    long_prompt, late_difference = ID_PAIR | {"prompt_ids": [5] * 4}, ID_PAIR | {"prompt_ids": [5] * 3}
    data, _ = load(ID_PAIR, long_prompt, late_difference, seq_len=4)
    assert [document.ids.tolist() for document in data] == [[5, 6, 7, 8], [5, 6, 7, 10]]
    cut, dropped = data.notes()
    assert cut == "1 rows lost their end to --seq-len 4"
    assert dropped.startswith("2 rows were dropped, since --seq-len 4 leaves them nothing to compare")
    assert dropped.endswith("rows.jsonl, line 2")
    with pytest.raises(InputError, match="--seq-len 4 leaves no row anything to compare"):
        load(long_prompt, seq_len=4)


def test_a_reward_model_never_scores_a_cut_reply(load):
    data, _ = load(ID_PAIR, ID_PAIR | {"chosen_ids": [8], "margin": 2}, seq_len=4, objective="reward")
    assert (data.row_count, data.row(0).margin, data.dropped, data.truncated) == (1, 2, 1, 0)


def test_a_groups_logprobs_are_cut_with_its_tokens(load):
    data, _ = load(SAMPLED | {"prompt_ids": [5] * 4}, SAMPLED, seq_len=4)
    assert (data.dropped, data.truncated) == (1, 1)
    assert [one.tolist() for one in data.row(0).sampler_logprobs] == [[-0.1, -0.2], [-4]]
