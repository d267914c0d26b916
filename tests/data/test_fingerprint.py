import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from evenstep.data import fingerprint
from evenstep.data.codec import Loaded
from evenstep.data.splits import Data


class Holder:
    def __init__(self, values, **attributes):
        self.values = values.numpy()
        vars(self).update(attributes)

    def __len__(self):
        return len(self.values)

    def __getitem__(self, index):
        return self.values[index], 0


def of(dataset):
    return Data(Loaded({"train": dataset})).fingerprint


@pytest.mark.parametrize(
    "wrap",
    [
        lambda x: TensorDataset(x, x),
        lambda x: TensorDataset(x.bfloat16(), x.new_zeros(9)),
        lambda x: [(value, 0) for value in x],
        lambda x: Subset(Holder(x), range(8)),
        lambda x: ConcatDataset([Holder(x), Holder(x)]),
        lambda x: Holder(x, path=object()),
        lambda x: Holder(torch.zeros(9), base=TensorDataset(x, x)),
        lambda x: Holder(torch.zeros(9), encodings={"ids": x}),
        lambda x: Holder(torch.zeros(9), labels=x.tolist()),
        lambda x: Subset(Holder(torch.zeros(9), fingerprint=str(x)), range(8)),
    ],
)
def test_one_value_in_the_middle_counts(wrap):
    values = torch.arange(9.0)
    assert of(wrap(values)) == of(wrap(values.clone())) != of(wrap(values.where(values != 4, 0)))


def test_a_data_set_may_state_its_own():
    first, second = torch.zeros(3), torch.ones(3)
    assert of(Holder(first, fingerprint="v1")) == of(Holder(second, fingerprint="v1"))
    assert of(Holder(first, fingerprint="v1")) != of(Holder(first, fingerprint="v2"))


def test_where_files_lie_and_single_values_do_not_count():
    first, second = (
        of(Holder(torch.zeros(3), files=[f"/scratch/{job}/a.png"], job=job)) for job in (1, 2)
    )
    assert first == second


def test_a_huge_array_is_sampled_from_end_to_end(monkeypatch):
    monkeypatch.setattr(fingerprint, "WHOLE_UP_TO_BYTES", 80)
    digests = set()
    for changed in (slice(0), slice(0, 1), slice(400, 600), slice(999, None)):
        values = np.zeros(1000)
        values[changed] = 1
        digests.add(fingerprint.digest_of(values))
    assert len(digests) == 4
