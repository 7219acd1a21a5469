"""Norms as people write them, and look-alikes. Each is the body of a `forward`."""

import torch
import torch.nn.functional as F
from torch import nn

WIDTH = 8
#: Every axis is as long as the weight, so that a mistaken axis gives wrong values and no error.
SHAPE = (WIDTH,) * 3


class Written(nn.Module):
    def __init__(self):
        super().__init__()
        self.w, self.b = (nn.Parameter(torch.rand(WIDTH) + 0.5) for _ in range(2))
        self.register_buffer("center", torch.randn(WIDTH, 1))
        self.register_buffer("spread", torch.rand(WIDTH, 1) + 0.5)
        self.project = nn.Linear(WIDTH, 2 * WIDTH)
        self.eps = 0.1


def module_of(forward):
    return type("Written", (Written,), {"forward": forward})()


def rms(x, eps=0.1, dim=-1):
    return x * torch.rsqrt(x.pow(2).mean(dim, keepdim=True) + eps)


def squares(x):
    return x.square().mean(-1, keepdim=True)


def centred(x, dim=-1):
    return x - x.mean(dim, keepdim=True)


def over_channels(m, x):
    u = x.mean(1, keepdim=True)
    s = (x - u).pow(2).mean(1, keepdim=True)
    return m.w[:, None] * ((x - u) / torch.sqrt(s + m.eps)) + m.b[:, None]


def from_a_pair(m, x):
    variance, mean = torch.var_mean(x, dim=-1, correction=0, keepdim=True)
    return (x - mean) * (variance + m.eps) ** -0.5 * m.w + m.b


def from_moments(m, x):
    wide = x.float()
    mean = wide.mean(-1, keepdim=True)
    return ((wide - mean) * (squares(wide) - mean * mean + m.eps).rsqrt()).to(x.dtype)


def in_place(m, x):
    y = x * (x * x).mean(-1, keepdim=True).add_(m.eps).rsqrt_()
    y += m.b
    return y


def folded(m, x):
    scale = m.w.reshape(1, -1, 1) * (m.spread + m.eps).rsqrt()
    return x * scale + (m.b.reshape(1, -1, 1) - m.center * scale)


def frozen(m, x):
    scale = (m.spread + m.eps).rsqrt()
    return x * scale + (m.spread - m.center * scale)


def modulated(m, x):
    scale, shift = m.project(x.mean(1))[:, None].chunk(2, -1)
    return rms(x.float()).to(x.dtype) * m.w * (1 + scale) + shift


def with_its_statistic(m, x):
    rstd = torch.rsqrt(squares(x) + m.eps)
    return x * rstd * m.w + rstd


def grouped(m, x):
    return m.w * rms(x.float().unflatten(-1, (2, -1))).flatten(-2).to(x.dtype)


def gated_first(m, x):
    product = x.float() * F.silu(x.transpose(1, 2).float())
    groups = rms(product.reshape(*x.shape[:-1], 2, 4))
    return m.w * groups.reshape(x.shape).to(x.dtype)


def modulated_groups(m, x):
    scale, shift = m.project(x.mean(2))[..., None].chunk(2, 1)
    return F.silu(F.group_norm(x, 2, m.w, m.b) * (1 + scale) + shift)


#: With the start of the formula that `report` gives in float32.
NORMS = {
    "rounded before the weight": (lambda m, x: m.w * rms(x.float()).to(x.dtype), "rms_norm"),
    "rounded after it": (lambda m, x: (m.w * rms(x.float())).type_as(x), "rms_norm"),
    "one plus the weight": (
        lambda m, x: (rms(x.float()) * (1 + m.w.float())).type_as(x),
        "rms_norm (zero_centered)",
    ),
    "divided": (lambda m, x: x / torch.sqrt(squares(x) + m.eps) * m.w + m.b, "rms_norm"),
    "weight first": (lambda m, x: m.w * x * (m.eps + squares(x)).rsqrt(), "rms_norm"),
    "weight on the root": (lambda m, x: x * (m.w / (squares(x) + m.eps).sqrt()), "rms_norm"),
    "reciprocal": (lambda m, x: 1 / (squares(x) + m.eps).pow(0.5) * x, "rms_norm"),
    "sum": (lambda m, x: x * ((x**2).sum(-1)[..., None] / WIDTH + m.eps) ** -0.5, "rms_norm"),
    "from a length": (lambda m, x: x / x.norm(dim=-1, keepdim=True) * m.w, "l2_norm"),
    "clamped length": (lambda m, x: x / x.norm(2, -1, True).clamp(min=3) * m.w, "l2_norm"),
    "normalize": (
        lambda m, x: F.normalize(x.float(), dim=1, eps=3).to(x.dtype) * 2 * m.w[:, None] + 0.0,
        "l2_norm (over axis 1)",
    ),
    "normalize, axis 0": (lambda m, x: F.normalize(x, dim=0, eps=3), "l2_norm (over axis 0)"),
    "gate first": (gated_first, "rms_norm (gate, gate_first, group_size=4)"),
    "gate last": (
        lambda m, x: (m.w * rms(x.float()).to(x.dtype) * x.sub(1).float().sigmoid()).to(x.dtype),
        "rms_norm (gate)",
    ),
    "weight for each head": (
        lambda m, x: rms(centred(x)) * m.project.weight[:WIDTH],
        "layer_norm (group_size=8)",
    ),
    "weight for each group": (
        lambda m, x: (rms(x.unflatten(-1, (2, 4))) * m.w.view(2, 4)).flatten(-2) + m.b,
        "rms_norm (group_size=4)",
    ),
    "gelu": (lambda m, x: F.gelu(over_channels(m, x)), "layer_norm (over axis 1, activation=gelu)"),
    "tanh gelu": (lambda m, x: F.gelu(rms(x), approximate="tanh"), "rms_norm\n"),
    "modulated groups": (modulated_groups, "group_norm (scale, shift, activation=silu)"),
    "L2, eps under the root": (
        lambda m, x: x * torch.rsqrt((x * x).sum(dim=-1, keepdim=True) + m.eps),
        "l2_norm (eps_under_root)",
    ),
    "two axes": (lambda m, x: rms(x, dim=(-2, -1)) * m.w, "rms_norm"),
    "axis 0": (lambda m, x: rms(x, dim=0) * m.w, "rms_norm (over axis 0)"),
    "axis 1": (lambda m, x: rms(x, dim=1) * m.w.view(-1, 1), "rms_norm (over axis 1)"),
    "axis 1, weight on 2": (lambda m, x: rms(x, dim=1) * m.w, "rms_norm (over axis 1)"),
    "bias before the weight": (lambda m, x: (rms(x) + m.b) * m.w, "rms_norm"),
    "scaled": (lambda m, x: rms(x) * 3 * m.w * -0.5 + m.b, "rms_norm"),
    "scaled after the bias": (lambda m, x: (rms(x) * (1 + m.w) + m.b) * 3, "rms_norm"),
    "in place": (in_place, "rms_norm"),
    "modulated": (modulated, "rms_norm (scale, shift)"),
    "with its statistic": (with_its_statistic, "rms_norm"),
    "grouped": (grouped, "rms_norm (group_size=4)"),
    "centred": (lambda m, x: rms(centred(x.float())).to(x.dtype) * m.w + m.b, "layer_norm"),
    "var": (
        lambda m, x: centred(x) / (x.var(-1, unbiased=False, keepdim=True) + m.eps).sqrt() * m.w,
        "layer_norm",
    ),
    "unbiased var": (
        lambda m, x: m.w * centred(x) / (x.var(-1, keepdim=True) + m.eps).sqrt() + m.b,
        "layer_norm",
    ),
    "var_mean": (from_a_pair, "layer_norm"),
    "moments": (from_moments, "layer_norm"),
    "over channels": (over_channels, "layer_norm (over axis 1)"),
    "centred on another axis": (lambda m, x: rms(centred(x, 1)), "rms_norm"),
    "centred by the wrong means": (lambda m, x: rms(x - x.mean(-1)), "rms_norm"),
    "float32 function": (
        lambda m, x: F.layer_norm(x.float(), (WIDTH,), m.w.float(), m.b.float()).to(x.dtype),
        "layer_norm",
    ),
    "transposed function": (
        lambda m, x: F.layer_norm(x.transpose(1, 2), [WIDTH], m.w + 1).transpose(1, 2),
        "layer_norm",
    ),
    "function and activation": (
        lambda m, x: F.silu(F.group_norm(x, 2, m.w, m.b), inplace=True),
        "group_norm (activation=silu)",
    ),
    "frozen, folded": (folded, "batch_norm"),
    "frozen, learning nothing": (frozen, "batch_norm"),
    "frozen": (
        lambda m, x: (x - m.center) / (m.spread + m.eps).sqrt() * m.w[:, None] + m.b[:, None],
        "batch_norm",
    ),
}


def changed_meanwhile(m, x):
    y = x.clone()
    rstd = (squares(y.detach()) + m.eps).rsqrt()
    return y.mul_(2) * rstd


def without_gradient(m, x):
    with torch.no_grad():
        rstd = (squares(x) + m.eps).rsqrt()
    return x * rstd


def folded_wrongly(m, x):
    scale = (m.spread + m.eps).rsqrt()
    return x * scale + (m.spread - m.center / scale)


NO_FORMULA = "none of normkit's formulas"
#: With a part of the reason that `report` gives.
LOOK_ALIKES = {
    "eps outside": (lambda m, x: x / (squares(x).sqrt() + m.eps), "eps is outside the root"),
    "eps on std": (lambda m, x: centred(x) / (x.std(-1, keepdim=True) + 1), "eps is outside"),
    "clamped variance": (lambda m, x: x * squares(x).clamp(max=1).rsqrt(), "it clamps"),
    "floored variance": (lambda m, x: x * squares(x).clamp(min=1).rsqrt(), "it clamps"),
    "normalize by the 1-norm": (lambda m, x: F.normalize(x, 1), NO_FORMULA),
    "clamped output": (lambda m, x: rms(x).clamp(-1, 1), "it clamps"),
    "negative eps": (lambda m, x: rms(x, -1e-3), NO_FORMULA),
    "uncentred values": (lambda m, x: x * x.var(-1, keepdim=True).rsqrt(), "values are not"),
    "uncentred statistic": (lambda m, x: centred(x) * squares(x).rsqrt(), NO_FORMULA),
    "other values": (lambda m, x: (x + 1) * squares(x).rsqrt(), NO_FORMULA),
    "other power": (lambda m, x: x * (squares(x) + m.eps) ** -0.25, NO_FORMULA),
    "fourth powers": (lambda m, x: x * x.pow(4).mean(-1, keepdim=True).rsqrt(), NO_FORMULA),
    "1-norm": (lambda m, x: x / x.norm(1, -1, keepdim=True), NO_FORMULA),
    "wrong rows": (lambda m, x: x * x.square().mean(-1).rsqrt(), NO_FORMULA),
    "wrong axis": (lambda m, x: x * x.square().mean(-1)[:, None].rsqrt(), NO_FORMULA),
    "alpha": (lambda m, x: x * squares(x).add(m.eps, alpha=3).rsqrt(), NO_FORMULA),
    "floor division": (lambda m, x: x.div(squares(x).sqrt(), rounding_mode="floor"), NO_FORMULA),
    "coarse statistic": (lambda m, x: x.float() * squares(x.float()).half().rsqrt(), NO_FORMULA),
    "detached": (lambda m, x: x * squares(x).detach().rsqrt(), NO_FORMULA),
    "changed meanwhile": (changed_meanwhile, NO_FORMULA),
    "folded wrongly": (folded_wrongly, NO_FORMULA),
    "without gradient": (without_gradient, "it calls no_grad"),
    "branch on values": (lambda m, x: rms(x) if x.sum() > 0 else x, "a tensor's values"),
    "random": (lambda m, x: rms(F.dropout(x)), "it calls dropout"),
}
