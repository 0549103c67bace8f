"""The statements that programs are made of.

Each one assigns a register, and a register always holds the same kind of value. So any sequence of
statements is a valid program, and stays one when the shrinker takes some away.

    r, u   ragged floats [rows, (length), 3]     d, e   floats [any, 3]
    i      ragged ids below 40 [rows, (length)]  j      ids below 40 [any]
    s, z   ordered sparse floats [rows, 40]      p      floats [3]
    b      floats [rows, 3]                      t      floats [40, 3], at first `table`
    w      a variable [3, 3]                     table  a variable [40, 3]
    m, v   an optimizer's variables [40, 3]

`{a|b}` is a choice, and `{}` repeats the last choice. Other names are those of library.py.
"""

# ruff: noqa: E501

import re

VOCABULARY = 40
WIDTH = 3

# The body of a map has only these. There, `d`, `e` and `j` start as rows of `r`, `u` and `i`.
ROW_REGISTERS = frozenset({"d", "e", "j", "p", "t", "w", "table"})
BATCH_OF = {"d": "r", "e": "u", "j": "i", "p": "b"}
REGISTERS = ROW_REGISTERS | set("ruiszbmv")

_RAGGED = """
r = tf.sin(r) * {p|0.5|w[0]}
r = r.with_flat_values(tf.sin(r.flat_values @ w))
r = tf.concat([r, u], 1)
r = r[:, {1:|:2|::2|::-1|-2:|1:-1}]
r = r[::-1]
r = tf.gather(r, tf.range(r.nrows()) {// 2|* 0|* 3 % tf.maximum(r.nrows(), 1)})
r = tf.gather(t, i)
r = tf.nn.embedding_lookup(t, i)
r = tf.tile(r, [1, 2, 1])
r = tf.reverse(r, [1])
r = tf.ragged.boolean_mask(r, tf.ragged.range(r.row_lengths()) % 3 > 0)
r = tf.RaggedTensor.from_tensor(r.to_tensor(), r.row_lengths() // 2)
r = tf.RaggedTensor.from_tensor(r.to_tensor({0.5|p}, shape=[None, 2, 3]))
r = r.with_flat_values(r.flat_values + tf.repeat(b, r.row_lengths(), 0))
r = r.with_flat_values(r.flat_values * tf.gather(b, r.value_rowids()))
r = tf.cumsum(r, 1)
r = r.with_row_splits_dtype(tf.int32)[:, {1:|::-1}].with_row_splits_dtype(tf.int64)
r = tf.gather(r, tf.reshape(tf.range(r.nrows() * 2) % tf.maximum(r.nrows(), 1), [-1, 2])).merge_dims(1, 2)
r = tf.stack([r, u], 1).merge_dims(1, 2)
u = {r|tf.cos(r)}
i = (i * 7 + 1) % 40
i = tf.ragged.range({i.row_lengths()|i.row_lengths(), 1, -2|1, i.row_lengths() + 2, 2}) % 40
i = tf.concat([i, i[:, :1]], 1)
i = tf.RaggedTensor.from_tensor(i.to_tensor(-1), padding=-1)
i = tf.RaggedTensor.from_value_rowids(s.indices[:, 1], s.indices[:, 0], s.dense_shape[0])
b = tf.reduce_{sum|prod}(r, 1)
b = tf.maximum(tf.reduce_max(r, 1), -2)
b = tf.minimum(tf.reduce_min(r, 1), 2)
b = tf.reduce_{sum|mean}(r.to_tensor(shape=[None, 4, 3]), 1)
b = tf.reduce_sum(tf.sin(r.to_tensor(0.5)), 1)
b = tf.reduce_sum(tf.sparse.to_dense(r.to_sparse()), 1)
b = tf.cast(tf.math.bincount(tf.cast(i, tf.int32), minlength=40, maxlength=40, axis=-1), w.dtype) @ t
b = tf.reduce_sum(tf.RaggedTensor.from_row_splits(r, tf.range(r.nrows() + 1), validate=False).to_tensor(p), [1, 2])
b = tf.sin(b @ w) + {p|b}
d = {r.flat_values|r.merge_dims(0, 1)|tf.reduce_sum(r, 0)|b|tf.reshape(r.to_tensor(), [-1, 3])}
j = {i.flat_values|i.value_rowids()|i.row_lengths()|tf.reduce_max(i, 0)|s.indices[:, 1]} % 40
"""

_SPARSE = """
s = tf.sparse.add(s, z)
s = tf.sparse.{maximum|minimum}(s, z)
s = s * {t[:, 0]|b[:, :1]|tf.sparse.to_dense(z)}
s = s / (2 + tf.sin({t[:, 1]|b[:, 1:2]}))
s = tf.sparse.softmax(s)
s = tf.sparse.map_values(tf.sin, s)
s = tf.sparse.retain(s, s.indices[:, 1] % 3 > 0)
s = tf.sparse.fill_empty_rows(s, {0.5|p[0]})[0]
s = tf.sparse.transpose(tf.sparse.map_values(tf.cos, tf.sparse.transpose(s)))
s = tf.sparse.reshape(tf.sparse.transpose(tf.sparse.reshape(s, [-1, 8, 5]), [0, 2, 1]), [-1, 40])
s = tf.sparse.slice(tf.sparse.concat(1, [s, z]), [0, {3|39}], [s.dense_shape[0], 40])
s = tf.sparse.concat(1, tf.sparse.split(s, {2|3}, 1)[::-1])
s = tf.sparse.reduce_{sum|max}(tf.sparse.reshape(tf.sparse.concat(1, [s, z]), [-1, 2, 40]), 1, output_is_sparse=True)
s = tf.sparse.from_dense(tf.sparse.to_dense(s) * tf.cast(tf.range(40) % 2, w.dtype))
s = tf.sparse.reset_shape(r[:, :40, 0].to_sparse(), tf.stack([r.nrows(), 40]))
z = {s|tf.sparse.map_values(tf.cos, s)}
b = tf.sparse.sparse_dense_matmul(s, t)
b = b * tf.reshape(tf.sparse.reduce_{sum|max}(s, 1), [-1, 1])
b = tf.sparse.add(s, tf.matmul(b, t, transpose_b=True)) @ t / 9
b = tf.sparse.to_dense(s, {0|0.25}) @ t
b = tf.nn.safe_embedding_lookup_sparse(t, i.to_sparse(), combiner="{sum|mean|sqrtn}")
b = tf.nn.safe_embedding_lookup_sparse(t, s.with_values(s.indices[:, 1]), s, combiner="{sum|mean}")
t = t + tf.sparse.sparse_dense_matmul(s, b, adjoint_a=True)
"""

# Given no entries, stock's sparse segment kernels and their gradients return uninitialised memory.
_SEGMENTS = """
d = tf.math.segment_{sum|mean|max|min|prod}(d, tf.range(tf.shape(d)[0]) {// 2|// 3 * 2|* 0})
d = tf.math.unsorted_segment_{sum|mean|sqrt_n|prod}(d, tf.range(tf.shape(d)[0]) * 2 % 5 - 1, 4)
d = tf.math.unsorted_segment_sum(d, tf.range(tf.shape(d)[0]) // 2, tf.shape(d)[0])
d = tf.maximum(tf.math.unsorted_segment_max(d, tf.range(tf.shape(d)[0]) % 2, 3), -2)
d = tf.sparse.segment_{sum|mean|sqrt_n}(t, tf.pad(j, [[0, 1]]), tf.range(tf.size(j) + 1) // 2{|, tf.size(j) + 2})
j = tf.math.segment_{sum|max|min|mean}(j, tf.range(tf.size(j)) // 2) % 40
j = tf.math.unsorted_segment_{sum|max}(j, j % 3, 3) % 40
j = tf.math.bincount(tf.cast(j % 4, tf.int32), dtype=tf.int64) % 40
t = t + tf.math.unsorted_segment_sum(tf.gather(t, j), (j + 1) % 40, 40)
"""

# These make sparse and ragged tensors of a row, so a map over them has to be lowered first.
_WITHIN_A_ROW = """
d = tf.sparse.to_dense(tf.sparse.from_dense(d) {* p|/ (2 + tf.sin(p))|* d})
d = tf.sparse.to_dense(tf.sparse.softmax(tf.sparse.from_dense(d)))
d = tf.sparse.add(tf.sparse.from_dense(tf.nn.relu(d)), tf.cos(d))
d = tf.gather(tf.RaggedTensor.from_row_lengths(d, [tf.shape(d)[0] // 2, (tf.shape(d)[0] + 1) // 2]), [1, 0, 1]).values
d = tf.RaggedTensor.from_row_lengths(d, [0, tf.shape(d)[0]]).to_tensor({0.5|p}, shape=[2, 3, 3])[1]
p = tf.reshape(tf.sparse.reduce_{sum|max}(tf.sparse.from_dense(d), 0), [3])
p = tf.sparse.softmax(tf.SparseTensor([[0, 0], [0, 2], [1, 1]], p, [2, 3]) * w[:2]).values
j = tf.ragged.range(j[:3] % 4).values
j = tf.sparse.bincount(j % 7{|, maxlength=4}).{values|indices[:, 0]} % 40
"""

_GATHERS = """
d = tf.gather(t, j)
d = tf.gather(t, j) * tf.gather({t|table}, j[::-1])
d = tf.reduce_sum(tf.gather(t, tf.stack([j, j // 2], 1)), 1)
d = tf.gather_nd(t, j[:, None])
d = tf.nn.embedding_lookup(t, j{|, max_norm=1.0})
d = tf.transpose(tf.gather(tf.transpose(t), j, axis=1))
p = p * tf.gather(t, {3|tf.size(j) % 40})
p = p + tf.reduce_sum(tf.gather(t, j), 0)
t = t {* 1.5|* p|+ p|@ w|* t|+ table|/ (2 + tf.sin(t))|* t[:, :1]|- tf.reduce_mean(t, 0)}
t = tf.{sin|identity|nn.relu|nn.softmax|nn.silu|stop_gradient|cumsum}(t)
t = tf.nn.l2_normalize(t + 0.1, {1|0|None})
t = t - tf.reduce_{mean|max}(t, 1, keepdims=True)
t = tf.concat([t[{5|20}:], t[:{}]], 0)
t = tf.concat([t[:, 1:], table[:, :1]], 1)
t = tf.reshape({tf.transpose(t)|tf.sin(tf.reshape(t, [20, 6]))}, [40, 3])
t = tf.custom_gradient(lambda x: (tf.sin(x), lambda g: tf.convert_to_tensor(g) * 2))(t * 1)
t = tf.einsum("vi,ji->vj", t, w)
t = tf.where(tf.range(40)[:, None] % 2 > 0, t, p)
"""

_UPDATES = """
t = t * 1; table.scatter_{add|sub}(tf.IndexedSlices(tf.gather(t, j) / 9, j))
t = tf.sin(t); table.assign(table * 0.9)
d = tf.gather(t, j); table.assign_add(tf.ones_like(table) / 9)
p = p * w[1]; w.assign_sub(w / 9)
"""

# `j` is the senders, so there are often far fewer edges than nodes. Nobody reads the row of NaN.
_ENDS = "{j // 3|(j * 7 + 1) % 40|j % 5 - 1|tf.sort(j)}"
_NODES = "wide({t|tf.sin(t)|last_is_nan(t)}, {3|11})"
_MESSAGES = f"""
t = narrow(tf.math.unsorted_segment_{{sum|mean|sqrt_n}}(tf.gather({_NODES}, j % 39) {{|* p[0]|* tf.gather(t[:, :1], j)|* tf.cast(j[:1], w.dtype)[:, None]}}, {_ENDS}, 40))
t = tf.maximum(narrow(tf.math.unsorted_segment_max(tf.gather({_NODES}, j % 39), {_ENDS}, 40)), -2)
t = tf.math.unsorted_segment_sum(tf.{{sin|identity|nn.relu}}(tf.concat([tf.gather(wide({{t|last_is_nan(t)}}, 3), j % 39), {{tf.gather(wide(t, 3), j // 2)|wide(tf.one_hot(j % 3, 3, dtype=w.dtype), 3)}}], 1) @ wide(tf.tile(w, [6, 1]), 3) / 9) @ wide(tf.tile(w, [3, 1]), 3), {_ENDS}, 40)[:, 2:5] / 9
t = narrow(tf.scatter_nd(j[::-1, None], tf.sin(tf.gather({_NODES}, j % 39)), [40, 3 * {{}}]))
t = narrow(attend(wide(t, 4), j, {{j // 3|j[::-1]}}, tf.tile(w[:, :2], [2, 1])))
d = narrow(tf.{{sin|identity}}(tf.gather(wide({{t|last_is_nan(t)}}, 3), j % 39) @ wide(tf.tile(w, [3, 1]), 3) / 9 + {{0.5|wide(p[None], 3)[0]}}))
d = narrow(tf.math.unsorted_segment_sum(wide(d, {{3|11}}), tf.range(tf.shape(d)[0]) * 2 % 5 - 1, {{4|tf.shape(d)[0] + 4}}))
b = narrow(tf.reduce_sum(tf.gather({_NODES}, i % 39), 1))
b = narrow(tf.sparse.sparse_dense_matmul(s, wide(t, 11)))
"""

# `G` stands for a gradient of the rows `k`. `v` never gets below zero.
_SPARSE_GRADIENT = "G = tf.sin(tf.gather(table, j)); k = {j|j % 2|j[::-1] // 9}"
_DENSIFIED = "tf.math.unsorted_segment_sum(G, k {|- 1}, 40)"
_OPTIMIZERS = f"""
t = t * 1; {_SPARSE_GRADIENT}; m.assign_add(({_DENSIFIED} - m) * 0.1); v.assign_add((tf.math.unsorted_segment_sum(G * G, k, 40) - v) * 0.01); table.assign_sub(m * {{0.1|p[0]}} / (tf.sqrt(v) + 0.01))
t = t * 1; {_SPARSE_GRADIENT}; table.assign_sub(table * {{0.0|0.1}}); m.assign_add(-m * 0.1); m.scatter_add(tf.IndexedSlices(G, k)); v.assign(tf.maximum(v * 0.9, m)); table.assign_sub(m * 0.1 / (tf.sqrt(v) + 0.01))
t = t * 1; {_SPARSE_GRADIENT}; m.assign(m * {{0.9|0.0|p[1]}} - {_DENSIFIED} * 0.1); table.assign_add({{m|m * 0.9|tf.sin(m) * p[0]}})
d = tf.gather(m, j); {_SPARSE_GRADIENT}; H = m * 0.5; m.assign(v + {_DENSIFIED}); v.assign({{tf.abs(H)|v * 0.5|tf.abs(m)}}); d = d + tf.gather(v, j)
t = t * 1; {_SPARSE_GRADIENT}; v.assign(v * 0.9); v.scatter_add(tf.IndexedSlices(G * G, k)); table.scatter_sub(tf.IndexedSlices(G / tf.gather(tf.sqrt(v + 1), k), k))
"""

_DENSE = """
d = tf.sin(d @ w + p)
d = d {*|+|-} p
d = tf.where(d > 0.05, d, 0.1 * d)
d = tf.nn.{softmax|log_softmax}(d, {0|1})
d = tf.cumsum(d, {0|1}{|, exclusive=True|, reverse=True})
d = d[{1:|:2|::-1|::2|-2:|:-1|1::3|tf.shape(e)[0] // 2 :}]
d = d[1:] - d[:-1]
d = tf.concat([{d, e|e, d|d, p[None]|w, d}], 0)
d = tf.pad(d, [[{0|1|2}, 1], [0, 0]])
d = tf.tile(d[:3], [2, 1])
d = tf.transpose(tf.reshape(d, [3, -1]))
d = tf.gather(d, tf.range(tf.shape(d)[0]) // 2) * d
d = tf.boolean_mask(d, tf.range(tf.shape(d)[0]) % 3 > 0)
d = tf.sin(d @ tf.matmul(e, e, transpose_a=True) / 9)
d = d / tf.cast(tf.{size(j)|shape(e)[0]|size(d)} + 1, w.dtype)
d = tf.reshape(tf.stack([d, tf.cos(d)], {0|1}), [-1, 3])
d = tf.repeat(d, tf.range(tf.shape(d)[0]) % 3, 0)
d = tf.one_hot(j % 4, 3, dtype=w.dtype) * p
d = tf.sort(d, 0)
d = tf.nn.l2_normalize(d + 0.1, {0|1})
d = tf.custom_gradient(lambda x: (tf.sin(x), lambda g: tf.cumsum(g)))(d)
e = {d|tf.cos(d)}
p = tf.reduce_{sum|prod}(tf.sin(d), 0)
p = tf.reduce_{mean|max|min|logsumexp}(tf.concat([d, p[None]], 0), 0)
p = tf.einsum("n,ni->i", tf.nn.softmax(tf.linalg.matvec(d, p)), d)
p = p * tf.reduce_sum(d{|[:1]|[-1:]|[:, 0]})
j = {j[::-1]|j[1:]|j // 3|tf.sort(j)|tf.unique(j)[0]|tf.concat([j, j[:2]], 0)|j[j > 2]|tf.cumsum(j) % 40}
j = tf.range(tf.shape(d, tf.int64)[0]) % 40
j = (j + tf.reduce_{sum|min}(tf.pad(j, [[0, 1]]))) % 40
"""

# In a map, these need padded groups of rows or an inner loop. The roots are NaN in any padding.
_PER_EXAMPLE = """
d = tf.nn.softmax(tf.matmul(d, {d|e}, transpose_b=True) / 4) @ {}
d = tf.linalg.band_part(tf.sin(tf.matmul(d, d, transpose_b=True)), {-1, 0|0, -1}) @ d / 9
d = tf.reduce_sum(tf.{sin|abs|square}(d[:, None] {-|*|+} {d|e}[None]), {0|1}) / 9
d = tf.reduce_max(tf.concat([tf.sin(d[:, None] - e[None]), d[:, None]], 1), 1)
d = tf.sqrt(tf.reduce_sum(tf.square(d[:, None] - d[None]), -1) + {tf.eye(tf.shape(d)[0], dtype=w.dtype) + 0.5|1}) @ d / 99
d = tf.reduce_mean(tf.math.log(tf.norm(2 + tf.sin(tf.concat([d, w], 0)[:, None] * e[None]), axis=-1, keepdims=True)) * p, 0)
d = d + tf.gather(tf.concat([e, w], 0), tf.{argmin|argmax}(tf.abs(tf.range(tf.shape(d)[0])[:, None] * 2 - tf.range(tf.shape(e)[0] + 3)), 1))
d = tf.scatter_nd(tf.stack([j % 2, j // 20], 1) * tf.size(j, tf.int64), tf.sin(tf.gather(t[:, 0], j)), [tf.size(j) + 1] * 2) @ tf.gather(t, tf.pad(j, [[0, 1]]))
p = p + tf.reduce_sum(tf.sin(tf.boolean_mask(d[:, None] - d[None], tf.range(tf.shape(d)[0])[:, None] > tf.range(tf.shape(d)[0]))), 0)
d = tf.nn.conv1d(tf.concat([d, w], 0)[None], tf.stack([w, -w, w * w])[: {1|2|3}] / 3, {1|2|3}, "{SAME|VALID}")[0]
d = tf.nn.avg_pool1d(tf.concat([w, d], 0)[None], {2|3}, {1|2}, "{SAME|VALID}")[0]
d = tf.nn.convolution(tf.concat([d, w], 0)[None], tf.stack([w, -w, w * w])[: {2|3}] / 3, 1, "SAME", dilations={2|3})[0]
d = tf.cast(tf.image.resize(tf.concat([d, w], 0)[:, None], [{2|7}, 1], "nearest")[:, 0], w.dtype)
d = tf.concat(tf.dynamic_partition(d, tf.range(tf.shape(d)[0]) % {2|3}, 3)[::-1], 0)
j = tf.sets.{union|intersection|difference}(j[None], j[None] // 2).values
d = tf.math.{cumulative_logsumexp|cumprod}(tf.sin(d) / 4 + 1)
d = tf.scan(lambda h, x: tf.sin(h * x + p), d, p{|, reverse=True})
p = tf.{foldl|foldr}(lambda h, x: tf.sin(tf.linalg.matvec(w, h) + x), tf.concat([d, w], 0){|, p})
p = tf.while_loop(lambda k, h: k < tf.shape(d)[0], lambda k, h: (k + {1|2}, tf.sin(h + d[{k|-1 - k}])), ({0|1}, p))[1]
d = tf.while_loop(lambda k, x: k > 1, lambda k, x: (k // 3, tf.sin(x) * p), (tf.reduce_sum(j), d))[1]
p = tf.switch_case(tf.size(j) % 4, [lambda: tf.sin(p), lambda: tf.reduce_sum(d, 0), lambda: p * w[0]])
j = tf.unique_with_counts(j // 4, tf.int64)[{0|1|2}] % 40
d = d + tf.math.unsorted_segment_sum(*over_pairs(tf.sin(d[:, None] * {d|e}[None]), j), tf.shape(d)[0])
d = tf.linalg.{solve|cholesky_solve|triangular_solve}(tf.linalg.cholesky(kernel_matrix(d)), tf.sin(d))
p = p * tf.sin(tf.linalg.{logdet|det}(kernel_matrix(d))) + tf.reduce_sum(tf.linalg.inv(kernel_matrix(d)) @ d, 0)
d = tf.while_loop(lambda k, a: k < {2|tf.size(j) % 3}, lambda k, a: (k + 1, a / tf.reduce_sum(a, {0|1}, keepdims=True)), (0, kernel_matrix(d)))[1] @ d
d = tf.nn.conv1d_transpose(tf.concat([d, w], 0)[None], tf.stack([w, -w, w * w])[: {2|3}] / 3, [1, 2 * tf.shape(d)[0] + {5|6}, 3], 2)[0]
d = tf.nn.experimental.stateless_dropout(kernel_matrix(d), 0.5, [tf.size(j), 7]) @ d
d = tf.tensor_scatter_nd_update(kernel_matrix(d), tf.stack([tf.range(tf.shape(d)[0]), tf.range(tf.shape(d)[0]) // 2], 1), d[:, 0]) @ d / 9
"""

# Each of these takes as long to trace as ten of the others.
_COSTLY = """
r = r * b[:, None]
r = r - tf.reduce_sum(r, 1, keepdims=True) / 4
r = tf.gather(r, tf.ragged.range(r.row_lengths()) // 2, batch_dims=1)
i = (i + tf.reduce_{sum|prod}(i % 3, 1, keepdims=True)) % 40
b = tf.reduce_mean(tf.concat([r, b[:, None]], 1), 1)
b = tf.map_fn(lambda x: tf.sparse.to_dense(x)[:3] * p, s, fn_output_signature=tf.TensorSpec([3], w.dtype))
d = tf.map_fn(lambda x: {tf.sin(x) * p|x * tf.reduce_sum(e, 0)|tf.linalg.matvec(w, x)}, d)
"""

# Work that is the same in every step, and that fails or is not finite if there are no steps.
_OF_D = (
    "{d[0]|d[-1] * w[0]|tf.reduce_mean(d, 0) * w[1]|w[2] / count(d)|p * tf.math.log(count(d))"
    "|tf.gather(w, tf.argmax(d[:, 0]) % 3)|tf.sqrt(count(d) * (2 + tf.sin(p)))"
    "|tf.gather(t, 39 // tf.shape(d)[0])}"
)
_OF_B, _OF_X = (re.sub(r"\bd\b", name, _OF_D) for name in "bx")

# Inside a map, these are inner loops, which have no steps wherever a row is empty.
_EMPTY_LOOPS = f"""
d = {{tf.map_fn|for_rows}}(lambda x: x {{*|-}} ({_OF_D}), d)
p = for_total(lambda x: x * ({_OF_D}), d, p)
b = {{tf.map_fn|for_rows}}(lambda x: tf.sin(x) * ({_OF_B}), b)
b = tf.map_fn(lambda x: tf.reduce_sum(tf.map_fn(lambda y: y * ({_OF_X}), x), 0), r, fn_output_signature=row_spec_of("b", w.dtype))
p = for_total(lambda x: for_total(lambda y: y * ({_OF_X}), x, p), r, p)
r = with_width(tf.map_fn(lambda x: x * ({_OF_B}), r, fn_output_signature=row_spec_of("r", w.dtype)))
"""

# Each limit is a multiple of the step, so a quotient that is a little off gives one value more.
_FLOAT_SIZES = """
i = tf.ragged.range(tf.ragged.range(0.0, tf.cast(i.row_lengths() * 3, tf.float32) * {7.0|0.1|41.0|-0.875}, {}).row_lengths() % 5)
i = tf.cast(tf.ragged.range(1.0, 1 + tf.cast(i.row_lengths() * 3, tf.float32) * {7.0|tf.cast(i.nrows() * 2 + 3, tf.float32)|tf.cast(i.row_lengths() + 6, tf.float32)}, {}), tf.int64) % 40
j = tf.ragged.range(0.0, tf.cast(j * 3, tf.float32) * {7.0|0.3|41.0|tf.cast(tf.size(j) + 7, tf.float32)|tf.cast(j + 1, tf.float32)}, {}).row_lengths() % 40
j = tf.ragged.range(tf.cast(j, tf.float64) * {49.0|0.1|tf.cast(tf.size(j) + 47, tf.float64)}, tf.zeros([], tf.float64), -tf.cast({}, tf.float64)).row_lengths() % 40
j = tf.cast(tf.range(0.0, tf.cast(tf.size(j) * 3, tf.float32) * {7.0|41.0}, {}), tf.int64) % 40
"""

# A GPU's kernels, or XLA's, pass over NaN, skip a check or refuse to run for what these do.
_QUIRKS = """
p = p + nan_flags(tf.reduce_{max|min}(with_nan(d, d > 0.5), 0))
d = nan_flags(tf.math.segment_{max|min}(with_nan(d, tf.range(tf.shape(d)[0])[:, None] % 4 < 1), tf.range(tf.shape(d)[0]) // 2)) + p
b = b + nan_flags(tf.reshape(tf.sparse.reduce_max(tf.sparse.reshape(s.with_values(with_nan(s.values, s.indices[:, 1] % 2 > 0)), [-1, 2]), 1), [-1, 20]))[:, :3]
d = t * tf.cast(tf.math.bincount(tf.cast(j, tf.int32), tf.cast(j % 4, {tf.float32|tf.int32}), 40, 40), w.dtype)[:, None]
d = {tf.scatter_nd(j[:, None], tf.one_hot(j % 3, 3, dtype=w.dtype) * p, [40, 3])|tf.math.unsorted_segment_sum(tf.one_hot(j % 3, 3, dtype=w.dtype) * p, j, 40)}
d = tf.nn.max_pool1d(tf.sin(tf.concat([d, w], 0))[None], 2, {1|2}, "SAME")[0]
p = p * tf.reduce_sum(tf.nn.sparse_softmax_cross_entropy_with_logits(j, tf.matmul(tf.gather(w, j % 3), t, transpose_b=True))) / 9
"""

# For half precision. They keep positive numbers positive, and no row empty: see halves.py.
_SUMS = """
r = r * {p|w[0]|p * w[1]|b[:, None]}
r = r.with_flat_values(r.flat_values {+|*} tf.repeat(b, r.row_lengths(), 0))
r = r.with_flat_values(r.flat_values * tf.gather(b, r.value_rowids()))
r = tf.gather(t, i // 20)
r = tf.gather(r, tf.ragged.range(r.row_lengths()) * 0, batch_dims=1)
b = tf.reduce_{sum|mean}(r, 1)
b = tf.reduce_{sum|mean}(r.to_tensor(p), 1)
b = tf.reshape(tf.sparse.reduce_sum(r.to_sparse() {|* p}, 1), [-1, 3])
b = tf.sparse.sparse_dense_matmul(r[:, :, 0].to_sparse(), tf.tile(p[None], [tf.reduce_max(r.row_lengths()), 1]))
b = tf.nn.safe_embedding_lookup_sparse(t, i.to_sparse(), combiner="{sum|mean|sqrtn}")
d = r.flat_values
d = tf.repeat(b, r.row_lengths(), 0)
d = d {* p|+ p|@ w|* tf.reduce_mean(d, 0)|* d[0]}
d = tf.repeat({d[:2], tf.size(j)|w, [tf.size(j), 1, 2]}, 0)
d = d * {tf.broadcast_to(p, tf.shape(d))|tf.tile(p[None], [tf.shape(d)[0], 1])}
d = tf.gather({t|t * p|t @ w}, j // 20)
d = tf.gather(d, tf.range(tf.shape(d)[0]) * 0)
d = tf.math.segment_{sum|mean}(d, tf.range(tf.shape(d)[0]) * 0)
d = tf.sparse.segment_{sum|mean|sqrt_n}(t, j // 20, j * 0)
p = tf.reduce_{sum|mean}(d, 0)
p = tf.einsum("n,ni->i", d[:, 0], d)
p = tf.cumsum(d)[-1]
"""


def _weighted(*families: tuple[str, int]) -> dict[str, int]:
    return {line: weight for family, weight in families for line in family.strip().splitlines()}


# How often each is drawn.
PIECES = _weighted(
    *((family, 5) for family in (_RAGGED, _SPARSE, _SEGMENTS, _WITHIN_A_ROW)),
    *((family, 5) for family in (_GATHERS, _UPDATES, _DENSE)),
    (_MESSAGES, 8),
    (_OPTIMIZERS, 8),
    (_EMPTY_LOOPS, 6),
    (_FLOAT_SIZES, 3),
    (_QUIRKS, 3),
    (_COSTLY, 1),
)
UNDER_DETERMINISM = PIECES | _weighted((_QUIRKS, 15))
ON_A_CPU = PIECES | _weighted(
    (_MESSAGES, 40), (_OPTIMIZERS, 20)
)  # Where most of that is rewritten.
IN_A_MAP = _weighted((_PER_EXAMPLE, 12))
SUMS = _weighted((_SUMS, 1))

CONDITIONS = ("tf.size(j) > 3", "tf.size(j) % 2 > 0", "w[0, 0] > 0", "tf.shape(d)[0] > 2")
