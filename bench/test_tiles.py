"""Per-tile mode beside the last release, in CPU time."""

import pytest

from tests.support.published import minilm

RUNS = """
import sys, time, numpy, ipusim
model = ipusim.compile(sys.argv[1], dims={"batch_size": 1, "sequence_length": 128})
inputs = model.sample_inputs()
for _ in range(int(sys.argv[2])):
    start = time.process_time()
    [result] = model.run(inputs, mode="tiles").values()
    print(time.process_time() - start)
assert numpy.allclose(result, *model.run(inputs).values(), atol=1e-4)
"""


@pytest.mark.parametrize("threads", [1], indirect=True)
def test_minilm_tile_by_tile(record, threads, current, release):
    """The release takes over a minute, and binds nothing for later runs, so it runs once, between ours."""
    before, [theirs], after = (
        each.measure(RUNS, minilm(), runs) for each, runs in ((current, 2), (release, 1), (current, 2))
    )
    for name, *ours in zip(("first run, with set-up", "later runs"), before, after, strict=True):
        record(f"MiniLM tile by tile, {name}", sum(ours) / 2, release.name, theirs, at_least=20)
