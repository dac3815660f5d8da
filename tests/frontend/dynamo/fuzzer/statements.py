"""What the statements of a random program look like, as templates of their source.

`{a}` is a float tensor, `{b}` and `{c}` are ones that broadcast to it, and `{d}` and `{e}` are dims of it. `{i}` is a
small index, `{k}` a small whole number and `{p}` a chance. A statement that eager refuses is drawn again.
"""

VIEWS = [
    "{a}[{i}:]",
    "{a}[..., {i}::2]",
    "{a}[{i}]",
    "{a}[..., -1]",
    "{a}[:, 1:-1]",
    "{a}[{a}.shape[0] // 2 :]",
    "{a}.narrow({d}, 1, {a}.shape[{d}] - 1)",
    "{a}.transpose({d}, {e})",
    "{a}.unsqueeze({d})",
    "{a}.view({a}.shape[::-1])",
    "{a}.reshape(-1)",
    "{a}.flatten(-2)",
    "{a}.transpose({d}, {e}).contiguous()",
    "{a}.contiguous()",
    "{a}.expand(2, *{a}.shape)",
    "{a}.diagonal({i})",
    "{a}.unfold({d}, 2, {i} + 1)",
    "{a}.chunk(2, {d})[-1]",
    "{a}.detach()",
    "{a}.as_strided((2, 2), (2, 1))",
    "{a}.as_strided((3,), (2,), {i})",
    "F.dropout({a}, {p}, training=False)",
]

SMOOTH = [
    "{a} + {b}",
    "{a} - {b} * {k}",
    "{a} * {b}",
    "{a} * {a} + 0.3",
    "{a} * {b} + {c}",
    "{a} / ({b}.square() + 1)",
    "{a}.clone()",
    "{a}.tanh()",
    "{a}.sigmoid()",
    "{a}.sin()",
    "{a}.atan()",
    "{a}.erf()",
    "({a}.square() + 1).log()",
    "({a}.square() + 1).rsqrt()",
    "F.gelu({a})",
    "F.silu({a})",
    "{a}.sum({d})",
    "{a}.sum({d}, keepdim=True)",
    "{a}.mean({d}, keepdim=True)",
    "{a}.cumsum({d})",
    "{a}.flip({d})",
    "{a}.roll({k}, {d})",
    "torch.cat([{a}, {a} * {b}], {d})",
    "F.pad({a}, (1, {i}))",
    "({a}[:, None] - {a}[None].flip(-1)).square().sum(-1)",
    "{a} @ {b}.transpose(-1, -2)",
]

ROWS = [
    "{a}.softmax({d})",
    "{a}.log_softmax(-1)",
    "F.layer_norm({a}, {a}.shape[-1:], eps=0.1)",
    "{a} * ({a}.square().mean(-1, keepdim=True) + 0.1).rsqrt()",
    "{a} - {a}.mean(-1, keepdim=True)",
]
"""Each reduces a row and stores all of it, which is when a large kernel prefetches."""

_RANGE = "torch.arange({a}.shape[{dim}], device={a}.device)"
_FIRST, _ALONG, _LAST = (_RANGE.replace("{dim}", dim) for dim in ("0", "{d}", "-1"))

LOOKUPS = [
    "{a}[" + _FIRST + "]",
    "{a}[" + _FIRST + " - {a}.shape[0]] + {b}",
    "F.embedding(" + _FIRST + ", {a})",
    "{b} + F.embedding(" + _FIRST + " // 2, {a})",
    "{a}.index_select({d}, " + _ALONG + ".flip(0))",
    "{a}.index_select({d}, " + _ALONG + " * 3 % {a}.shape[{d}])",
]

INDEXING = [
    *LOOKUPS,
    "{a}[" + _FIRST + ", " + _FIRST + " % {a}.shape[1]]",
    "{a}.index_add({d}, " + _ALONG + " // 2, {a} * {b})",
    "torch.where(" + _LAST + " > {i}, {a}, {b})",
    "{a} * (" + _LAST + " % 3)",
]

HEAD_DIM = ", (0, 8))[..., :8]"
"""Ends the text that makes a query, a key or a value. It gives them a head dim that has a kernel."""
_Q, _K, _V = (f"F.pad({x}{HEAD_DIM}" for x in ("{a}", "{b}.expand_as({a}).sin()", "{c}.expand_as({a})"))
_SDPA = "F.scaled_dot_product_attention"
_SCORES = f"{_Q} @ {_K}.mT"
_KEYS = _RANGE.replace("{dim}", "-2")
_BEHIND = f"({_KEYS}[:, None] - {_KEYS})"
_BIAS = "{a}.mean(-1).unsqueeze(-2)"
_HIDDEN = "-torch.inf"

ATTENTION = [
    f"{_SDPA}({_Q}, {_K}, {_V})",
    f"{_SDPA}({_Q}, {_K}[..., {{i}}:, :], {_V}[..., {{i}}:, :], is_causal=True, scale={{k}} / 8)",
    f"{_SDPA}({_Q}[None], {_K}[None], {_V}[None], {_BEHIND} % 3 > {{i}}).transpose(-2, -3).contiguous()",
    f"{_SDPA}({_Q}, {_K}, {_V}, {_BIAS}.masked_fill({_BEHIND} < 0, {_HIDDEN}))",
    f"{_SDPA}(torch.stack([{_Q}, {_V}], -3), {_K}.unsqueeze(-3), {_V}.unsqueeze(-3), enable_gqa=True)",
    f"({_SCORES} / 4).softmax(-1) @ {_V}",
    f"({_SCORES} * {{k}} / 8 + {_BIAS}).float().softmax(-1).to({{a}}.dtype) @ {_V}",
    f"(({_SCORES} / 4).tanh() * {{k}}).masked_fill({_BEHIND}.abs() > {{i}}, {_HIDDEN}).softmax(-1) @ {_V}",
    f"(torch.einsum('...qd,...kd->...qk', {_Q}, {_K}).div_(4) - {_BEHIND} % 4).softmax(-1).matmul({_V})",
    f"torch.cat([{_SCORES} / 4, {{a}}[..., :1]], -1).softmax(-1)[..., :-1] @ {_V}",
]

KINKS = [
    "{a}.amax({d})",
    "{a}.amin({d}, keepdim=True)",
    "{a}.tanh().amax({d})",
    "({a} * {b} + 0.3).amax({d}, keepdim=True) + {a}.atan().sum({d}, keepdim=True)",
    "({a}[:, None] - {b}[None] * 0.7).square().sum(-1).amin(1)",
    "{a}.max()",
    "{a}.max({d}).values",
    "{a} - {a}.amax({d}, keepdim=True)",
    "torch.maximum({a}, {b})",
    "{a}.clamp(-1, 2)",
    "{a}.relu()",
    "{a}.abs()",
]
"""Their values are continuous, but their gradients jump at a tie."""

JUMPS = [
    "{a}.argmax({d})",
    "{a}.sigmoid().argmin({d})",
    "({a}.sigmoid() > 0.6).any({d})",
    "({a} > {b}).sum({d})",
    "{a} * ({a} == {a}.amax({d}, keepdim=True))",
    "torch.where({a} > {b}, {a}, {c})",
    "{a}.masked_fill({b} <= 0, {k})",
    "({a} + {b}).gather({d}, {a}.argmax({d}, keepdim=True))",
]
"""Their values jump at a tie."""

IDENTITIES = [
    "({a} == {a}.amax({d}, keepdim=True)).any({d})",
    "({a} >= {a}.amin({d}, keepdim=True)).all({d})",
    "({a} - {a}.max() == 0).any()",
    "{a}.gather({d}, {a}.argmax({d}, keepdim=True)) == {a}.amax({d}, keepdim=True)",
]
"""True in every element, however near a tie is, as long as a value has one set of bits."""

WRITES = [
    "{a}.add_({b})",
    "{a}.mul_({k})",
    "{a}.copy_({b})",
    "{a}.tanh_()",
    "{a}.zero_()",
    "{a}.cumsum_({d})",
    "{a}.masked_fill_(" + _LAST + " > {i}, {k})",
    "{a}[{i}] = {k}",
    "{a}[..., {i}:] *= 2",
    "{a}[..., ::2] = {a}[..., ::2].flip(0) + 1",
    "{a}.select({d}, -1).sub_({k})",
    "{a}[" + _FIRST + "[1:]] = {a}[:-1] * 2",
    "{a}.index_add_({d}, " + _ALONG + " // 2, {a} * 2)",
    "{a}.index_copy_({d}, " + _ALONG + "[-1:], {a}.sum({d}, keepdim=True))",
    "torch.mul({b}.expand_as({a}), {k}, out={a})",
]

DRAWS = {
    "F.dropout({a}, {p})": "{a} * draw(F.dropout(torch.ones_like({a}), {p}))",
    "F.dropout({a}.sin(), {p}).sin()": "({a}.sin() * draw(F.dropout(torch.ones_like({a}), {p}))).sin()",
    "{a} * torch.rand_like({a})": "{a} * draw(torch.rand_like({a}))",
    "{a} * ({b} + torch.randn_like({b}))": "{a} * ({b} + draw(torch.randn_like({b})))",
    "{a} * torch.full_like({a}, {p}).bernoulli()": "{a} * draw(torch.full_like({a}, {p}).bernoulli())",
    "{a} * torch.empty_like({a}).uniform_(1, 2)": "{a} * draw(torch.empty_like({a}).uniform_(1, 2))",
    "{a} * torch.randint_like({a}, 4)": "{a} * draw(torch.randint_like({a}, 4))",
}
"""Each with a form in which the random numbers pass through `draw`, which can record or replace them."""
