"""`FairnessMetric` over batches, in Lightning, and across processes."""

import json
import os
import subprocess
import sys

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from evenhand import InputError, metrics
from evenhand.adapters import FairnessMetric

GENERATOR = torch.Generator().manual_seed(0)
SCORES = torch.rand(3, 120, generator=GENERATOR)
TARGET, GROUPS = torch.randint(2, (120,), generator=GENERATOR), torch.randint(2, (120, 2), generator=GENERATOR)
NAMES = ["equalized_odds_difference", "epistemic_uncertainty_ratio", "disparate_benefit"]


def compute_expected():
    values = [
        metrics.equalized_odds_difference(TARGET, SCORES.mean(0) > 0.5, sensitive_features=GROUPS),
        metrics.epistemic_uncertainty_ratio(SCORES, sensitive_features=GROUPS),
        metrics.disparate_benefit(TARGET, SCORES, sensitive_features=GROUPS),
    ]
    return pytest.approx(dict(zip(NAMES, values, strict=True)))


def compute_in_batches(row_indices):
    metric = FairnessMetric(metrics=NAMES)
    for batch in row_indices.split(7) if len(row_indices) else ():
        metric.update(SCORES[:, batch], TARGET[batch], GROUPS[batch])
    return {name: value.item() for name, value in metric.compute().items()}


def test_batches_give_the_value_of_all_rows():
    assert compute_in_batches(torch.arange(120)) == compute_expected()


@pytest.mark.parametrize("preds", [[0.9, 0.8, 0.7, 0.5], [[0.9], [0.8], [0.7], [0.1]], [True, True, True, False]])
def test_forward_accepts_probabilities_and_decisions(preds):
    metric = FairnessMetric("demographic_parity_ratio")
    result = metric(torch.tensor(preds), torch.tensor([1, 0, 1, 0]), torch.tensor([0, 0, 1, 1]))
    assert result == {"demographic_parity_ratio": 0.5}


@pytest.mark.parametrize(
    ("preds", "groups", "parameter"),
    [(SCORES * 9, GROUPS, "preds"), (SCORES.T, GROUPS, "preds"), (SCORES, ["F"] * 120, "groups")],
)
def test_invalid_batch_raises(preds, groups, parameter):
    with pytest.raises(InputError, match=parameter):
        FairnessMetric().update(preds, TARGET, groups)


def test_half_precision_module_keeps_group_codes_distinct():
    metric = FairnessMetric("demographic_parity_difference").to(torch.bfloat16)
    metric.update(torch.tensor([0.9, 0.1]), torch.tensor([1, 0]), torch.tensor([1000, 1001]))
    assert metric.compute() == {"demographic_parity_difference": 1}


@pytest.mark.slow
# Lightning's own use of a deprecated torch class.
@pytest.mark.filterwarnings("ignore:.*LeafSpec")
def test_lightning_logs_the_validation_epoch(tmp_path):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.fairness = FairnessMetric(metrics=NAMES)

        def validation_step(self, batch):
            scores, target, groups = batch
            self.fairness.update(scores.T, target, groups)

        def on_validation_epoch_end(self):
            self.log_dict(self.fairness.compute())
            self.fairness.reset()

    trainer = lightning.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False, default_root_dir=tmp_path)
    loader = DataLoader(TensorDataset(SCORES.T, TARGET, GROUPS), batch_size=32)
    assert trainer.validate(Module(), loader, verbose=False)[0] == compute_expected()


def run_worker(store_uri, rank):
    torch.distributed.init_process_group("gloo", init_method=store_uri, rank=rank, world_size=2)
    # The processes get unequal numbers of rows, and then one of them gets none.
    print(json.dumps([compute_in_batches(torch.arange(120).tensor_split([split])[rank]) for split in (45, 0)]))
    torch.distributed.destroy_process_group()


@pytest.mark.slow
def test_two_processes_give_the_value_of_one(tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command = [sys.executable, __file__, (tmp_path / "store").as_uri()]
    workers = [subprocess.Popen([*command, rank], env=environment, stdout=subprocess.PIPE) for rank in "01"]
    try:
        for worker in workers:
            output, _ = worker.communicate(timeout=200)
            assert json.loads(output.splitlines()[-1]) == [compute_expected()] * 2
    finally:
        for worker in workers:
            worker.kill()


if __name__ == "__main__":
    run_worker(sys.argv[1], int(sys.argv[2]))
