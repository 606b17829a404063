"""``isoshard plan``, and the defaults that come from it."""

import json
import shlex
from dataclasses import replace
from unittest import mock

import pytest
from oracle import config_only, make_documents, make_model
from runs import write_documents

import isoshard
from isoshard.commands.synthetic import random_documents
from isoshard.mesh.layout import Layout
from isoshard.planning import hardware
from isoshard.planning.case import Case, Choice, Workload
from isoshard.planning.traffic import traffic

LLAMA_70B = {
    "model_type": "llama",
    "hidden_size": 8192,
    "intermediate_size": 28_672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128_256,
    "max_position_embeddings": 8192,
}
SMALL = {
    "hidden_size": 48,
    "intermediate_size": 100,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "vocab_size": 97,
}


@pytest.mark.parametrize("family", ["llama", "bert"])
@pytest.mark.parametrize("recompute", ["none", "selective", "full"])
@pytest.mark.parametrize(
    ("layout", "sequence_parallel"),
    [
        ("tp=4", True),
        ("tp=3", False),
        ("tp=2x2", True),
        ("tp=3x2", True),
        ("ulysses=3", True),
        ("cp=3", True),
        ("pp=2,tp=2", True),
    ],
)
def test_the_traffic_of_activations_is_exact(
    on_ranks, tmp_path, family, recompute, layout, sequence_parallel
):
    def sent(mesh, folder, documents, **options):
        model = isoshard.Model(folder, mesh, precision="fp64", **options)
        before = mesh.job.log.sent
        with (
            mock.patch("isoshard.engine.state.bucket.Bucket.reduce"),
            mock.patch.object(isoshard.Model, "_total"),
            mock.patch("isoshard.engine.batches.fair_quotas", lambda counts: counts),  # depends on the data
        ):
            model.backward(documents)
        return mesh.job.log.sent - before

    folder = config_only(
        tmp_path, model_type=family, **SMALL, **{"num_key_value_heads": 2} if family == "llama" else {}
    )
    count, choice = (
        2,
        Choice(
            layout=Layout.parse(layout),
            micro_tokens=1000,
            recompute=recompute,
            sequence_parallel=sequence_parallel,
        ),
    )
    work = Workload(folder.architecture, count, 60, "fp64")
    documents = random_documents(folder.architecture, count, 60, 0)
    options = {"micro_tokens": 1000, "recompute": recompute, "sequence_parallel": sequence_parallel}
    counted = sum(on_ranks(sent, layout, folder, documents, **options))
    predicted = sum(size for axis, size in traffic(Case(work, choice, False)).items() if axis != "dp")
    assert predicted * choice.layout.ranks == pytest.approx(counted, rel=1e-12)


@pytest.mark.parametrize("layout", ["dp=3", "fsdp=2", "fsdp=2,dp=2"])
@pytest.mark.parametrize(("micro_tokens", "tied"), [(8, True), (16, False), (999, False)])
@pytest.mark.parametrize("widens", [False, True])
def test_the_traffic_of_weights_is_exact_but_for_norms_and_padding(
    on_ranks, on_device, tmp_path, layout, micro_tokens, tied, widens
):
    def sent(mesh, folder, documents):
        model = isoshard.Model(folder, mesh, precision="bf16", micro_tokens=micro_tokens)
        before = mesh.job.log.sent
        model.backward(documents)
        isoshard.Optimizer(model, lr=0).step()
        return mesh.job.log.sent - before

    shape = SMALL | {"hidden_size": 384, "intermediate_size": 512, "vocab_size": 2000}
    folder = config_only(tmp_path, model_type="llama", tie_word_embeddings=tied, **shape)
    run = on_device if widens else on_ranks
    counted = run(sent, layout, folder, random_documents(folder.architecture, 12, 8, 0))
    case = Case(
        Workload(folder.architecture, 12, 8, "bf16"),
        Choice(layout=Layout.parse(layout), micro_tokens=micro_tokens),
        is_gpu=False,
    )
    predicted = traffic(case, widens)
    assert sum(predicted.values()) == pytest.approx(sum(counted) / len(counted), rel=0.002)


@pytest.fixture
def plan(cli, tmp_path):
    def call(*options):
        config_only(tmp_path, **LLAMA_70B)
        status, stdout, stderr = cli("plan", tmp_path, "--hardware", "h100", "--seq-len", 8192, *options)
        assert status == 0, stderr
        return json.loads(stdout) if "--json" in options else stdout

    return call


@pytest.mark.parametrize("devices", [64, 4096])
def test_layouts_are_ranked_and_fit(plan, devices):
    result = plan("--devices", devices, "--batch-tokens", 2**16 * devices, "--json")
    rows = result["rows"]
    assert (len(rows), result["advice"]) == (5, None)
    assert [row["step_seconds"] for row in rows] == sorted(row["step_seconds"] for row in rows)
    for row in rows:
        assert Layout.parse(row["layout"]).ranks == devices
        assert 16 * 70e9 / devices < sum(row["memory_mib"].values()) * 2**20 < 80e9
        assert 0.2 < row["mfu"] < 0.7


def test_when_nothing_fits_it_says_what_would(plan):
    advice = plan("--devices", 2).splitlines()[-1]
    assert advice.startswith("Nothing fits")
    enough = int(advice.split(" devices")[0].split()[-1])
    assert plan("--devices", enough, "--json")["rows"][0]["fits"]
    assert not plan("--devices", enough // 2, "--json")["rows"][0]["fits"]


def test_the_planned_command_runs(cli, tmp_path):
    model, data = make_model(tmp_path / "a model"), write_documents(tmp_path / "data.jsonl", make_documents())
    row = json.loads(cli("plan", model, "--devices", 2, "--batch-tokens", 64, "--json")[1])["rows"][0]
    words = [{"DATA": data, "DIR": tmp_path / "run"}.get(word, word) for word in shlex.split(row["command"])]
    status, _, stderr = cli(*words[1:])
    assert (status, f"using --layout {row['layout']} " in stderr) == (0, True)


def test_the_defaults_give_way_only_when_memory_is_short(cli, tmp_path):
    def chosen(mib):
        machine = hardware.this_machine
        with mock.patch(
            "isoshard.commands.launch.this_machine", lambda *a: replace(machine(*a), memory=mib * 2**20)
        ):
            return json.loads(
                cli("bench", tmp_path, "--steps", 1, "--seq-len", 512, "--batch-tokens", 1024, "--json")[1]
            )["options"]

    config_only(tmp_path, model_type="llama", **SMALL)
    assert chosen(10_000) == "--layout dp=1 --micro-tokens 2048"
    # For so small a model, what PyTorch's checkpointing imports outweighs what most and full would save.
    assert chosen(100) == "--layout dp=1 --micro-tokens 512 --recompute selective"


@pytest.mark.parametrize(("vocabulary", "interleave"), [(97, 1), (3000, 1), (3000, 2)])
def test_the_plans_stages_are_the_trainers(on_ranks, cli, tmp_path, vocabulary, interleave):
    def layers_by_stage(mesh, folder):
        model = isoshard.Model(folder, mesh, interleave=interleave)
        return [len(stage.layers) for stage in model.stages]

    shape = SMALL | {"num_hidden_layers": 16, "vocab_size": vocabulary}
    folder = config_only(tmp_path, model_type="llama", **shape)
    options = "--devices", 4, "--layout", "pp=4", "--interleave", interleave, "--json"
    planned = json.loads(cli("plan", tmp_path, *options)[1])["rows"][0]["stage_layers"]
    assert on_ranks(layers_by_stage, "pp=4", folder) == [planned[rank::4] for rank in range(4)]


def test_layers_are_placed_for_the_datas_lengths_and_targets(on_ranks, tmp_path):
    def layers(mesh, folder, data):
        return len(isoshard.Model(folder, mesh, data=data).stages[0].layers)

    folder = config_only(
        tmp_path, model_type="llama", **SMALL | {"num_hidden_layers": 12, "vocab_size": 3000}
    )
    found = []
    for length, targets in ((10, 10), (10, 1), (2000, 2000)):
        document = isoshard.Document([1] * length, [-100] * (length - targets) + [1] * targets)
        data = isoshard.load_data(
            write_documents(tmp_path / f"{length}-{targets}.jsonl", [document]), tmp_path
        )
        found.append(on_ranks(layers, "pp=2", folder, data))
    # The head weighs as much as 5.4 layers, 0.6 with one target, and 1.2 beside long attention.
    assert found == [[9, 3], [6, 6], [7, 5]]
