"""Values and gradients across torch.nn and torch.nn.functional, against eager PyTorch."""

from functools import partial
from itertools import product
from math import inf

import numpy as np
import pytest
import torch
from torch import nn, randn, tensor
from torch.nn import functional as F
from torch.utils import _pytree as pytree

import ipusim
from tests.torch_io.eager import SMALL_CHIP, Function, assert_close, assert_runs_alike, assert_trains_alike


class Case(nn.Module):
    """A call. The float tensors that are given by position are parameters, and the others buffers."""

    def __init__(self, function, *args, **kwargs):
        super().__init__()
        self.function = function
        self.title = f"{getattr(function, '__name__', function)} {pytree.tree_map(_brief, (args, kwargs))}"
        self.leaves, self.tree = pytree.tree_flatten((args, kwargs))
        for index, x in enumerate(self.leaves):
            if isinstance(x, torch.Tensor):
                is_learnt = x.is_floating_point() and index < len(pytree.tree_leaves(args))
                setattr(self, f"x{index}", (nn.Parameter if is_learnt else nn.Buffer)(x.clone()))
                self.leaves[index] = None

    def forward(self):
        args, kwargs = self.tree.unflatten([getattr(self, f"x{i}", x) for i, x in enumerate(self.leaves)])
        return [y for y in pytree.tree_leaves(self.function(*args, **kwargs)) if y is not None]


def _brief(x):
    return tuple(x.shape) if isinstance(x, torch.Tensor) else x


class Cases(nn.ModuleList):
    """They share one compilation. Each element of a result has a weight of its own in the loss."""

    def forward(self, unit):
        results = {f"{i}.{j}": y for i, case in enumerate(self) for j, y in enumerate(case())}
        floats = torch.cat([y.flatten().float() for y in results.values() if y.is_floating_point()])
        return results | {
            "loss": (floats * tensor(np.cos(1.7 * np.arange(len(floats)))).float()).sum() * unit
        }


def assert_all_alike(cases, tolerance=1e-4):
    """One step of SGD at a rate of 1 shows the gradients."""
    module, unit = Cases(cases), torch.ones(())
    options = {"target": SMALL_CHIP, "loss": "loss", "optimizer": ipusim.optim.SGD(lr=1.0)}
    trainer = ipusim.compile(module, inputs=(unit,), **options)
    ours = trainer.run({"unit": unit}) | trainer.weights()
    theirs = {name: y.clone() for name, y in module(unit).items()}  # an idle dropout returns its parameter
    theirs.pop("loss").backward()
    torch.optim.SGD(module.parameters(), lr=1.0).step()
    faults = []
    for name, expected in (theirs | module.state_dict()).items():
        try:
            assert_close(ours[name], expected, tolerance)
        except AssertionError as error:
            faults.append(f"{name} of {module[int(name.split('.')[0])].title}: {error}")
    assert not faults, "\n".join(faults)


def perturbed(module):
    """So that no scale is 1, and no bias or statistic 0."""
    for x in module.state_dict().values():
        if x.is_floating_point():
            x += torch.rand_like(x) / 2
    return module


def in_place(function, **kwargs):
    return lambda x: function(x * 1, inplace=True, **kwargs)


def activations():
    kinks = tensor([0, 0.5, 1, 2, 3, 6, 25, 100, 1e4])
    x = torch.cat([kinks, -kinks, randn(6)]).reshape(4, 6)
    plain = (
        "relu relu6 hardtanh hardsigmoid hardswish hardshrink softshrink tanhshrink softsign leaky_relu elu"
    )
    for name in f"{plain} selu celu gelu silu mish softplus logsigmoid sigmoid tanh glu rrelu".split():
        yield Case(getattr(F, name), x)
    yield Case(F.hardtanh, x, 0.5, 3)
    yield Case(F.threshold, x, 1, -7)
    yield Case(F.leaky_relu, x, -2)
    yield Case(F.elu, x, 0.3)
    yield Case(torch.ops.aten.elu, x, 0.3, 2, 0.5)
    yield Case(F.celu, x, 2.5)
    yield Case(F.gelu, x, approximate="tanh")
    yield Case(F.softplus, x, 2, 1)
    yield Case(F.softplus, x, -0.5)
    yield Case(F.prelu, x.clamp(-9, 9), randn(6))
    yield Case(nn.PReLU(), randn(()))
    for function in (F.relu6, F.elu, F.silu, F.hardswish, F.rrelu):
        yield Case(in_place(function), x)
    for function, dim in product((F.softmax, F.log_softmax, F.softmin), (0, -1)):
        yield Case(function, x, dim)
    yield Case(F.softmax, randn(()), 0)
    yield Case(lambda x: F.log_softmax(x.half(), 1, dtype=torch.float32) * 0.01, randn(2, 9) * 9)
    yield Case(nn.Softmax2d(), randn(3, 2, 2))


def linear_layers():
    yield Case(nn.Linear(3, 4), randn(3))
    yield Case(nn.Linear(3, 4, bias=False), randn(2, 2, 3))
    yield Case(F.linear, randn(2, 3), randn(3))
    yield Case(nn.Bilinear(3, 4, 2), randn(2, 5, 3), randn(2, 5, 4))
    yield Case(F.bilinear, randn(3), randn(2), randn(4, 3, 2))
    yield Case(nn.Conv1d(4, 6, 3, 2, 2, 2, groups=2), randn(2, 4, 9))
    yield Case(nn.Conv2d(2, 3, (2, 4), padding="same", dilation=(3, 1)), randn(2, 5, 6))
    yield Case(nn.Conv3d(2, 4, 2, (1, 2, 1), "valid", groups=2, bias=False), randn(1, 2, 3, 4, 3))
    for mode in ("reflect", "replicate", "circular"):
        yield Case(nn.Conv2d(2, 2, 3, padding=(1, 2), padding_mode=mode), randn(1, 2, 4, 4))
    yield Case(nn.ConvTranspose1d(4, 2, 3, 3, 1, 2, groups=2, dilation=2), randn(4, 5))
    yield Case(nn.ConvTranspose2d(2, 3, 3, 2), randn(1, 2, 3, 3), output_size=(8, 7))
    yield Case(F.conv_transpose3d, randn(1, 2, 2, 2, 2), randn(2, 1, 2, 2, 2), None, [2], [0], [1])
    yield Case(nn.utils.parametrizations.weight_norm(nn.Conv1d(2, 3, 2)), randn(2, 4))
    yield Case(nn.utils.parametrizations.weight_norm(nn.Conv1d(2, 3, 2), dim=1), randn(2, 4))
    yield Case(perturbed(nn.utils.parametrizations.spectral_norm(nn.Linear(3, 4))), randn(2, 3))


def rearrangements():
    for mode in ("constant", "reflect", "replicate", "circular"):
        yield Case(F.pad, randn(2, 5), (2, 3), mode)
        yield Case(F.pad, randn(1, 2, 4, 5), (-2, 3, 2, -1), mode)
        yield Case(F.pad, randn(1, 2, 3, 4), (1, 2, 0, 1, 1, 0), mode)
    yield Case(F.pad, randn(2, 4), (-4, 5), "replicate")
    yield Case(nn.ConstantPad2d((1, 0, 2, -1), 3.5), randn(3, 3))
    yield Case(nn.Unfold((2, 3), (2, 1), (1, 0), (1, 2)), randn(2, 2, 4, 5))
    yield Case(nn.Fold((4, 5), (2, 3), (2, 1), (1, 0), (1, 2)), randn(12, 8))
    yield Case(nn.PixelShuffle(2), randn(8, 2, 3))
    yield Case(nn.PixelShuffle(1), randn(1, 2, 2, 3))
    yield Case(nn.PixelUnshuffle(2), randn(2, 1, 4, 6))
    yield Case(nn.ChannelShuffle(2), randn(1, 6, 2))


def max_pools():
    x = randn(2, 2, 7, 6).round()  # with ties
    yield Case(nn.MaxPool1d(3, 2, 1, 2, return_indices=True, ceil_mode=True), x[0])
    yield Case(nn.MaxPool2d((3, 2), 2, 1, ceil_mode=True), x)
    yield Case(nn.MaxPool2d(2, dilation=(2, 1), return_indices=True), x[0])
    yield Case(nn.MaxPool3d(2, (1, 3, 2), (0, 1, 1), return_indices=True), x)
    for size in (1, (7, 3), (3, 4), (None, 9)):
        yield Case(nn.AdaptiveMaxPool2d(size, return_indices=True), x)
    yield Case(nn.AdaptiveMaxPool1d(4), x[0, 0])
    yield Case(nn.AdaptiveMaxPool3d((1, 3, 4), return_indices=True), x)
    for pool, y in ((F.fractional_max_pool2d, x), (F.fractional_max_pool3d, randn(2, 2, 5, 7, 6))):
        yield Case(pool, y, 2, 3, return_indices=True, _random_samples=torch.rand(2, 2, y.dim() - 2))
    yield Case(lambda x: F.max_unpool1d(*F.max_pool1d(x, 2, return_indices=True), 2), x[0])
    yield Case(lambda x: F.max_unpool2d(*F.max_pool2d(x, 3, 2, return_indices=True), 3, 2, 0, (7, 6)), x)
    yield Case(
        lambda x: F.max_unpool3d(*F.max_pool3d(x, 2, return_indices=True), 2, output_size=(2, 7, 6)), x
    )


def average_pools():
    x = randn(2, 2, 7, 6)
    for ceil, counts_padding, divisor in product((False, True), (False, True), (None, 5)):
        yield Case(F.avg_pool2d, x, (2, 3), 2, 1, ceil, counts_padding, divisor)
    yield Case(nn.AvgPool1d(4, 3, 1, True, False), x[0, 0])
    yield Case(nn.AvgPool3d(2, ceil_mode=True, divisor_override=3), x)
    for size in (1, (7, 3), (3, 4), (None, 9), (1, 5)):
        yield Case(nn.AdaptiveAvgPool2d(size), x)
    yield Case(nn.AdaptiveAvgPool1d(1), x[0])
    yield Case(nn.AdaptiveAvgPool1d(4), x[0, 0])
    yield Case(nn.AdaptiveAvgPool3d((1, 2, 4)), x)
    yield Case(nn.LPPool1d(3, 2, ceil_mode=True), x[0].abs())
    yield Case(nn.LPPool2d(2, 2), x.relu())
    yield Case(nn.LPPool3d(1.5, 2, 1), x.abs())


def norms():
    x = randn(3, 4, 2, 3) * 2 + 1
    settings = {}, {"affine": False}, {"track_running_stats": False}, {"momentum": None}, {"momentum": 0.7}
    for each, training in product(settings, (True, False)):
        yield Case(perturbed(nn.BatchNorm2d(4, 0.1, **each)).train(training), x)
    yield Case(nn.BatchNorm1d(3), x[0, :, 0])
    yield Case(nn.BatchNorm1d(3).eval(), x[0, :, 0])
    yield Case(nn.BatchNorm3d(4), x.unsqueeze(2))
    for affine, tracks, training in product((True, False), repeat=3):
        yield Case(perturbed(nn.InstanceNorm2d(4, 0.1, 0.3, affine, tracks)).train(training), x)
    yield Case(nn.InstanceNorm1d(2, track_running_stats=True), x[0, 0])
    yield Case(perturbed(nn.GroupNorm(2, 4, 0.1)), x)
    yield Case(F.group_norm, x[..., 0, 0], 1)
    yield Case(F.group_norm, x, 4, randn(4))
    yield Case(perturbed(nn.LayerNorm((2, 3), 0.1)), x)
    yield Case(nn.LayerNorm(3, bias=False), x)
    yield Case(F.layer_norm, x, (4, 2, 3))
    yield Case(perturbed(nn.RMSNorm((2, 3), 0.1)), x)
    yield Case(lambda x: F.rms_norm(x * 1e-4, (3,)), x)
    yield Case(nn.LocalResponseNorm(2, 0.5, 0.6, 2), x)
    yield Case(nn.LocalResponseNorm(3, 0.5), x[0])
    yield Case(F.normalize, x, 1.5, (1, 2))
    yield Case(F.normalize, torch.zeros(2, 3), eps=0.1)


def embeddings():
    ids, offsets = tensor([1, 4, 1, 0, 2, 1, 4, 3]), tensor([0, 3, 3, 4, 8])
    for padding, by_frequency in product((None, 1, -1), (False, True)):
        yield Case(F.embedding, ids.reshape(2, 4), randn(5, 3), padding, scale_grad_by_freq=by_frequency)
    yield Case(nn.Embedding(5, 3), tensor(2, dtype=torch.int32))
    for mode in ("sum", "mean", "max"):
        yield Case(F.embedding_bag, ids, randn(5, 3).round(), offsets[:-1], mode=mode, padding_idx=0)
        yield Case(nn.EmbeddingBag(5, 3, mode=mode, include_last_offset=True), ids.int(), offsets.int())
        yield Case(nn.EmbeddingBag(5, 3, mode=mode), ids.reshape(2, 4))
    yield Case(nn.EmbeddingBag(5, 3, mode="sum"), ids, offsets, randn(8))


def dropouts():
    functions = F.dropout, F.dropout1d, F.alpha_dropout, F.feature_alpha_dropout
    for function, (ratio, training) in product(functions, ((0.0, True), (1.0, True), (0.5, False))):
        yield Case(function, randn(2, 3, 4), ratio, training)
    yield Case(in_place(F.dropout, p=1.0), randn(3))
    yield Case(nn.GRU(2, 3, 2, dropout=1.0), randn(3, 1, 2))
    yield Case(F.scaled_dot_product_attention, *randn(3, 1, 2, 3, 4), dropout_p=1.0)


def recurrent_layers():
    x = randn(4, 2, 3)
    yield Case(nn.RNN(3, 2, 2, bidirectional=True), x, randn(4, 2, 2))
    yield Case(nn.RNN(3, 2, nonlinearity="relu", bias=False), x[:, 0])
    yield Case(nn.GRU(3, 2, 2, batch_first=True, bidirectional=True), x)
    yield Case(nn.GRU(3, 2, bias=False), x[:1], randn(1, 2, 2))
    yield Case(nn.LSTM(3, 2, 2, batch_first=True, dropout=0.5).eval(), x, (randn(2, 4, 2), randn(2, 4, 2)))
    yield Case(nn.LSTM(3, 4, 2, bidirectional=True, proj_size=2), x)
    yield Case(nn.LSTM(3, 4, bias=False, proj_size=1), x[:, 0])
    yield Case(nn.RNNCell(3, 2, nonlinearity="relu"), x[0], randn(2, 2))
    yield Case(nn.GRUCell(3, 2), x[0], randn(2, 2))
    yield Case(nn.LSTMCell(3, 2, bias=False), x[0, 0], (randn(2), randn(2)))


def attention():
    attend, q, (k, v) = F.scaled_dot_product_attention, randn(2, 4, 3, 2), randn(2, 2, 4, 5, 2)
    allowed = tensor([[1, 0, 1, 1, 0], [0, 0, 0, 0, 0], [0, 0, 0, 1, 0]]).bool()
    yield Case(attend, q, k, v, scale=-0.7)
    yield Case(attend, q[0], k[0], v[0], is_causal=True)
    yield Case(attend, k[0, 0], q[0, 0], randn(3, 4), is_causal=True)
    yield Case(attend, q, k, v, allowed)
    yield Case(attend, q, k, v, attn_mask=torch.where(allowed, randn(3, 5), -inf))
    yield Case(attend, q, k[:1], v[:1], randn(4, 1, 5))
    yield Case(attend, q, k[:, :2], v[:, :1], enable_gqa=True)


def transformers():
    x, memory, padding = randn(3, 2, 4), randn(5, 2, 4), tensor([[0, 0, 1, 0, 1], [1, 1, 1, 1, 1]]).bool()
    causal = nn.Transformer.generate_square_subsequent_mask(3)
    yield Case(nn.MultiheadAttention(4, 2), x, memory, memory, padding, need_weights=False)
    layer = nn.MultiheadAttention(4, 2, add_bias_kv=True, add_zero_attn=True, kdim=3, vdim=2)
    yield Case(layer, x, randn(5, 2, 3), randn(5, 2, 2), padding, average_attn_weights=False)
    yield Case(nn.MultiheadAttention(4, 1, bias=False), *[x[:, 0]] * 3, attn_mask=causal, is_causal=True)
    yield Case(nn.TransformerEncoderLayer(4, 2, 6, 0.0, "gelu", batch_first=True, norm_first=True).eval(), x)
    yield Case(nn.Transformer(4, 2, 1, 1, 6, 0.0), memory, x, tgt_mask=causal, src_key_padding_mask=padding)


def interpolations():
    modes = {1: ["linear"], 2: ["bilinear", "bicubic"], 3: ["trilinear"]}
    for rank, smooth in modes.items():
        x = randn(1, 2, *(5, 4, 3)[:rank])
        for size in ({"size": (7, 1, 3)[:rank]}, {"scale_factor": (1.7, 0.6, 2.0)[:rank]}):
            yield from (
                Case(F.interpolate, x, mode=mode, **size) for mode in ("nearest", "nearest-exact", "area")
            )
            for mode, corners in product(smooth, (False, True)):
                yield Case(F.interpolate, x, mode=mode, align_corners=corners, **size)
    x = randn(1, 1, 9, 5)
    for mode in ("bilinear", "bicubic", "lanczos"):
        yield Case(F.interpolate, x, scale_factor=(0.4, 1.5), mode=mode, antialias=True)
    yield Case(F.interpolate, x, (4, 7), mode="bicubic", antialias=True, align_corners=True)
    yield Case(F.interpolate, x, scale_factor=1.7, mode="bilinear", recompute_scale_factor=True)
    yield Case(nn.UpsamplingNearest2d(scale_factor=(1.1, 2.1)), x)
    yield Case(nn.UpsamplingNearest2d(scale_factor=(14, 2.1)), input=x)


def grids():
    """Whole eighths fall on the centres and the edges of pixels."""
    grid = torch.cat([randn(2, 1, 9, 2), torch.randint(-20, 20, (2, 5, 9, 2)) / 8], 1)
    modes = product(("bilinear", "nearest", "bicubic"), ("zeros", "border", "reflection"), (False, True))
    for mode, padding, corners in modes:
        yield Case(F.grid_sample, randn(2, 2, 4 + corners, 2 + corners), grid, mode, padding, corners)
    yield Case(F.grid_sample, randn(1, 2, 3, 1, 4), randn(1, 2, 3, 2, 3), "bilinear", "reflection", True)
    yield Case(F.affine_grid, randn(2, 2, 3), (2, 1, 3, 1), False)
    yield Case(F.affine_grid, randn(1, 3, 4), (1, 1, 2, 3, 2), True)


def class_losses():
    x, weight, labels = randn(4, 3) * 3, torch.rand(3), tensor([2, 0, -100, 1])
    for reduction, smoothing, each in product(("mean", "none"), (0.0, 0.2), (None, weight)):
        yield Case(F.cross_entropy, x, labels, weight=each, reduction=reduction, label_smoothing=smoothing)
    yield Case(nn.CrossEntropyLoss(weight, label_smoothing=0.1), x, x.flip(0).softmax(1))
    yield Case(
        nn.CrossEntropyLoss(ignore_index=1, reduction="sum"), randn(2, 3, 2), labels.relu().reshape(2, 2)
    )
    yield Case(nn.CrossEntropyLoss(weight, label_smoothing=0.1), randn(1, 3, 2, 2), labels.reshape(1, 2, 2))
    yield Case(F.cross_entropy, x[0], labels[0])
    yield Case(F.cross_entropy, tensor([[0, -inf, 2], [1e4, 0, 0]]), tensor([2, 1]), reduction="none")
    yield Case(F.nll_loss, x, labels, weight=weight)
    yield Case(F.nll_loss, randn(1, 3, 2, 1, 2), labels.reshape(1, 2, 1, 2), reduction="none")
    yield Case(
        F.linear_cross_entropy, randn(4, 2), randn(3, 2), labels, options=nn.LinearCrossEntropyOptions()
    )
    yield Case(nn.AdaptiveLogSoftmaxWithLoss(8, 6, [2, 4], 2.0), randn(3, 8), tensor([5, 0, 3]))
    for scores in (x, x.round()):  # whole numbers meet the margins
        yield Case(F.multi_margin_loss, scores, labels.relu(), weight=weight, reduction="none")
        yield Case(F.multilabel_margin_loss, scores, tensor([[0, 2, -1], [1, -1, 0], [-1, 0, 1], [1, 1, -1]]))
    yield Case(F.multi_margin_loss, torch.eye(3), tensor([0, 1, 0]))
    yield Case(F.multi_margin_loss, x[0], labels[0], p=2, margin=3)
    yield Case(F.multilabel_margin_loss, tensor([1.0, 0, 0.5]), tensor([0, -1, 2]), reduction="none")
    yield Case(F.multilabel_soft_margin_loss, x * 30, torch.rand(4, 3), weight=weight)


def elementwise_losses():
    x, y = tensor([0, 1, -1, 2, 0.5, 90, -90, 0.3]), tensor([0, 0, 0, 2, -1, 1, 1, 0.1])
    shares, signs = tensor([0, 1, 0, 1, 0.5, 0.2, 1, 0.9]), tensor([1, -1, -1, 1, 1, -1, 1, -1.0])
    for function, reduction in product(
        (F.l1_loss, F.mse_loss, F.smooth_l1_loss, F.huber_loss), ("mean", "none")
    ):
        yield Case(function, x, y, reduction=reduction)
    yield Case(F.smooth_l1_loss, x, y, beta=0.0)
    yield Case(F.huber_loss, x, y, "sum", 1.5, weight=shares)
    yield Case(partial(F.binary_cross_entropy, reduction="none"), shares, target=shares.round().roll(2))
    yield Case(F.binary_cross_entropy, torch.rand(8), shares, weight=torch.rand(8))
    yield Case(F.binary_cross_entropy_with_logits, x, shares, reduction="none")
    yield Case(F.binary_cross_entropy_with_logits, x, shares, weight=torch.rand(8), pos_weight=torch.rand(8))
    yield Case(F.kl_div, x, target=shares, reduction="batchmean")
    yield Case(F.kl_div, x, y, reduction="none", log_target=True)
    yield Case(F.poisson_nll_loss, y, target=x.abs(), full=True)
    yield Case(F.poisson_nll_loss, shares, x.abs(), log_input=False, eps=0.1)
    yield Case(F.gaussian_nll_loss, y, signs, shares, full=True, eps=0.3)
    yield Case(F.gaussian_nll_loss, randn(2, 3), randn(2, 3), torch.rand(2), reduction="none")
    yield Case(F.gaussian_nll_loss, x, y, 2.0, reduction="sum")
    yield Case(F.soft_margin_loss, x.clamp(-30, 30), target=signs)
    yield Case(F.hinge_embedding_loss, x, target=signs)
    yield Case(F.margin_ranking_loss, x, y, signs, margin=1.0)


def distances():
    x, y, z = randn(3, 4, 3)
    x[0], y[1] = 0, x[1]
    for order in (1, 2, 3, inf):
        yield Case(F.pairwise_distance, x, y, order, 0.0)
    yield Case(F.cosine_similarity, x, y, eps=0.1)
    yield Case(F.cosine_similarity, x / 10, y[:, :1], 0, 0.5)
    yield Case(F.cosine_embedding_loss, z, y, tensor([1, -1, -1, 1]), -0.2)
    yield Case(nn.TripletMarginLoss(2.0, 1, swap=True, reduction="none"), x, y, z)
    yield Case(nn.TripletMarginWithDistanceLoss(distance_function=nn.CosineSimilarity()), z, y, z.flip(0))


def ctc():
    logs, targets = randn(6, 4, 4).log_softmax(2), tensor([[1, 1, 2], [3, 9, 9], [2, 1, 2], [0, 0, 0]])
    yield Case(F.ctc_loss, logs, targets, tensor([6, 4, 3, 2]), tensor([3, 1, 3, 0]))
    yield Case(F.ctc_loss, logs, tensor([0, 0, 2, 1, 2, 0]), [6, 5, 6, 1], [2, 1, 1, 2], 3, "none", True)
    yield Case(F.ctc_loss, logs[:, 0], targets[0, :2], tensor(5), tensor(2), reduction="sum")


TABLES = (
    activations,
    linear_layers,
    rearrangements,
    max_pools,
    average_pools,
    norms,
    embeddings,
    dropouts,
    recurrent_layers,
    attention,
    transformers,
    interpolations,
    grids,
    class_losses,
    elementwise_losses,
    distances,
    ctc,
)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("table", TABLES)
def test_values_and_gradients_are_eager_pytorchs(table):
    assert_all_alike(table())


def test_half_modules_give_halves():
    x, ids = randn(2, 4, 6).half(), tensor([[1, 2, 1], [0, 1, 3]])
    layers = (
        *(nn.SiLU(), nn.Softplus(), nn.LogSoftmax(1), nn.Conv1d(4, 2, 3), nn.AdaptiveAvgPool1d(4)),
        *(nn.BatchNorm1d(4), nn.GroupNorm(2, 4), nn.RMSNorm(6), nn.GRU(6, 2), nn.Upsample(9, mode="linear")),
    )
    allowed = torch.ones(4, 4).tril(-1).bool()
    cases = [Case(layer.half(), x) for layer in layers]
    cases += [Case(nn.BatchNorm1d(4), x), Case(nn.LayerNorm(6), x)]  # whose weights are float
    cases += [
        Case(F.scaled_dot_product_attention, x, x, x, allowed),
        Case(F.scaled_dot_product_attention, x, x, x, attn_mask=torch.where(allowed, 0, -inf).half()),
        Case(F.cross_entropy, x[0], tensor([5, 0, -100, 1])),
        Case(F.binary_cross_entropy, x.sigmoid(), target=x.round().sigmoid()),
        Case(nn.EmbeddingBag(4, 3).half(), ids),
        Case(nn.Embedding(4, 3, 0, scale_grad_by_freq=True).half(), ids),
    ]
    assert_all_alike(cases, tolerance=2e-2)


@pytest.mark.parametrize("hidden", [None, -inf, torch.finfo().min])
def test_masks_hold_in_half_precision(hidden):
    x, allowed = randn(2, 4, 8), torch.ones(4, 4).tril(-1).bool()
    module = Function(lambda m, x, mask: F.scaled_dot_product_attention(x, x, x, mask))
    inputs = x, allowed if hidden is None else torch.where(allowed, 0, hidden)
    compiled = ipusim.compile(module, inputs=inputs, target=SMALL_CHIP, precision="half")
    y = compiled.run(dict(zip(compiled.inputs, inputs, strict=True)))["output"]
    np.testing.assert_allclose(y, module(*inputs), atol=1e-2)


def test_a_saturated_sigmoid_trains_in_half_precision():
    logits = nn.Parameter(tensor([200.0, 200, -200, -200, 0.5]))
    module = Function(lambda m, y: F.binary_cross_entropy(m.logits.sigmoid(), y), logits=logits)
    inputs, optimizer = (tensor([1.0, 0, 1, 0, 1]),), ipusim.optim.SGD(lr=1.0)
    options = {"target": SMALL_CHIP, "precision": "half", "loss": "output", "optimizer": optimizer}
    trainer = ipusim.compile(module, inputs=inputs, **options)
    loss = trainer.run(dict(zip(trainer.inputs, inputs, strict=True)))["loss"]
    (expected := module(*inputs)).backward()
    assert loss == pytest.approx(expected.item(), rel=1e-2)
    np.testing.assert_allclose(trainer.weights()["logits"], logits.detach() - logits.grad, atol=1e-2)


def test_layers_reach_the_ipus_routines_whole():
    def forward(m, x, labels):
        x = m.rms(m.layer(m.group(m.batch(m.conv(m.embedding(labels) + x)))))
        x = m.rnn(m.lstm(F.gelu(F.avg_pool1d(F.max_pool1d(x, 2), 2)))[0])[0]
        return F.cross_entropy(F.dropout(F.scaled_dot_product_attention(x, x, x)), labels[:, :2])

    module = Function(
        forward,
        embedding=nn.Embedding(4, 8, 0),
        conv=nn.Conv1d(4, 4, 1),
        batch=nn.BatchNorm1d(4),
        group=nn.GroupNorm(2, 4),
        layer=nn.LayerNorm(8),
        rms=nn.RMSNorm(8),
        lstm=nn.LSTM(2, 3, proj_size=2),
        rnn=nn.RNN(2, 2),
    )
    inputs = randn(2, 4, 8), torch.ones(2, 4).long()
    graph = ipusim.compile(module, inputs=inputs, target=SMALL_CHIP).graph
    kinds = [node.op.type for node in graph]
    norms = (f"{kind}Normalization" for kind in ("Batch", "Group", "Layer", "RMS"))
    assert {"Gather", "Conv", "MaxPool", "AveragePool", "Softmax", "Nll", *norms} <= set(kinds)
    assert kinds.count("Scan") == 2


def test_random_layers_have_pytorchs_distributions():
    def forward(m, x):
        values = torch.eye(32).expand(8, 32, 32)
        return {
            "dropout": F.dropout(x, 0.3),
            "in place": F.dropout(x * 1, 0.3, inplace=True),
            "channels": F.dropout2d(x, 0.3),
            "volumes": F.dropout3d(x.unsqueeze(2), 0.3).squeeze(2),
            "alpha": F.alpha_dropout(x, 0.3, training=True),
            "alpha channels": F.feature_alpha_dropout(x, 0.3, training=True),
            "rrelu": F.rrelu(-x, 0.2, 0.9, training=True),
            "rrelu in place": F.rrelu(-x, 0.2, 0.9, training=True, inplace=True),
            "attention": F.scaled_dot_product_attention(values * 0, values, values * 32, dropout_p=0.3),
            "rnn": m.rnn(x.reshape(2, -1, 1))[0],
            "gumbel": F.gumbel_softmax(x * tensor([0.0, 1]), 0.5)[..., 0],
        }

    module, x = (
        Function(forward, rnn=nn.RNN(1, 1, 2, "relu", bias=False, dropout=0.3)),
        torch.ones(64, 64, 2, 2),
    )
    for name, weight in module.rnn.named_parameters():
        nn.init.constant_(weight, "ih" in name)
    compiled = ipusim.compile(module, inputs=(x,), target=SMALL_CHIP)
    first, second = (compiled.run(dict.fromkeys(compiled.inputs, x)) for _ in range(2))
    for name, theirs in module(x).items():
        ours, theirs = first[name], theirs.detach().numpy()
        assert not np.array_equal(ours, second[name]), name
        for statistic in (np.mean, np.std, np.min, np.max, lambda y: y.reshape(-1, 4).std(1).mean()):
            assert statistic(ours) == pytest.approx(statistic(theirs), abs=0.06), name


def test_max_norm_shrinks_the_rows_that_are_read():
    assert_runs_alike(nn.Embedding(5, 3, max_norm=0.9, norm_type=1), (tensor([[1, 3], [1, 0]]),), runs=2)


def test_running_statistics_accumulate():
    norms = nn.Sequential(nn.BatchNorm1d(3, momentum=None), nn.InstanceNorm1d(3, track_running_stats=True))
    module = Function(
        lambda m, x: m.norms(m.conv(x))[:, :, 0].exp().mean(), conv=nn.Conv1d(3, 3, 1), norms=norms
    )
    assert_trains_alike(module, (randn(2, 3, 4),))


def test_an_exported_instance_norm_has_lost_its_statistics():
    program = torch.export.export(nn.InstanceNorm1d(3, track_running_stats=True), (randn(2, 3, 4),))
    with pytest.raises(ipusim.Error, match="loses the update of the running statistics"):
        ipusim.compile(program, target=SMALL_CHIP)


REFUSALS = {
    "scale_grad_by_freq": (nn.EmbeddingBag(4, 2, scale_grad_by_freq=True), tensor([[1, 1]])),
    "interpolating uint8": (nn.Upsample(3, mode="bilinear"), torch.ones(1, 1, 2, 2).byte()),
    "pack_padded_sequence": (Function(lambda m, x: nn.utils.rnn.pack_padded_sequence(x, [2])), randn(2, 1)),
}


@pytest.mark.parametrize("cause", REFUSALS)
def test_refusals_name_their_cause(cause):
    module, x = REFUSALS[cause]
    with pytest.raises(ipusim.Error, match=f"{cause} is not supported"):
        ipusim.compile(module, inputs=(x,), target=SMALL_CHIP)
