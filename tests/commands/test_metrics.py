"""A run's metrics and its other logs."""

from oracle import make_model
from runs import metrics


def test_a_mixtures_metrics(train, tmp_path):
    assert train(2, model=make_model(tmp_path / "source", "mixtral", router_aux_loss_coef=0.1))[0] == 0
    for line in metrics(tmp_path / "run"):
        assert 2 <= line["aux_loss"] < 5
        assert [1 <= load <= 2.5 for load in line["expert_load"]] == [True, True]
