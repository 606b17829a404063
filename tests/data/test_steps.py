"""Documents to steps."""

from data_rows import write_rows
from hypothesis import given
from hypothesis import strategies as st

from isoshard import Document, load_data
from isoshard.engine.step_plan import plan_step
from isoshard.model.hf.folder import ModelFolder
from isoshard.objectives.examples import to_examples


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
def test_a_plan_places_each_document_once(original, lengths, replicas, micro_tokens):
    folder = ModelFolder.open(original)
    documents = to_examples([Document([1] * length) for length in lengths], folder, None)
    plan = plan_step(documents, folder.architecture, replicas, micro_tokens)
    batches = [batch for replica in plan for batch in replica]
    assert sorted(id(document) for batch in batches for document in batch) == sorted(map(id, documents))
    assert [len(replica) for replica in plan] == [len(plan[0])] * replicas
    assert all(len(batch) == 1 or sum(map(len, batch)) <= micro_tokens for batch in batches)


def test_a_plan_balances_work_and_not_counts(original):
    documents = [Document([1] * length) for length in (400, *[50] * 12)]
    folder = ModelFolder.open(original)
    plan = plan_step(to_examples(documents, folder, None), folder.architecture, 2, 1000)
    assert [len(replica[0]) for replica in plan] == [1, 12]
