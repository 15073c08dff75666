"""The loss primitives: each row's loss, its tangent, and the tangent's transpose, the gradient.

All take ``(data, targets, weights)``. Cross-entropy's tangent and gradient also take what the
forward saved: the scores and the statistics. Those two cover first derivatives with respect to the
scores. Higher ones, and those with respect to the weights, come from the ``lax`` formulas.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.interpreters import ad, batching

from lanewise_kernels.jax._primitive import batch_size, define, like
from lanewise_kernels.jax.loss import in_lax
from lanewise_kernels.jax.loss.in_lax import Options

_STATISTICS = 4  # Their position among the operands.


def row_losses(scores: Array, targets: Array, weights: Array, *, options: Options) -> Array:
    """In the wide type; zero for an ignored row."""
    losses: Array = _FORWARD.bind(scores, targets, weights, options=options)[0]
    return losses


def _rows_result(data: Any, targets: Any, *others: Any, options: Options) -> Any:
    return like(data, targets.shape, options.wide)


def _forward_result(scores: Any, targets: Any, weights: Any, *, options: Options) -> Any:
    statistics = like(scores, (2 * options.softmax, *targets.shape), options.wide)
    return _rows_result(scores, targets, options=options), statistics


def _gradient_result(upstream: Any, *others: Any, options: Options) -> Any:
    shape = (*upstream.shape[: options.axis], options.classes, *upstream.shape[options.axis :])
    return like(upstream, shape, options.dtype)


def _in_core(handler: str, context: Any, *operands: Any, options: Options) -> Any:
    return jax.ffi.ffi_lowering(handler)(
        context,
        *operands,
        axis=np.int64(options.axis),
        ignore_index=np.int64(options.ignore_index),
        softmax=options.softmax,
        smoothing=np.float64(options.smoothing),
    )


def _gradient_in_lax(*operands: Array, options: Options) -> Array:
    # Otherwise XLA finds the forward's exponentials again, and keeps them in memory instead.
    operands = (*operands[:3], *lax.optimization_barrier(operands[3:]))
    return in_lax.gradient(*operands, options=options)


def _batch(name: str, operands: Any, axes: Any, *, options: Options) -> Any:
    """Members that share the weights are more rows of one call. Others take turns."""
    primitive, size = _PRIMITIVES[name], batch_size(operands, axes)
    stacked = [
        batching.bdim_at_front(x, axis, size) for x, axis in zip(operands, axes, strict=True)
    ]
    if axes[2] is not None:
        results = lax.map(lambda members: primitive.bind(*members, options=options), stacked)
        return results, (0, 0) if primitive is _FORWARD else 0
    stacked[2] = operands[2]
    stacked[_STATISTICS:] = [statistics.swapaxes(0, 1) for statistics in stacked[_STATISTICS:]]
    results = primitive.bind(*stacked, options=options._replace(axis=options.axis + 1))
    return results, (0, 1) if primitive is _FORWARD else 0


def _change(formula: Any, primals: Any, tangents: Any) -> list[Array]:
    """The change of ``formula(*primals)``: one term, or none if no primal moves."""
    moving = [i for i, tangent in enumerate(tangents) if type(tangent) is not ad.Zero]
    if not moving:
        return []

    def of_moving(values: dict[int, Array]) -> Any:
        return formula(*(values.get(i, primal) for i, primal in enumerate(primals)))

    at, along = ({i: source[i] for i in moving} for source in (primals, tangents))
    return [jax.jvp(of_moving, (at,), (along,))[1]]


def _without_ignored_rows(scores: Array, targets: Array, options: Options) -> Array:
    """A NaN there is harmless to the formulas, but not to their derivatives."""
    return jnp.where(options.per_row(in_lax.counted(targets, options)), scores, 0)


def _forward_jvp(primals: Any, tangents: Any, *, options: Options) -> Any:
    scores, targets, weights = primals
    losses, statistics = _FORWARD.bind(*primals, options=options)

    def formula(weights: Array) -> Array:
        clean = _without_ignored_rows(scores, targets, options)
        return in_lax.row_losses(clean, targets, weights, options=options)[0]

    terms = _change(formula, [weights], tangents[2:])
    if type(tangents[0]) is not ad.Zero:
        saved = (scores, statistics) if options.softmax else ()
        terms.append(_TANGENT.bind(tangents[0], targets, weights, *saved, options=options))
    # The statistics count as constants: `_linear_jvp` works them out again from the scores.
    constant = ad.Zero(jax.typeof(statistics).to_tangent_aval())
    return (losses, statistics), (sum(terms[1:], terms[0]), constant)


def _linear_jvp(name: str, primals: Any, tangents: Any, *, options: Options) -> Any:
    data, targets, *rest = primals
    bind = partial(_PRIMITIVES[name].bind, options=options)

    def formula(weights: Array, *saved: Array) -> Any:
        if saved:
            scores = _without_ignored_rows(saved[0].astype(options.wide), targets, options)
            saved = scores, in_lax.row_losses(scores, targets, weights, options=options)[1]
        return getattr(in_lax, name)(data, targets, weights, *saved, options=options)

    terms = _change(formula, rest[:2], tangents[2:_STATISTICS])
    if type(tangents[0]) is not ad.Zero:
        terms.append(bind(tangents[0], targets, *rest))
    return bind(*primals), sum(terms[1:], terms[0])


def _transpose(name: str, cotangent: Any, data: Any, *others: Array, options: Options) -> Any:
    result = None
    if type(cotangent) is not ad.Zero:
        result = _PRIMITIVES[name].bind(cotangent, *others, options=options)
    return result, *[None] * len(others)


_FORWARD = define(
    "lanewise_row_losses",
    result=_forward_result,
    in_lax=in_lax.row_losses,
    in_core=partial(_in_core, "lanewise_row_losses"),
    batch=partial(_batch, "forward"),
    multiple_results=True,
)
_TANGENT = define(
    "lanewise_loss_tangent",
    result=_rows_result,
    in_lax=in_lax.tangent,
    batch=partial(_batch, "tangent"),
)
_GRADIENT = define(
    "lanewise_loss_gradient",
    result=_gradient_result,
    in_lax=_gradient_in_lax,
    in_core=partial(_in_core, "lanewise_loss_gradient"),
    batch=partial(_batch, "gradient"),
)
_PRIMITIVES = {"forward": _FORWARD, "tangent": _TANGENT, "gradient": _GRADIENT}

ad.primitive_jvps[_FORWARD] = _forward_jvp
for _name, _transposed in ("tangent", "gradient"), ("gradient", "tangent"):
    ad.primitive_jvps[_PRIMITIVES[_name]] = partial(_linear_jvp, _name)
    ad.primitive_transposes[_PRIMITIVES[_name]] = partial(_transpose, _transposed)
