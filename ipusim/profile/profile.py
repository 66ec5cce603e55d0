"""A profile: the figures of a run, what they show, and the files that hold them."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable
from copy import copy
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar, TypeAlias

import msgspec
import numpy as np

from ipusim.files import replacing, write_all
from ipusim.profile import stored
from ipusim.profile.collector import collector_paused
from ipusim.profile.execution import record_execution
from ipusim.profile.figures import Figures, Parts
from ipusim.profile.findings import Advice, Evidence, Finding, findings_of
from ipusim.profile.findings.advice import best_first
from ipusim.profile.limits import Decoding
from ipusim.profile.measured_error import MEMORY_ERROR, measured_error
from ipusim.profile.notes import Notes
from ipusim.profile.ops import critical_cycles, ops_csv
from ipusim.profile.phases import Cycles, added
from ipusim.profile.roofline import Roofline, roofline_of
from ipusim.profile.timeline import timeline
from ipusim.profile.traffic import Transfer, traffic_of
from ipusim.profile.variables import code_bytes_of, record_memory, record_placement
from ipusim.tile.graph import Graph
from ipusim.tile.memory import MemoryMap
from ipusim.tile.program import Program

Adviser: TypeAlias = Callable[[Figures, list[Finding]], list[Finding]]
"""Gives findings their advice, in the terms of whatever compiled the program, such as a model's options."""


@dataclass(frozen=True, eq=False, repr=False)
class Profile(Figures):
    FILES: ClassVar = (stored.FILE, "report.html", "trace.json")
    """The files that `save` writes."""

    _findings: Callable[[Profile], list[Finding]]

    @staticmethod
    @collector_paused()
    def of(graph: Graph, notes: Notes | None = None, adviser: Adviser | None = None) -> Profile:
        """The profile of a hand-built tile program."""
        return Profile.of_program(graph.program, MemoryMap(graph), notes or Notes(), adviser)

    @staticmethod
    @collector_paused()
    def of_program(program: Program, memory: MemoryMap, notes: Notes, adviser: Adviser | None) -> Profile:
        """The time is that of this program, and the memory that of all the graph's."""
        graph, main = memory.graph, timeline(memory, program)
        counts: Counter[Cycles] = Counter()
        for step, count in main.critical_executions.items():
            counts[step.cycles] += count
        cycles = added(Cycles(), *(Cycles(*(n * phase for phase in each)) for each, n in counts.items()))
        parts = Parts(
            notes.setup,
            partial(record_execution, memory, main, notes),
            partial(record_memory, memory, notes),
            partial(record_placement, memory),
            lambda: measured_error(graph.target, notes.setup(), graph.system.size),
            lambda: main.streaming_cycles,
        )
        peak_bytes, code_bytes = (
            x.reshape(graph.ipus, -1).repeat(graph.shards, 0) for x in (memory.peak_bytes, memory.code_bytes)
        )
        verdict = graph.target, peak_bytes, code_bytes, MEMORY_ERROR
        return Profile(*verdict, graph.replicas, graph.shards, cycles, parts, lambda x: x._diagnose(adviser))

    @staticmethod
    def load(path: str | os.PathLike[str]) -> Profile:
        """Open the folder that `save` wrote, or its profile.json."""
        file = stored.read(path)
        detail = file.detail
        parts = Parts(
            lambda: file.setup,
            lambda: detail.execution,
            lambda: detail.memory,
            lambda _: detail.placement,
            lambda: file.measured_error,
            lambda: sum(x.critical_executions * x.cycles.host for x in detail.execution.steps if x.is_remote),
        )
        cycles = critical_cycles(detail.execution.steps)
        peak_bytes = np.array(file.tiles.peak_bytes)
        code_bytes = code_bytes_of(detail.memory, peak_bytes[:: file.shards].shape).repeat(file.shards, 0)
        verdict = file.target, peak_bytes, code_bytes, file.memory_error
        return Profile(*verdict, file.replicas, file.shards, cycles, parts, lambda _: file.findings)

    @cached_property
    def findings(self) -> list[Finding]:
        """What is worth acting on, the most important first."""
        return self._findings(self)

    @cached_property
    def traffic(self) -> list[Transfer]:
        """Every move of data in a run, with its cost."""
        return traffic_of(self, self._execution.counts)

    @cached_property
    def roofline(self) -> Roofline:
        """Each op against the chip's compute and bandwidth limits."""
        return roofline_of(self, self.traffic)

    @property
    def advice(self) -> list[Advice]:
        """The advice of all findings, best first. What was simulated comes before what was not."""
        return best_first(each for finding in self.findings for each in finding.advice)

    def with_findings(self, findings: list[Finding]) -> Profile:
        """A copy that has these findings."""
        changed = copy(self)  # which keeps what has been worked out already
        vars(changed)["findings"] = findings
        return changed

    def to_dict(self) -> dict[str, Any]:
        """What profile.json holds."""
        return {
            "format": stored.FORMAT,
            "fits": self.fits,
            "marginal": self.marginal,
            "memory_error": self.memory_error,
            "measured_error": asdict(self.measured_error) | {"sentence": self.measured_error.sentence},
            "seconds": self.seconds,
            "throughput": self.throughput,
            "bottleneck": self.bottleneck,
            "cycles": self.cycles.to_dict(),
            "findings": stored.as_json(self.findings),
            "setup": asdict(self.setup),
            "replicas": self.replicas,
            "shards": self.shards,
            "target": asdict(self.target),
            "guessed": self.guessed,
            "idle_cycles": self.idle_cycles.tolist(),
            "pipeline_cycles": self.pipeline_cycles,
            "stash_bytes": self.stash_bytes.tolist(),
            "link_bytes": self.link_bytes.tolist(),
            "code_need": self.code_need._asdict(),
            "worst_tile": self.worst_tile.to_dict(),
            "peak_moments": self.peak_moments.tolist(),
            "tiles": {name: array.tolist() for name, array in vars(self.tiles).items()},
            "ops": [op.to_dict() for op in self.ops],
            "traffic": [each.to_dict() for each in self.traffic],
            "roofline": stored.as_json(self.roofline),
            "detail": stored.as_json(stored.Detail(self._execution, self._memory, self._placement)),
        }

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write profile.json, report.html and trace.json. None is replaced until all are written."""
        write_all({Path(folder, name): contents for name, contents in self.files().items()})

    def files(self, decoding: Decoding | None = None, program: str = "") -> dict[str, bytes]:
        """What `save` writes. A decoder's program also tells of the whole."""
        from ipusim.profile.report import page, trace  # Jinja is slow to import

        data = msgspec.json.encode(self.to_dict() | ({"decoding": decoding} if decoding else {}))
        report = page(self, self.findings, data, decoding, program)
        return dict(zip(self.FILES, (data, report, trace(self)), strict=True))

    def save_csv(self, path: str | os.PathLike[str]) -> None:
        """Write the table of ops."""
        with replacing(path) as scratch:
            scratch.write_bytes(ops_csv(self.ops).encode())

    def __repr__(self) -> str:
        return f"<Profile on {self.target.name}: {self.verdict}, {self.cycles.total:,} cycles>"

    def _repr_html_(self) -> str:
        from ipusim.profile.report import notebook_summary

        return notebook_summary(self, self.findings)

    def _diagnose(self, adviser: Adviser | None) -> list[Finding]:
        figures = self.target, self.replicas, self.shards, self.setup, self.cycles, self.one_shard.peak_bytes
        found = findings_of(Evidence(*figures, self._execution, self._memory, self.one_shard.tile))
        return adviser(self, found) if adviser else found
