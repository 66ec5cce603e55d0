import pytest
import torch
from torch.utils import data

from ipusim import poptorch


def listed(loader):
    return [batch.tolist() for batch in loader]


class Stream(data.IterableDataset):
    def __iter__(self):
        worker = data.get_worker_info()
        return iter(range(worker.id, 10, worker.num_workers))


@pytest.mark.parametrize("drop_last", [True, False])
@pytest.mark.parametrize(
    "batching", [{"batch_size": 2}, {"batch_sampler": data.BatchSampler(range(20), 2, False)}]
)
def test_a_batch_holds_every_micro_batch_of_a_call(batching, drop_last):
    options = poptorch.Options().deviceIterations(2).replicationFactor(2)
    loader = poptorch.DataLoader(options, range(20), drop_last=drop_last, **batching)
    expected = data.DataLoader(range(20), 8, drop_last=drop_last)
    assert (listed(loader), len(loader)) == (listed(expected), len(expected))
    assert listed(poptorch.AsynchronousDataAccessor(loader, buffer_size=2)) == listed(expected)
    with pytest.raises(AttributeError, match="frozen"):
        options.deviceIterations(1)


def test_items_pass_through_without_a_batch_size():
    assert listed(poptorch.DataLoader(poptorch.Options(), torch.eye(2), batch_size=None)) == [[1, 0], [0, 1]]


@pytest.mark.parametrize(("mode", "samples"), [("Async", 6), ("AsyncRebatched", 9)])
def test_rebatching_keeps_what_each_worker_has_left(mode, samples):
    loader = poptorch.DataLoader(
        poptorch.Options(), Stream(), 3, num_workers=2, mode=poptorch.DataLoaderMode[mode]
    )
    assert len({x for batch in listed(loader) for x in batch}) == samples
    loader.terminate()


@pytest.mark.parametrize("shuffle", [False, True])
def test_processes_get_separate_shares(shuffle):
    loaders = []
    for process in range(2):
        options = poptorch.Options()
        options.Distributed.configureProcessId(process, 2)
        loaders.append(poptorch.DataLoader(options, range(11), 2, shuffle))
    first, second = ([x for each in loaders for batch in listed(each) for x in batch] for _ in range(2))
    assert len(set(first)) == len(set(second)) == 8
    assert {*first, *second} == set(range(11)) if shuffle else first == second == list(range(8))
