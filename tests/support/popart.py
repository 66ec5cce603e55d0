"""Small PopART scripts."""

import numpy as np

import ipusim.popart as popart


def device(ipus=1, **options):
    return popart.DeviceManager().createIpuModelDevice({"numIPUs": ipus, **options})


def options(**fields):
    return popart.SessionOptions(**fields)


def ready(builder, anchors, loss=None, optimizer=None, *, batches=1, ipus=1, patterns=None, **fields):
    flow = popart.DataFlow(batches, anchors)
    common = {"deviceInfo": device(ipus), "userOptions": options(**fields), "patterns": patterns}
    if loss:
        session = popart.TrainingSession(builder.getModelProto(), flow, loss, optimizer, **common)
    else:
        session = popart.InferenceSession(builder.getModelProto(), flow, **common)
    session.prepareDevice()
    session.weightsFromHost()
    return session


def step(session, inputs):
    anchors = session.initAnchorArrays()
    session.run(popart.PyStepIO(inputs, anchors))
    return anchors


def weight(session, name):
    info = session.getInfo(name)
    array = np.empty(info.shape(), info.data_type_lcase())
    session.weightsToHost()
    session.readWeights(popart.PyWeightsIO({name: array}))
    return array


def linear(w, ipus=(0, 0)):
    """loss = sum(x * w), so the gradient of w is x. The ids are x, w, y and loss."""
    builder = popart.Builder()
    x = builder.addInputTensor(popart.TensorInfo(w), "x")
    with builder.virtualGraph(ipus[0]):
        y = builder.aiOnnx.mul([x, builder.addInitializedInputTensor(w, "w")], "product")
    with builder.virtualGraph(ipus[1]):
        loss = builder.aiGraphcore.identityloss([y], popart.ReductionType.Sum)
    return builder, y, loss


def floats(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)
