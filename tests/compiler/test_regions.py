"""Loops and branches, through `compile`."""

import numpy as np
import onnx
import pytest

import ipusim
from ipusim import Error, ops
from ipusim.optim import SGD
from tests.support.onnx_models import SMALL, assert_same, one_node, parse, run_onnxruntime

modes = pytest.mark.parametrize("mode", ["buffers", "tiles"])
f32 = np.float32


def compiled(model, **options):
    return ipusim.compile(model, **{"target": SMALL} | options)


def regions(executable):
    return [node.op for node in executable.graph.all_nodes() if node.op.regions()]


def assert_as_onnxruntime(model, mode="buffers", **inputs):
    inputs = {name: np.asarray(x) for name, x in inputs.items()}
    assert_same(compiled(model).run(inputs, mode=mode), run_onnxruntime(model, inputs))


def while_loop(operands, lines, inputs="float x", **initialisers):
    """The body takes s to t."""
    body = f"body = step (int64 i, bool go, float s) => (bool again, float t) {{ {lines} }}"
    return parse(f"({inputs}) => (float y) {{ y = Loop({operands}) <{body}> }}", yes=True, **initialisers)


DOUBLING = while_loop('"", yes, x', "t = Add(s, s)  again = Less(t, hundred)", hundred=f32(100))


@modes
def test_the_branch_not_taken_gives_no_gradient(mode):
    text = """(float[2] x) => (float[2] y) {
        h = Mul(x, w)
        least = ReduceMin <keepdims = 0> (h)
        positive = Greater(least, zero)
        y = If(positive) <
            then_branch = root () => (float[2] a) { a = Sqrt(h) },
            else_branch = negate () => (float[2] b) { b = Neg(h) }
        >
    }"""
    model = parse(text, w=f32([1, 2]), zero=f32(0))
    trainer = compiled(model, loss=ipusim.MeanSquaredError(), optimizer=SGD(lr=0.1))
    trainer.run({"x": [-1, 1], "targets": [0, 0]}, mode=mode)
    assert trainer.weights()["w"] == pytest.approx([0.9, 1.8])


NORM = "BatchNormalization <training_mode = 1, momentum = 0.5> ({}, scale, bias, mean, variance)"


def normalising(lines, inputs="float[2, 2] x"):
    stored = {name: np.ones(2, f32) for name in ("scale", "bias", "mean", "variance")}
    model = parse(f"({inputs}) => (float[2, 2] y) {{ {lines} }}", three=3, ten=f32(10), **stored)
    return compiled(model, loss=ipusim.MeanSquaredError(), optimizer=SGD(lr=0.1))


@modes
@pytest.mark.parametrize(("taken", "mean"), [(False, [1, 1]), (True, [1.5, 2.5])])
def test_statistics_move_only_in_the_branch_that_is_taken(mode, taken, mean):
    lines = f"""y = If(taken) <
        then_branch = norm () => (float[2, 2] a) {{ a, m, v = {NORM.format("x")} }},
        else_branch = scaled () => (float[2, 2] b) {{ b = Mul(x, scale) }}
    >"""
    trainer = normalising(lines, "float[2, 2] x, bool taken")
    trainer.run({"x": [[1, 3], [3, 5]], "taken": taken, "targets": np.zeros((2, 2))}, mode=mode)
    assert trainer.weights()["mean"] == pytest.approx(mean)


def test_statistics_move_on_every_trip_and_in_the_order_of_the_model():
    lines = f"""
        first, m0, v0 = {NORM.format("x")}
        last, sum = Loop(three, "", x, first) <
            body = step (int64 i, bool go, float[2, 2] s, float[2, 2] r) => (bool again, t, total) {{
                t = Add(s, ten)
                a, m, v = {NORM.format("t")}
                total = Add(r, a)
                again = Identity(go)
            }}>
        y, m1, v1 = {NORM.format("sum")}"""
    trainer, expected = normalising(lines), 1
    trainer.run({"x": [[1, 1], [3, 3]], "targets": np.zeros((2, 2))})
    for seen in (2, 12, 22, 32, 4):
        expected = (expected + seen) / 2
    assert trainer.weights()["mean"] == pytest.approx([expected] * 2)


@modes
@pytest.mark.parametrize("i", [1, 5])
def test_a_branch_guards_an_index(mode, i):
    text = """(float[3] x, int64 i) => (float y) {
        inside = Less(i, three)
        y = If(inside) <
            then_branch = pick () => (float a) { a = Gather(x, i) },
            else_branch = none () => (float b) { b = Identity(minus) }
        >
    }"""
    assert_as_onnxruntime(parse(text, three=3, minus=f32(-1)), mode, x=f32([4, 5, 6]), i=i)


@modes
@pytest.mark.parametrize("limit", ["", "ten"])
@pytest.mark.parametrize("n", [0, 2, 3])
def test_a_loop_stops_before_an_index_is_out_of_range(mode, limit, n):
    lines = "term = Gather(x, i)  t = Add(s, term)  j = Add(i, one)  again = Less(j, n)"
    model = while_loop(
        f'"{limit}", any, zero', lines, "float[3] x, int64 n, bool any", ten=10, one=1, zero=f32(0)
    )
    assert_as_onnxruntime(model, mode, x=f32([4, 5, 6]), n=n, any=n > 0)


@modes
def test_a_loop_with_no_trip_count(mode):
    assert compiled(DOUBLING).run({"x": 3}, mode=mode)["y"] == 192


@modes
@pytest.mark.parametrize(("n", "y"), [(-1, 3), (0, 3), (1, 6), (5, 96)])
def test_a_trip_count_that_is_an_input(mode, n, y):
    model = while_loop('n, "", x', "t = Add(s, s)  again = Identity(go)", "float x, int64 n")
    assert compiled(model).run({"x": 3, "n": n}, mode=mode)["y"] == y


def test_each_replica_makes_its_own_trips():
    assert compiled(DOUBLING, replicas=2).run({"x": [3, 60]})["y"].tolist() == [192, 120]


def test_a_loop_is_charged_the_trips_that_the_profile_states():
    profiles = [compiled(DOUBLING, trips=trips).profile() for trips in (0, 1, {"*": 2, "Loop_0": 40}, None)]
    none, one, forty, default = (each.cycles.total for each in profiles)
    assert (forty - none, default - none) == (40 * (one - none), 16 * (one - none))
    assert one > none
    assert "'Loop_0', which is charged 40 trips" in profiles[2].setup.assumptions[0]


@pytest.mark.parametrize(("trips", "charged"), [(None, 9), (4, 4), (100, 9)])
def test_a_loop_is_charged_no_more_than_its_limit(trips, charged):
    model = while_loop("nine, yes, x", "t = Add(s, s)  again = Less(t, x)", nine=9)
    assert [loop.trips for loop in regions(compiled(model, trips=trips))] == [charged]


def test_trips_must_name_a_loop_that_data_ends():
    with pytest.raises(Error, match=r"'decode\*' matches no loop whose end depends on data.*Loop_0"):
        compiled(DOUBLING, trips={"decode*": 3})


def branching(then, otherwise):
    return parse(f"""(float[64, 64] x, bool c) => (float[64, 64] y) {{
        y = If(c) <
            then_branch = one () => (a) {{ a = {then} }},
            else_branch = other () => (a) {{ a = {otherwise} }}
        >
    }}""")


def test_a_branch_is_charged_its_dearer_way():
    cheap, dear = "Neg(x)", "Sin(x)"
    ways = (cheap, cheap), (cheap, dear), (dear, cheap), (dear, dear)
    profiles = [compiled(branching(*each)).profile() for each in ways]
    least, *others = (each.cycles.total for each in profiles)
    assert len(set(others)) == 1
    assert least < others[0]
    assert "'If_0', and the dearer one is charged" in profiles[0].setup.assumptions[0]


def test_a_tensor_inside_a_region_cannot_be_an_anchor():
    text = "t = Add(s, s)  twice = Add(t, t)  again = Less(twice, x)"
    with pytest.raises(Error, match="exists only inside 'Loop_0:body'"):
        compiled(while_loop('"", yes, x', text), anchors=["Loop_0:body/twice"])


def test_a_billion_trips_are_costed_once():
    model = while_loop('n, "", x', "t = Tanh(s)  again = Identity(go)", n=10**9)
    assert compiled(model).profile().cycles.total > 10**9


def test_a_loop_that_constants_end_is_counted_and_its_counter_may_decide_a_shape():
    text = """(float[6] x) => (float[a, b] y) {
        k, z = Loop("", yes, one, x) <body = step (i, go, int64[1] j, float[6] s) => (again, next, t) {
            next = Add(j, one)
            t = Add(s, s)
            again = Less(next, three)
        }>
        shape = Concat <axis = 0> (k, minus)
        y = Reshape(z, shape)
    }"""
    executable = compiled(parse(text, yes=True, one=[1], three=[3], minus=[-1]))
    assert [(type(loop), loop.length, loop.carried) for loop in regions(executable)] == [(ops.Scan, 2, 1)]
    assert executable.run({"x": np.arange(6)})["y"].tolist() == [[0, 4], [8, 12], [16, 20]]


GROWING = """(float[2] x) => (float[n] y) {{
    y = Loop({}, yes, x) <body = step (int64 i, bool go, float[n] s) => (bool again, float[m] t) {{
        t = Concat <axis = 0> (s, x)
        total = ReduceSum <keepdims = 0> (t)
        again = {}
    }}>
}}"""


def test_a_loop_whose_shapes_change_is_written_out():
    model = parse(GROWING.format("three", "Identity(go)"), three=3, yes=True)
    assert not regions(compiled(model))
    assert_as_onnxruntime(model, x=f32([1, 2]))


def test_such_a_loop_is_refused_if_data_ends_it():
    model = parse(GROWING.format('""', "IsNaN(total)"), yes=True)
    with pytest.raises(
        Error, match=r"cannot run as a loop \(.*changes from f32\[2\] to f32\[4\]\).*input 'x'"
    ):
        compiled(model)


@pytest.mark.parametrize("first", [-1, 1])
def test_a_loop_that_slices_by_its_counter_runs_only_the_trips_that_data_allows(first):
    lines = """start = Reshape(i, one)  stop = Add(start, one)  part = Slice(x, start, stop)
        index = Cast <to = 7> (part)  term = Gather(x, index)  sum = ReduceSum <keepdims = 0> (term)
        t = Add(s, sum)  again = Less(t, zero)"""
    model = while_loop("three, yes, zero", lines, "float[3] x", three=3, one=[1], zero=f32(0))
    assert_as_onnxruntime(model, x=f32([first, 2, 100]))


def test_each_trip_draws_its_own_mask_and_its_gradient_sees_the_same():
    text = """(float[256] x) => (float[3, 2, 256] y, float loss) {
        y = Loop(three, "") <body = outer (int64 i, bool go) => (bool again, rows) {
            again = Identity(go)
            rows = Loop(two, "") <body = inner (int64 j, bool on) => (bool more, row) {
                more = Identity(on)
                h = Mul(x, w)
                row = Dropout(h, half, yes)
            }>
        }>
        loss = ReduceSum <keepdims = 0> (y)
    }"""
    model = parse(text, three=3, two=2, half=f32(0.5), yes=True, w=np.ones(256, f32))
    trainer = compiled(model, loss="loss", optimizer=SGD(lr=1))
    masks = trainer.run({"x": np.ones(256)})["y"].reshape(6, 256)
    assert np.abs(np.corrcoef(masks) - np.eye(6)).max() < 0.25
    assert trainer.weights()["w"] == pytest.approx(1 - masks.sum(0))


def test_what_does_not_vary_leaves_a_counted_loop():
    model = while_loop('three, "", x', "e = Exp(x)  t = Mul(s, e)  again = Identity(go)", three=3)
    [loop] = regions(compiled(model))
    assert [type(node.op) for node in loop.body] == [ops.Mul]


def lstm(steps, hidden=8, batch=2):
    random = np.random.default_rng(0)
    w, r = (random.normal(0, 0.3, (1, 4 * hidden, hidden)).tolist() for _ in range(2))
    return one_node(
        "LSTM", [random.normal(size=(steps, batch, hidden)).astype(f32), w, r], hidden_size=hidden
    )


@pytest.mark.parametrize("optimizer", [None, SGD(lr=0.1)])
def test_an_lstm_has_one_cost_a_step_and_one_size_of_code(optimizer):
    loss = optimizer and ipusim.MeanSquaredError()
    short, long = (
        ipusim.compile(lstm(steps, 64, 16)[0], loss=loss, optimizer=optimizer).profile()
        for steps in (50, 500)
    )
    trips = [
        [(block.duration, len(block.events)) for block in each.blocks if block.kind == "loop"]
        for each in (short, long)
    ]
    assert trips[0] == trips[1]
    assert len(trips[0]) == (2 if optimizer else 1)
    assert long.reserved_tiles("control code").max() == pytest.approx(
        short.reserved_tiles("control code").max(), 0.05
    )


def test_a_recurrent_weight_gets_its_gradient_from_one_product_after_the_loop():
    trainer = compiled(lstm(5)[0], loss=ipusim.MeanSquaredError(), optimizer=SGD(lr=0.1))
    forward, backward = regions(trainer)
    assert (forward.reverse, backward.reverse) == (False, True)
    assert sum(isinstance(node.op, ops.MatMul) for node in backward.body) == 1


@modes
def test_an_lstm_trains_in_half_as_in_float(mode):
    model, inputs = lstm(20)
    inputs["targets"] = np.ones((20, 1, 2, 8), f32)
    steps = []
    for precision in ("float", "half"):
        trainer = compiled(model, loss=ipusim.MeanSquaredError(), optimizer=SGD(lr=50), precision=precision)
        before = trainer.weights()["x2"]
        trainer.run(inputs, mode=mode)
        steps.append(trainer.weights()["x2"] - before)
    assert np.linalg.norm(steps[1] - steps[0]) < 0.01 * np.linalg.norm(steps[0])
    assert {x.dtype for loop in regions(trainer) for x in loop.parameters} == {np.dtype(np.float16)}


def test_half_keeps_a_carried_count_and_a_carried_extreme_in_float():
    counting = while_loop(
        'n, "", zero', "t = Add(s, step)  again = Identity(go)", n=3000, zero=f32(0), step=f32(1)
    )
    assert compiled(counting, precision="half").run({})["y"] == 3000
    large = while_loop('n, "", x', "t = Add(s, step)  again = Identity(go)", n=3, step=f32(1e5))
    assert compiled(large, precision="half").run({"x": 1})["y"] == 300_001


def test_half_protects_a_norm_inside_a_branch_and_keep_float_covers_a_whole_region():
    norms = branching("ReduceL2(x)", "ReduceMax(x)")
    y = compiled(norms, precision="half").run({"x": np.full((64, 64), 300), "c": True})["y"]
    assert y == pytest.approx(300 * 64, 1e-3)
    kept = compiled(branching("Exp(x)", "Neg(x)"), precision="half", keep_float="If_0")
    assert kept.run({"x": np.full((64, 64), 20), "c": True})["y"] == pytest.approx(np.exp(20), 1e-3)


TWO_STEPS = while_loop(
    'three, "", x', "[first] u = Mul(s, w)  [second] t = Tanh(u)  again = Identity(go)", three=3, w=f32(2)
)


@modes
def test_a_body_may_span_ipus(mode):
    executable = compiled(TWO_STEPS, split=["Loop_0:body/second"])
    assert executable.run({"x": 0.1}, mode=mode)["y"] == pytest.approx(np.tanh(2 * np.tanh(2 * np.tanh(0.2))))
    assert [executable.profile().op(f"Loop_0:body/{name}").ipus for name in ("first", "second")] == [
        (0,),
        (1,),
    ]


def test_a_pipeline_stage_cannot_end_inside_a_loop():
    with pytest.raises(Error, match="stage cannot end inside the loop 'Loop_0'"):
        compiled(TWO_STEPS, split=["Loop_0:body/second"], pipeline=True, iterations=2)


@pytest.mark.parametrize(
    "split", [["If_0:then_branch/last"], ["If_0:then_branch/last", "If_0:else_branch/last"]]
)
def test_a_pipeline_trains_through_a_branch_that_its_stages_share(split):
    text = """(float[2, 2] x, bool c) => (float[2, 2] y) {
        y = If(c) <
            then_branch = one () => (b) { h = MatMul(x, w0)  a = Tanh(h)  [last] b = MatMul(a, w1) },
            else_branch = other () => (b) { h = MatMul(x, w2)  a = Sin(h)  [last] b = MatMul(a, w3) }
        >
    }"""
    random = np.random.default_rng(0)
    model = parse(text, **{f"w{n}": random.normal(size=(2, 2)).astype(f32) for n in range(4)})
    inputs = {"x": random.normal(size=(6, 2, 2)), "c": np.arange(6) % 3 == 0, "targets": np.ones((6, 2, 2))}
    plain, pipelined = (
        compiled(model, loss=ipusim.MeanSquaredError(), optimizer=SGD(lr=1), accumulation=6, **options)
        for options in ({}, {"split": split, "pipeline": True})
    )
    assert_same(pipelined.run(inputs, mode="tiles"), plain.run(inputs))
    assert_same(pipelined.weights(), plain.weights())


def scanning(lines, state="float[2]", inputs="float[3, 2] x", **initialisers):
    """The body takes the state s and the row u to t."""
    body = f"body = step ({state} s, {state} u) => (t) {{ {lines} }}"
    return parse(f"({inputs}) => (y) {{ y = Scan(first, x) <num_scan_inputs = 1, {body}> }}", **initialisers)


@pytest.mark.parametrize(
    ("operator", "first"), [("Max", -np.inf), ("Max", -1e9), ("Min", 1e9), ("Min", np.inf)]
)
def test_a_running_extreme_in_half(operator, first):
    model, x = scanning(f"t = {operator}(s, u)", first=np.full(2, first, f32)), f32([[1, 5], [3, 2], [2, 4]])
    assert_same(compiled(model, precision="half").run({"x": x}), run_onnxruntime(model, {"x": x}))


@pytest.mark.parametrize(
    ("chosen", "rest", "x"),
    [
        ("mask", "scores = Add(x, e)  y = Softmax(scores)", [1, 2]),
        ("tiny", "a = Abs(x)  b = Add(a, e)  y = Div(x, b)", [0, 2]),
    ],
)
def test_half_follows_a_mask_or_an_epsilon_out_of_a_branch(chosen, rest, x):
    text = f"""(float[2] x, float[2] mask, bool c) => (float[2] y) {{
        e = If(c) <
            then_branch = a () => (z) {{ z = Identity({chosen}) }},
            else_branch = b () => (z) {{ z = Neg(x) }}
        >
        {rest}
    }}"""
    model, inputs = (
        parse(text, tiny=f32([1e-12] * 2)),
        {"x": f32(x), "mask": f32([0, -1e9]), "c": np.array(True)},
    )
    assert_same(compiled(model, precision="half").run(inputs), run_onnxruntime(model, inputs))


def test_half_compares_a_fed_mask_before_it_narrows_it():
    text = "(float[2] x, float[2] mask) => (y) { hidden = Less(mask, minus)  y = Where(hidden, minus, x) }"
    y = compiled(parse(text, minus=f32(-1)), precision="half").run({"x": [1, 2], "mask": [0, -1e9]})["y"]
    assert y.tolist() == [1, -1]


def test_recomputation_saves_memory_inside_a_loop_and_changes_no_gradient():
    random = np.random.default_rng(0)
    shapes = {"first": (16, 32), "up": (32, 128), "down": (128, 32), "scale": (32,)}
    lines = """a = Add(s, u)  b = MatMul(a, up)  c = Gelu(b)  d = MatMul(c, down)
        e = LayerNormalization(d, scale)  t = Mul(e, s)"""
    weights = {name: random.normal(0, 0.3, shape).astype(f32) for name, shape in shapes.items()}
    model = scanning(lines, "float[16, 32]", "float[40, 16, 32] x", **weights)
    trainers = [
        compiled(model, loss=ipusim.MeanSquaredError(), optimizer=SGD(lr=1), recompute=mode)
        for mode in (False, "norms", True)
    ]
    kept, norms, recomputed = (len(regions(each)[0].body.outputs) for each in trainers)
    assert kept > norms > recomputed == 2
    assert trainers[2].profile().peak_bytes.max() < 0.6 * trainers[0].profile().peak_bytes.max()
    for each in trainers:
        each.run(each.sample_inputs())
        assert_same(each.weights(), trainers[0].weights(), 1e-4)


def test_a_checkpoint_holds_a_weight_where_its_branch_reads_it(tmp_path):
    model = branching("Mul(x, w)", "Neg(x)")
    model.graph.node[0].attribute[0].g.initializer.append(onnx.numpy_helper.from_array(np.ones(64, f32), "w"))
    options = {"loss": ipusim.MeanSquaredError(), "optimizer": ipusim.optim.Adam(lr=0.1)}
    trainer, inputs = compiled(model, **options), {"x": np.ones((64, 64), f32), "c": np.array(True)}
    batch = inputs | {"targets": np.zeros((64, 64))}
    trainer.run(batch)
    trainer.save(path := tmp_path / "trained.onnx")
    resumed = compiled(path, **options)
    np.testing.assert_allclose(run_onnxruntime(path, inputs)["y"], 0.9, 1e-6)
    for each in (trainer, resumed):
        each.run(batch)
    assert_same(resumed.weights(), trainer.weights(), 0)
