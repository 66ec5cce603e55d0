"""`DataLoader`, whose batches hold all that one call of a model takes. It has no process of its own."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils import data

from ipusim.errors import Error
from ipusim.poptorch import structures
from ipusim.poptorch.enums import DataLoaderMode
from ipusim.poptorch.options import Options


class DataLoader(data.DataLoader[Any]):
    """`batch_size` is that of a micro-batch. The other keywords are those of torch's."""

    def __init__(
        self,
        options: Options,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        num_workers: int = 0,
        drop_last: bool = True,
        persistent_workers: bool | None = None,
        auto_distributed_partitioning: bool = True,
        mode: DataLoaderMode = DataLoaderMode.Sync,
        async_options: Mapping[str, Any] | None = None,
        rebatched_worker_size: int | None = None,
        batch_sampler: Iterable[list[int]] | None = None,
        **keywords: Any,
    ) -> None:
        assert isinstance(options, Options), f"a DataLoader takes Options first, not {options!r}"
        options.freeze()
        self.options = options
        self.combinedBatchSize: int | None = None
        self._drops_last, self._joins = drop_last, batch_sampler is not None
        self._samples: data.DataLoader[Any] | None = None
        is_iterable = isinstance(dataset, data.IterableDataset)
        keywords["num_workers"] = num_workers
        keywords["persistent_workers"] = num_workers > 0 if persistent_workers is None else persistent_workers
        if batch_size is not None and not self._joins:
            self.combinedBatchSize = batch_size * options.micro_batches
        if auto_distributed_partitioning and options.Distributed.numProcesses > 1:
            if is_iterable or self._joins or keywords.get("sampler") is not None:
                raise Error(
                    "an IterableDataset, a sampler or a batch_sampler cannot be divided among processes; "
                    "divide it yourself, and give auto_distributed_partitioning=False"
                )
            unit = self.combinedBatchSize if drop_last and self.combinedBatchSize else 1
            keywords["sampler"], shuffle = _Share(len(dataset), unit, options, bool(shuffle)), None
        if self._joins:
            super().__init__(dataset, batch_size, shuffle, batch_sampler=batch_sampler, **keywords)
            return
        drop_last = drop_last and batch_size is not None
        super().__init__(dataset, self.combinedBatchSize, shuffle, drop_last=drop_last, **keywords)
        if DataLoaderMode(mode) is DataLoaderMode.AsyncRebatched and is_iterable and batch_size is not None:
            keywords["collate_fn"] = list
            self._samples = data.DataLoader(
                dataset, rebatched_worker_size or self.combinedBatchSize, **keywords
            )

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        if self._samples is not None:  # batched here, so that no worker's last few samples are lost
            samples = itertools.chain.from_iterable(self._samples)
            return map(self.collate_fn, self._groups(samples, self.combinedBatchSize or 1))
        if self._joins:
            return map(_joined, self._groups(super().__iter__(), self.options.micro_batches))
        return super().__iter__()

    def __len__(self) -> int:
        full, rest = divmod(super().__len__(), self.options.micro_batches if self._joins else 1)
        return full + bool(rest and not self._drops_last)

    def terminate(self) -> None:
        """Let persistent workers end. The next epoch starts new ones."""
        for loader in (self, self._samples):
            if loader is not None:
                loader._iterator = None

    def _groups(self, items: Iterator[Any], size: int) -> Iterator[list[Any]]:
        while group := list(itertools.islice(items, size)):
            if len(group) == size or not self._drops_last:
                yield group


class AsynchronousDataAccessor:
    """It gives the items of `dataset` as they are asked for, so the settings of its buffer have no effect."""

    def __init__(self, dataset: Any, *settings: Any, rebatched_size: int | None = None, **more: Any) -> None:
        if rebatched_size is not None:
            raise Error(
                "rebatched_size is not supported; use a DataLoader with DataLoaderMode.AsyncRebatched"
            )
        self._dataset = dataset

    def __iter__(self) -> Iterator[Any]:
        yield from self._dataset

    def __len__(self) -> int:
        return len(self._dataset)

    def terminate(self) -> None:
        if isinstance(self._dataset, DataLoader):
            self._dataset.terminate()


class _Share(data.Sampler[int]):
    """This process's part of each epoch, in multiples of `unit`. All processes draw the same order."""

    def __init__(self, samples: int, unit: int, options: Options, shuffle: bool) -> None:
        processes = options.Distributed.numProcesses
        self._size = samples // (unit * processes) * unit
        self._start, self._used = self._size * options.Distributed.processId, self._size * processes
        self._order = np.arange(samples)
        self._random = np.random.default_rng(options.random_seed or 0) if shuffle else None

    def __len__(self) -> int:
        return self._size

    def __iter__(self) -> Iterator[int]:
        if self._random:  # what one epoch leaves out, the next one takes
            used, left_out = np.split(self._order, [self._used])
            self._order = np.concatenate([left_out, self._random.permutation(used)])
            self._random.shuffle(self._order[: self._used])
        yield from self._order[self._start : self._start + self._size].tolist()


def _joined(batches: list[Any]) -> Any:
    each = [structures.tensors(batch) for batch in batches]
    joined = {path: torch.cat([tensors[path] for tensors in each]) for path in each[0]}
    return structures.replaced(batches[0], "", joined)
