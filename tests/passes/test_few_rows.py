from dataclasses import replace

import numpy as np
import pytest

import ipusim
from tests.support.decoders import LLAMA
from tests.support.onnx_models import parse

RNG = np.random.default_rng(0)
TABLE, WIDE, NARROW = (RNG.normal(size=shape).astype(np.float32) for shape in [(600, 48), (48, 200), (48, 3)])


def tied(rows, **options):
    text = f"""(int32[{rows}] ids, float step) => (logits, wide, narrow, next) {{
        next = Neg(step)
        x = Gather(table, ids)
        head = Transpose(table)
        logits = MatMul(x, head)
        wide = MatMul(x, w)
        narrow = MatMul(x, n)
    }}"""
    return ipusim.compile(parse(text, table=TABLE, w=WIDE, n=NARROW), **{"state": {"step": "next"}} | options)


@pytest.mark.parametrize("mode", ["buffers", "tiles"])
@pytest.mark.parametrize(("rows", "tiles"), [(1, 32), (30, 32), (2, 3)])
def test_products_side_by_side_and_a_tied_table(rows, tiles, mode):
    compiled = tied(rows, target=replace(ipusim.Target.load("bow"), tiles=tiles))
    assert {node.op.type for node in compiled.graph} >= {"SideBySide", "GatherWhereHeld"}
    ids = RNG.integers(-600, 600, rows)
    outputs = compiled.run({"ids": ids}, mode=mode)
    for name, w in {"logits": TABLE.T, "wide": WIDE, "narrow": NARROW}.items():
        np.testing.assert_allclose(outputs[name], TABLE[ids] @ w, atol=1e-4)


def test_they_share_one_step_and_the_table_stays_where_it_is():
    steps = tied(1).profile().steps
    assert len([step for step in steps if step.plan]) == 1
    assert not [move for step in steps for move in step.moves if move.tensor == "table"]


def test_many_rows_are_left_alone_and_so_is_a_model_without_state():
    for compiled in (tied(64), tied(1, state={})):
        assert {node.op.type for node in compiled.graph} == {"Gather", "Transpose", "MatMul", "Neg"}


def test_a_decode_step_moves_neither_its_cache_nor_its_weights():
    dims = {"layers": 4, "hidden": 512, "heads": 8, "kv_heads": 2, "intermediate": 1024, "vocabulary": 512}
    decoder = ipusim.compile_decoder(LLAMA, dims=dims, max_length=1024, prompt_length=8, precision="half")
    steps = decoder.profile().decode.steps
    moved = {move.tensor for step in steps for move in step.moves}
    assert moved and not [name for name in moved if name.endswith(("/cache", "/weight"))]
    assert not [step.name for step in steps if step.name.endswith("/argument")]
