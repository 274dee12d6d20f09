"""The steps of random programs. Each makes one tensor from `x`.

d, at, along   an axis of x; the slices before it; the shape of a vector that runs along it
y, wide        tensors shaped like x; `wide` may have another dtype
row, weight    operands that are constant along d, and that vary only along d
flags          a mask along d
table, zeros   tensors that differ from x along d; `base` is either
to, spread     indices into those, one for each place along d, and one for each element of x
src, dst       two indices into x along d, as of the edges of a graph
values, edge   a slice of x's shape, and a number, for each edge
offsets        where each bag of edges starts
memory         an input shaped like x that needs no gradient, and that nothing else names
number         a Python number that changes at every call
scan           the name of a scan
attention      one of each of the parts in `ATTENTION_PARTS`
"""

VIEWS = [
    "{x}.flip({d})",
    "{x}.transpose(0, {d})",
    "{x}.transpose(-1, {d}).contiguous()",
    "{x}.flatten()",
    "{x}.flatten().flip(0).view({x}.shape)",
    "{x}[{at}1:]",
    "{x}[{at}:-1]",
    "{x}[{at}::2]",
    "{x}.select({d}, -1)",
    "{x}.unflatten({d}, (2, -1))",
    "{row}.expand_as({x})",
    "torch.cat([{x}, {y}], {d})",
    "F.pad({x}, (1, 2))",
    "{x}.roll(1, {d})",
    "{x}.chunk(2, {d})[-1]",
    "{x}.unfold({d}, 2, 1)[..., 1]",
    # Under dynamic shapes these sizes follow from others, and may be 0 or 1.
    "{x}[{at}::8]",
    "{x}[{at}2:]",
    "{x}[{at}: {x}.size({d}) // 4]",
]
POINTWISE = [
    "{x} + {y}",
    "{x} + {row}",
    "{x} + {weight}",
    "{x} + {wide}",
    "torch.add({x}, {y}, alpha=2)",
    _alpha := "torch.add({x}, {y}, alpha={number})",
    _named_alpha := "torch.add(x1={x}, x2={y}, alpha={number})",
    _named_other := "torch.sub({x}, x2={y}, alpha={number})",
    "{x} * {weight} + 1",
    _clamp := "{x} * {y}.clamp(-1, 1)",
    "{x} + torch.arange({x}.size({d}), device={x}.device).view({along}) % 3",
    "{x} + {x}.sum({d}, keepdim=True)",
    "{x}.sum({d})",
    _where := "torch.where({x} > {y}, {x}, {y} + 1)",
    _relu := "{x}.relu()",
    _amax := "{x} - {x}.amax({d}, keepdim=True)",
    _softmax := "{x}.softmax({d})",
]
GATHERS = [
    "{x}.index_select({d}, {src})",
    "{x}[{at}{src} - {x}.size({d})]",
    "{table}.gather({d}, {spread}) + {x}",
    "({x}[{at}{src}] * {x}[{at}{dst}]).sum(-1)",
    "({x}[{at}{src}] * {values}).sum(-1, keepdim=True)",
    "{x}[{at}{src}] + {y}[{at}{dst}]",
    "F.embedding({src}, {x}.movedim({d}, 0).flatten(1), 0 if {switch} else None)",
    "F.embedding_bag({src}, {x}.movedim({d}, 0).flatten(1), {offsets}, mode='sum', "
    "per_sample_weights={edge} if {switch} else None, padding_idx=0 if {other_switch} else None)",
    "F.embedding_bag({src}, {x}.movedim({d}, 0).flatten(1), F.pad({offsets}, (0, 1), "
    "value={src}.size(0)), mode='sum', include_last_offset=True)",
    "F.embedding_bag(torch.stack([{src}, {dst}], 1), {x}.movedim({d}, 0).flatten(1), mode='sum')",
    _bag_mean := "F.embedding_bag({src}, {x}.movedim({d}, 0).flatten(1), {offsets}, mode='mean', "
    "padding_idx=0 if {switch} else None)",
    _bag_max := "F.embedding_bag({src}, {x}.movedim({d}, 0).flatten(1), {offsets}, mode='max')",
]
# Scatters under other names. Stock's forwards do not treat NaNs and infinities as eager's do.
_IMAGE = "{x}.nan_to_num(0, 0, 0).flatten(1)"
HIDDEN = [
    f"F.grid_sample({_IMAGE}[None, None].mT, torch.stack([{{edge}}, {{edge}}.flip(0) / 2], -1)"
    ".nan_to_num(0, 0, 0)[None, None] / 2, 'bilinear', "
    "'zeros' if {switch} else 'reflection', {other_switch})[0, 0]",
    f"F.interpolate({_IMAGE}[None], scale_factor=2 if {{switch}} else 0.5, "
    "mode='linear' if {other_switch} else 'nearest')[0]",
    f"F.interpolate({_IMAGE}[None, None], (3, 5), mode='area' if {{switch}} else 'bilinear', "
    "antialias=not {switch})[0, 0]",
    "torch.segment_reduce({values}.movedim({d}, 0), 'sum' if {switch} else 'mean', "
    "offsets={offsets}, initial=1)",
    "torch.segment_reduce({values}.movedim({d}, 0), {reduce}, lengths=F.pad({offsets}, (0, 1), "
    "value={src}.size(0)).diff(), unsafe={switch}, initial=0)",
    "torch.histc({x}.detach().nan_to_num(0, 0, 0).float(), 5, -2, 3 if {switch} else -2)"
    ".to({x}.dtype)",
    "{to}.bincount({edge}.detach().float()[:1].expand_as({to}) if {switch} else None, 3)[:3]"
    ".to({x}.dtype)",
]
SCATTERS = [
    "{base}.index_add({d}, {to}, {x})",
    "{base}.index_add({d}, {to}, {x} * {weight}, alpha=2)",
    "{base}.scatter_add({d}, {spread}, {x})",
    "{base}.scatter_add({d}, {spread}, torch.ones_like({x}))",
    "{base}.movedim({d}, 0).index_put(({to} - 1,), {x}.movedim({d}, 0), True)",
    "{x}.index_put(({src} % {x}.size(0), {dst} % {x}.size(1)), {x}[0, 0], True)",
    "{x}.clone().index_add_({d}, {src}, {values}).index_add_({d}, {dst}, {values})",
    "{base}.index_add({d}, {to}[{flags}], {x}[{at}{flags}])",
    "{table}.index_add({d}, {to}[:0], {x}[{at}:0])",
    _scatter_alpha := "torch.index_add({base}, dim={d}, source={x}, index={to}, alpha={number})",
    "torch.scatter_add(input={base}, axis={d}, src={x}, index={spread})",
    "{base}.movedim({d}, 0).index_put(({to},), {x}.movedim({d}, 0)[::64], accumulate=True)",
    "{base}.index_add({d}, {to}[2:], {x}[{at}2:])",
    "{table}.index_add({d}, {to}[::8], {x}[{at}::8])",
    "(r := {base}.index_add({d}, {to}, {x})).as_strided(r.shape[-1:], r.stride()[-1:]) * 2",
    # Indices that the graph shows to be sorted, and some that only look so.
    "{base}.index_add({d}, {to}.sort(descending={switch}).values, {x})",
    "{base}.movedim({d}, 0).index_put((({to} - 1).sort().values,), {x}.movedim({d}, 0), True)",
    "{y}.index_add({d}, {flags}.cumsum(0).clamp(max={x}.size({d}) - 1), {x})",
    "{y}.movedim({d}, 0).index_put(({flags}.cumsum(0) - 1,), {x}.movedim({d}, 0), True)",
    "{y}.index_add({d}, ({flags} * 3 - 1).cumsum(0).clamp(0, {x}.size({d}) - 1), {x})",
    "{y}.index_add({d}, torch.searchsorted({src}.sort().values, {to}.sort().values if {switch} "
    "else {to}).clamp(max={x}.size({d}) - 1), {x})",
    # Siblings, and scatters that must stay apart.
    "{zeros}.index_add({d}, {to}, {x}) + {zeros}.scatter_add({d}, {spread}, {y})",
    "torch.add({zeros}.index_add({d}, {to}, {x}), {base}.index_add({d}, {to}.flip(0), {y}), "
    "alpha=1 + {switch})",
    "(r := {base}.index_add({d}, {to}, {x})).index_add({d}, {to}.flip(0), -{x}) + "
    "(r if {switch} else 1)",
    "torch.cat([{zeros}.index_add({d}, {to}, {x}), {y}.index_add({d}, {to} % {x}.size({d}), {x}), "
    "{x}.new_zeros({row}.shape).index_add({d}, {to} * 0, {x} * 2)], {d})",
    "(r := {x}.index_add({d}, {dst}, {values})).index_add({d}, {src}, r[{at}{dst}])",
    _extreme := "{base}.scatter_reduce({d}, {spread}, {x}, {reduce}, include_self={switch})",
    _index_extreme := "{base}.index_reduce({d}, {to}.long(), {x}, {reduce}, include_self={switch})",
    _mean := "{base}.scatter_reduce({d}, {spread}, {x}, 'mean', include_self={switch})",
]
GRAPHS = [
    "torch.zeros_like({x}).index_add({d}, {dst}, {x}[{at}{src}])",
    "torch.zeros_like({x}).index_add({d}, {dst}, {x}[{at}{src}] * {edge}.view({along}))",
    "{y}.index_add({d}, {dst}, {x}[{at}{src}] * {weight}[{at}{dst}] * {weight}[{at}{src}])",
    "{y}.index_add({d}, {src}, {x}[{at}{dst}]) + {x}.index_add({d}, {dst}, {y}[{at}{src}])",
    "{x}.index_add({d}, {dst}, {values} * ({x}[{at}{src}] * {y}[{at}{dst}]).sum(-1, True))",
    "torch.zeros_like({x}).index_add({d}, {dst}, {x}[{at}{src}] * {values}[..., :1])",
    "torch.zeros_like({x}).index_add({d}, {dst}, torch.complex({x}, {y})[{at}{src}].imag * 2)",
    "torch.zeros_like({x}).index_add({d}, {dst}, torch.complex({x}, {y})[{at}{src}].angle() * 0)",
    # Backward scatters by the forward's index, so its ordering may be saved.
    "torch.zeros_like({x}).index_add({d}, {dst}, {x}[{at}{dst}] * {y}[{at}{src}])",
    "(i := {dst} - {switch} * 1, torch.zeros_like(a := {x}.movedim({d}, 0)).index_put((i,), "
    "a[i] * a.index_select(0, {dst}), True))[-1]",
    # These messages round in half precision, and the gradient compares them with their extreme.
    _weighted_extreme := "torch.zeros_like({x}).scatter_reduce({d}, {dst}.view({along})"
    ".expand_as({values}), {x}[{at}{src}] * {edge}.view({along}) * 0.37, {reduce}, "
    "include_self={switch})",
    _table_extreme := "({y} * 0.37).index_reduce({d}, {dst}, ({x} * 0.37)[{at}{src}], {reduce})",
    "torch.zeros_like({x}).index_add({d}, {dst}, {memory}[{at}{src}] * {values})",
    _lookup := "(m := {memory}.movedim({d}, 0).flatten(1)).new_zeros(m.shape).index_add(0, {dst}, "
    "F.embedding({src}, m) * {edge}[:, None])",
    _neighbour_mean := "torch.zeros_like({x}).index_add({d}, {dst}, {x}[{at}{src}]) / "
    "{x}.new_zeros({x}.size({d})).index_add(0, {dst}, torch.ones_like({edge}))"
    ".clamp(min=1).view({along})",
    _segment_softmax := "(e := ({x} - {zeros}.scatter_reduce({d}, {to}.long().view({along})"
    ".expand_as({x}), {x}.detach(), 'amax', include_self=False).index_select({d}, {to})).exp())"
    " / ({zeros}.index_add({d}, {to}, e) + 1e-16).index_select({d}, {to})",
    _attention := "(e := (({x}[{at}{src}] * {y}[{at}{dst}]).mean(-1, True) / 4).tanh().exp(), "
    "s := torch.zeros_like({x}[..., :1]).index_add({d}, {dst}, e), "
    "torch.zeros_like({x}).index_add({d}, {dst}, {x}[{at}{src}] * (e / s[{at}{dst}])))[-1]",
    # Sums over all entries, alone or in a scatter's pass, and scatters that share a pass.
    "({x}[{at}{src}] * {y}[{at}{dst}].sign()).sum({d}, True)",
    "{x}[{at}{src}].sum().view(1) + ({x}[{at}{src}] * {values}.sign()).sum({d}, True)",
    "{y}.index_add({d}, {dst}, (m := {x}[{at}{src}] - {y}[{at}{dst}])) + (m * 2).sum({d}, True)",
    "{y}.index_add({d}, {dst}, (m := {x}[{at}{src}] * 2)) - {x}.index_add({d}, {dst}, m + 1)",
    _two_reductions := "{y}.index_add({d}, {dst}, (m := {x}[{at}{src}])) + "
    "{y}.index_reduce({d}, {dst}, m, {reduce}, include_self={switch})",
]
ATTENTION = ["({attention})[-1].movedim(0, {d})"]
# The last few of each part only look like an edge softmax.
ATTENTION_PARTS = [
    ["v := {x}.movedim({d}, 0), a := v.clamp(-3, 3), b := {y}.movedim({d}, 0).clamp(-3, 3)"],
    [
        "s := (a[{src}] * b[{dst}]).sum(-1, True) / 8",
        "s := ((F.leaky_relu(a[{src}] + b[{dst}], 0.25) * b[0]).sum(-1) / 8).tanh().unsqueeze(-1)",
        "s := F.leaky_relu(a[..., :1][{src}] + b[..., -1:][{dst}], 0.25)",
        "s := a[{src}] * b.flatten()[0]",
        "s := a[{src}][..., :1].masked_fill({values}.movedim({d}, 0)[..., :1] > 1, -torch.inf)",
        "s := a[{src}][:, :1] * 0.5",
    ],
    ["zero := s.new_zeros(len(v), *s.shape[1:]), i := {dst}.view(-1, *[1] * (s.ndim - 1))"],
    [
        "m := zero.scatter_reduce(0, i.expand_as(s), s.detach(), 'amax', include_self=False)",
        "m := zero.scatter_reduce(0, i.expand_as(s), s, 'amax', include_self={switch})",
        "m := (zero - torch.inf).scatter_reduce(0, i.expand_as(s), s.detach(), 'amax')",
        "m := zero.index_reduce(0, {dst}, s.detach(), 'amax', include_self=False)",
        "m := zero.index_reduce(0, {dst}, s.detach() * 0.5, {reduce}, include_self=False)",
    ],
    [
        "e := (s - m[{dst}]).exp()",
        "e := (s - m.index_select(0, {dst})).exp()",
        "e := ((s - m.gather(0, i.expand_as(s))) / 2).exp()",
        "e := (-m.clamp(min=-1)[{dst}] + s).exp()",
        "e := ((s - m[{dst}]) * -0.125).exp()",
        "e := (s - m[{src}].clamp(min=0)).exp()",
    ],
    ["z := zero.index_add(0, {dst}, e)", "z := (zero + 1).scatter_add(0, i.expand_as(e), e)"],
    [
        "torch.zeros_like(v).index_add(0, {dst}, v[{src}] * (e / (z + 0.001)[{dst}]))",
        "b.index_add(0, {dst}, e * v[{src}]) / (z + 1)",
        "b.index_add(0, {dst}, (e * (z[{dst}] + 0.5).reciprocal()) * ({values}.movedim({d}, 0) > 0)"
        " * (v[{src}] + {values}.movedim({d}, 0)))",
        "b.index_add(0, {dst}, (w := v[{src}] * e / (z + b * b + 1)[{dst}]))"
        ".index_add(0, {src}, w)",
        "b.index_add(0, {dst}, v[{src}] * e) + b.index_add(0, {dst}, -e * b[{src}]) / (z + 1)",
        "b.index_add(0, {dst}, v[{src}] * e / (z + 1)[{src}])",
        "b.index_add(0, {dst}, v[{src}] * e * e + e)",
    ],
]
SCANS = [
    "{x}.cumsum({d})",
    "{x}.cumsum({d}, dtype={x}.dtype)",
    "{x}.flip({d}).cumsum({d}).flip({d})",
    "{x}.cumsum({d}) - {y}.cumsum({d})",
    "torch.cat([torch.zeros_like({x}[{at}:1]), {x}.cumsum({d})], {d})[{at}:-1]",
    "F.pad({x}, (1, 0))[..., :-1].cumsum(-1)",
    "F.pad({x}.cumsum(-1), (2, 0))",
    "torch.cat([({x}[{at}:0] + 1).cumsum({d}), {x}], {d})",
    "{x}.detach()[{at}{flags}].cumsum({d}).sum({d}, keepdim=True) + {x}",
    "ops.scan({x}, {d}, reverse={switch}, exclusive={other_switch})",
    "ops.scan({x}, {d}, reverse={switch}, exclusive={other_switch}, starts={flags})",
    "torch.cumsum(x={x}, axis={d})",
    "{x}.cumsum({d}) + {y}.transpose(0, -1).cumsum(-1 - {d}).transpose(0, -1) * {x}.sum({d}, True)",
    "(c := {x}.{scan}({d})[{at}:-1]).as_strided(c.shape, c.stride()) * 2",
    "(c := {x}.{scan}(-1)[..., :-1]).as_strided(c.shape[:1], c.stride()[:1]) * 2",
    "{x}.detach().{scan}({d})[{at}:-1].transpose(0, -1) * {y}[{at}1:].transpose(0, -1)",
    "(z := torch.complex({x}, {y}), torch.cat([torch.zeros_like(z[{at}:1]), z.cumsum({d})], {d})"
    ")[-1].real * 2",
    "ops.scan({x}.detach(), {d}, lambda a, b: a.maximum(b).minimum({row}.detach()))",
    # Scans that are summed at once along another axis, or along their own, or are read besides.
    "({x}.cumsum({d}) * {y}.sign()).sum(-1)",
    "({x}.cumsum({d}).transpose(0, -1).neg() + {weight}.transpose(0, -1)).sum(0, {switch})",
    "((c := {x}.cumsum({d})) * {row}.sign()).sum(-1, True) + c[{at}-1:, ..., :1]",
    "{x}.cumsum({d}) @ {y}.sign().select(-2, 0).unsqueeze(-1)",
    "((c := {x}.cumsum({d})) * {row}.sign()).sum(-1).sum(0) + c.select({d}, -1).sum()",
    "(({x}.unsqueeze(-1) * {weight}.unsqueeze(-1).sign().expand(*{weight}.shape, 3)).cumsum({d}) "
    "* {y}.sign().unsqueeze(-1)).sum(-1)",
    _summed_states := "(ops.linear_recurrence({y}.sigmoid(), {x}, {d}) * {row}.sign()).sum(-1)",
    _named_product := "torch.cumprod({x}.clamp(-1, 1), axis={d})",
    _product := "{x}.clamp(-1, 1).cumprod({d})",
    _count := "({x} > 0).cumsum({d})",
    _running_max := "{x}.cummax({d}).values",
    _running_place := "{y}.gather({d}, {x}.cummin({d}).indices)",
    _log_sum := "{x}.logcumsumexp({d})",
    _recurrence := "ops.linear_recurrence({y}.sigmoid(), {x}, {d}, reverse={switch})",
]
# An operand that overlapped the tensor which is updated would have no defined meaning.
UPDATES = [
    "{x}.add_({y} * 2)",
    "{x}[{at}:1].add_({row} * 2)",
    "{table}.index_add_({d}, {to}, {x} * 2)",
    "{table}.index_add_({d}, {to}[:2], {x}[{at}:2] * 2)",
    "{table}.scatter_add_({d}, {spread}, {x} * 2)",
    "{x}.index_add_({d}, {dst}, {x}[{at}{src}])",
    "{table}.view(-1).index_add_(0, {to}, {weight}.flatten() * 2)[{to}]",
    "(f := {table}.view(-1), r := f[{to}] * 2, f.index_add_(0, {to}, r), {table}.flip(0))[-1]",
    "(f := {table}.view(-1), r := f * 2, f.index_add_(0, {to}, f[{to}]), r + f.flip(0))[-1]",
    "{x}.cumsum_({d})",
    "(r := {table}.index_add({d}, {to}, {x}), {table}.zero_(), r)[-1]",
    "(r := {table}.scatter_add({d}, {spread}, {x}), {table}.copy_(r), r)[-1]",
    "{table}.index_add_({d}, {to}, {x} * 2).add_({table}.flip({d}))",
    "{table}.index_add_({d}, {to}, {x} * 2)[{at}1:].copy_({table}[{at}:-1] * 2)",
    "(r := {table}.index_add_({d}, {to}, {x} * 2) * 2, {table}.index_add_({d}, {to}, -{x}), r)[-1]",
    "(r := {x}.cumsum({d}, dtype={x}.dtype), {x}.copy_(r.flip({d})), r)[-1]",
    # The entries of a row add equal values, so the sum of what they find follows no order.
    "(a := {table}.movedim({d}, 0), found := ops.fetch_add(a, {to}, a[{to}].clamp(0, 1)), "
    "torch.zeros_like(a).index_add(0, {to}, (found / 4).clamp(0, 1).to(a.dtype)))[-1]",
    "ops.fetch_add({to}.new_zeros({table}.size({d})), {to}, 1).sort().values",
]
# The table of a gather is overwritten before backward can read it.
OVERWRITES = [
    f"(r := {_lookup}, {{memory}}.mul_(2), r)[-1]",
    "(m := {memory}.movedim({d}, 0).flatten(1).chunk(2, 1)[0], r := torch.zeros_like(m).index_add("
    "0, {dst}, F.embedding({src}, m) * {edge}[:, None]), {memory}.mul_(2), r)[-1]",
    "(r := {y}.index_add({d}, {dst}, {memory}.unbind(-1)[0][..., None][{at}{src}] * {values}), "
    "{memory}.zero_(), r)[-1]",
]
# Eager draws these numbers in the order in which they are written. The rates are flat, since
# stock does not keep the layout of `poisson`'s input.
DRAWS = [
    "(torch.poisson(({x} > 0).cumsum({d}).clamp(max=4).float().flatten()).view({x}.shape) + "
    "torch.poisson(({y} > 0).float().flatten()).view({x}.shape).long().cumsum({d})).to({x}.dtype)",
    "{base}.index_add({d}, {to}, torch.poisson(({x} > 0).float().flatten()).view({x}.shape)"
    ".to({x}.dtype))",
]
# Eager rejects these.
MISTAKES = [
    "{table}.long().movedim({d}, 0).index_put(({to},), {x}.float().movedim({d}, 0), True)",
    "{table}.float().index_add({d}, {to}, {x}.half())",
    "{table}.index_add({d}, {to}.short(), {x})",
    "{table}.index_add({d}, {to}, torch.cat([{x}, {x}], -1))",
    "{table}[{at}:1].expand_as({table}).index_add_({d}, {to}, {x}.clone())",
    "{row}.expand_as({x}).add_({x}.clone())",
]
FAMILIES = [
    *(SCATTERS, SCANS, POINTWISE, GRAPHS, VIEWS),
    *(GATHERS + HIDDEN, UPDATES + OVERWRITES, ATTENTION),
]
IN_PLACE = {*UPDATES, *OVERWRITES}

# Steps whose results are not integers, and steps that a last bit could send another way.
ROUNDING = {
    *(_softmax, _bag_mean, _mean, _neighbour_mean, _segment_softmax, _attention),
    *(_log_sum, _summed_states, _recurrence, _weighted_extreme, _table_extreme, *ATTENTION),
    *(_alpha, _named_alpha, _named_other, _scatter_alpha, *HIDDEN),
}
TIE_BREAKING = {
    *(_where, _relu, _amax, _bag_max, _extreme, _index_extreme),
    *(_product, _count, _running_max, _running_place, _clamp),
    *(_weighted_extreme, _table_extreme, _named_product, *DRAWS, *ATTENTION, _two_reductions),
    *HIDDEN,
}
