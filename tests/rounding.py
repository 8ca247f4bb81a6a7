"""The shared CNN, with its matmuls' operands rounded as an accelerator rounds them by default."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

import jaxrobust as jrb
from tests.models import cnn

TF32, BFLOAT16 = 10, 7  # Bits of mantissa.


@functools.cache
def rounded_cnn(bits):
    def narrow(*operands):
        return [lax.reduce_precision(operand, 8, bits) for operand in operands]

    def convolve(x, kernel, stride):
        layout = ("NHWC", "HWIO", "NHWC")
        y = lax.conv_general_dilated(*narrow(x, kernel), stride, "SAME", dimension_numbers=layout)
        return jax.nn.relu(y)

    def network(params, x):
        x = convolve(x - 0.5, params[0], (1, 1))
        x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
        return jnp.matmul(*narrow(convolve(x, params[1], (2, 2)).reshape(len(x), -1), params[2]))

    return jrb.from_function(network, cnn()[0].weights)
