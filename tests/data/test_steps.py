"""Documents to steps."""

from collections import Counter

from data_rows import chat, write_rows
from hypothesis import given
from hypothesis import strategies as st

from isoshard import load_data
from isoshard.engine.step_plan import plan_step
from isoshard.model.hf.folder import ModelFolder


def test_steps_take_whole_documents_and_each_epoch_has_its_own_order(model):
    lengths = [4, 5, 2, 30, 3, 7, 6]
    data = load_data(write_rows(model, *({"input_ids": [1] * n} for n in lengths)), model)

    def steps(**options):
        return [[len(document) for document in step] for step in data.steps(10, **options)]

    assert steps() == [[4, 5], [2], [30], [3, 7], [6]]
    orders = [
        [n for step in steps(seed=s, epoch=e) for n in step] for s, e in ((0, 0), (0, 0), (0, 1), (1, 0))
    ]
    assert all(sorted(order) == sorted(lengths) for order in orders)
    assert orders[0] == orders[1] != orders[2] != orders[3] != orders[0]


@given(st.lists(st.integers(2, 300), max_size=40), st.integers(1, 5), st.integers(1, 400))
def test_a_plan_places_each_document_once(lengths, replicas, micro_tokens):
    plan = plan_step([length**2 for length in lengths], lengths, replicas, micro_tokens)
    batches = [batch for replica in plan for batch in replica]
    assert sorted(index for batch in batches for index in batch) == list(range(len(lengths)))
    assert [len(replica) for replica in plan] == [len(plan[0])] * replicas
    assert all(len(batch) == 1 or sum(lengths[x] for x in batch) <= micro_tokens for batch in batches)


def test_a_plan_balances_work_and_not_counts(original):
    lengths, cost = [400, *[50] * 12], ModelFolder.open(original).architecture.traits.cost
    plan = plan_step([cost.document(length, length - 1) for length in lengths], lengths, 2, 1000)
    assert [len(replica[0]) for replica in plan] == [1, 12]


def test_a_rows_documents_stay_in_one_step(load):
    rows = [{"input_ids": [n] * 2 * n, "seq_lengths": [2] * n} for n in (1, 4, 2, 3, 7)]
    data, _ = load(*rows)
    assert [[document.ids[0] for document in step] for step in data.steps(10)] == [
        [1, 4, 4, 4, 4],
        [2, 2, 3, 3, 3],
        [7] * 7,
    ]
    for seed in range(5):
        steps = [Counter(document.ids[0] for document in step) for step in data.steps(10, seed=seed)]
        assert sorted(pair for step in steps for pair in step.items()) == [(n, n) for n in (1, 2, 3, 4, 7)]
    assert data.digest != load(*({"input_ids": document.ids.tolist()} for document in data))[0].digest


def test_ordinary_data_keeps_the_digest_and_the_order_that_stored_runs_have(model):
    rows = [chat("q", "a", "r", "b", "s"), chat("q", " a\n"), {"text": "abc" * 20}, {"input_ids": [4, 5, 6]}]
    data = load_data(write_rows(model, *rows, {"prompt": "p ", "completion": "c"}), model, seq_len=50)
    assert data.digest == "07419d81eb9d4a7e52d5e25b0bd0de7a3a59bf5c85a0563963d7072c2b2638ea"
    assert [step.tolist() for step in data.step_indices(60, 1, 3)] == [[1, 3], [0], [2, 5, 4]]
