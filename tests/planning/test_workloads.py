"""Plans for a teacher, for rows of several documents, and for a scoring head."""

from dataclasses import replace
from unittest import mock

import pytest
from oracle import config_only

import isoshard
from isoshard.commands.synthetic import random_documents
from isoshard.mesh.layout import Layout
from isoshard.options import Strategy
from isoshard.planning.case import Case, Choice, Workload
from isoshard.planning.hardware import preset
from isoshard.planning.limits import require_layout
from isoshard.planning.search import predict, ranked
from isoshard.planning.traffic import traffic

H100 = preset("h100", "bf16")
SHAPE = {"model_type": "llama", "vocab_size": 97, "intermediate_size": 100, "num_hidden_layers": 3}


@pytest.fixture
def student(tmp_path):
    return config_only(tmp_path / "student", **SHAPE, hidden_size=48, num_attention_heads=6)


@pytest.fixture
def teacher(tmp_path):
    return config_only(tmp_path / "teacher", **SHAPE, hidden_size=80, num_attention_heads=2)


def test_a_teacher_costs_its_values_and_a_forward_pass(student, teacher):
    alone, choice = Workload(student.architecture, 4, 60, "bf16"), Choice(micro_tokens=120)
    works = alone, replace(alone, teacher=teacher.architecture)
    before, after = (predict(work, choice, H100) for work in works)
    assert after.memory["weights"] - before.memory["weights"] == 2 * teacher.architecture.parameters
    for part in ("optimizer", "gradients", "activations"):
        assert after.memory[part] == before.memory[part]
    forward = predict(Workload(teacher.architecture, 4, 60, "bf16", False), choice, H100)
    assert after.seconds == pytest.approx(before.seconds + forward.seconds)


def test_a_teachers_traffic_is_counted(on_ranks, student, teacher):
    def sent(mesh, student, teacher, documents):
        model = isoshard.Model(student, mesh, precision="fp64", micro_tokens=1000)
        loss, before = isoshard.Teacher(teacher, model), mesh.job.log.sent
        with (
            mock.patch("isoshard.engine.state.bucket.Bucket.reduce"),
            mock.patch.object(isoshard.Model, "_total"),
        ):
            model.backward(documents, loss)
        return mesh.job.log.sent - before

    work = Workload(student.architecture, 2, 60, "fp64", teacher=teacher.architecture)
    layout, documents = "pp=2,tp=2,dp=2", random_documents(student.architecture, 2, 60, 0)
    predicted = traffic(Case(work, Choice(layout=Layout.parse(layout), micro_tokens=1000), False))
    counted = sum(on_ranks(sent, layout, student, teacher, documents))
    # Each head counts two numbers a target, where together they send three.
    assert 8 * (predicted["tp"] + predicted["pp"]) == pytest.approx(counted, rel=1e-3)


def test_only_layouts_that_the_teacher_can_take(student, teacher):
    with pytest.raises(isoshard.InputError, match=r"the teacher has 2 query heads.* use .*tp=2"):
        require_layout(Layout(tp=4), student.architecture, teacher=teacher.architecture)
    work = Workload(student.architecture, 4, 60, "bf16", teacher=teacher.architecture)
    layouts = [found.choice.layout for found in ranked(work, 4, H100, Strategy(), 100)]
    assert max(layout.grid[1] * layout.ulysses for layout in layouts) == 2


def test_a_rows_documents_share_a_replica_and_a_micro_batch(student):
    work, choice = (
        Workload(student.architecture, 12, 60, "bf16"),
        Choice(layout=Layout(dp=2), micro_tokens=60),
    )
    cases = (Case(replace(work, row_documents=count), choice, False) for count in (1, 4))
    assert [(case.micro_batches, case.micro_documents) for case in cases] == [(6, 1), (2, 4)]


def test_lora_has_masters_for_a_scoring_head(student):
    works = (
        Workload(x.architecture, 2, 60, "fp32", lora_rank=1)
        for x in (student, student.with_scoring_head(["a", "b"]))
    )
    plain, scoring = (Case(work, Choice(), False) for work in works)
    assert scoring.owned(scoring.ranks[0]) - plain.owned(plain.ranks[0]) == 2 * 48
