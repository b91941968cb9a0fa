"""The kernels of Gaussian emissions. Their derivatives are those of the definitions."""

import jax.numpy as jnp
from jax import ShapeDtypeStruct as Type
from jaxtyping import Array, Float

from pgmjax._kernels.primitive import Arrays, Kernel, Outputs
from pgmjax._kernels.reference import gaussian


def _moment_types(x: Type, weights: Type, *current: Type) -> Outputs:
    shape = (weights.shape[1], x.shape[1])
    return [(shape, x.dtype)] * 3 + [(current[1].shape if current else shape, x.dtype)]


_log_probs = Kernel(
    "gaussian_log_probs",
    lambda *operands: [gaussian.log_probs(*operands)],
    lambda x, means, *rest: [((x.shape[0], means.shape[0]), x.dtype)],
)
_moments = Kernel("gaussian_moments", gaussian.moments, _moment_types)


def _in_one_precision(arrays: Arrays) -> Arrays:
    dtype = jnp.promote_types(jnp.result_type(*arrays), jnp.float32)
    return [x.astype(dtype) for x in arrays]


def gaussian_log_probs(x: Float[Array, "N D"], *parameters: Array) -> Float[Array, "N K"]:
    """See `reference.gaussian.log_probs`."""
    return _log_probs(*_in_one_precision([x, *parameters]))[0]


def gaussian_moments(
    x: Float[Array, "N D"], weights: Float[Array, "N K"], *current: Array
) -> Arrays:
    """See `reference.gaussian.moments`."""
    return _moments(*_in_one_precision([x, weights, *current]))
