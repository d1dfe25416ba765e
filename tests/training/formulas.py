"""The layers' arithmetic in NumPy."""

import numpy as np


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def relu(x):
    return np.maximum(x, 0)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def concat_elu(x):
    both = np.concatenate([x, -x], -1)
    return np.where(both > 0, both, np.expm1(np.minimum(both, 0)))


def convolve(x, kernel, stride=1):
    """With "same" padding, for any number of spatial axes; with none it is a matrix product."""
    sizes, window = x.shape[1:-1], kernel.shape[:-2]
    outputs = [-(-size // stride) for size in sizes]
    missing = [max((out - 1) * stride + k - size, 0) for out, k, size in zip(outputs, window, sizes)]
    padded = np.pad(x, [(0, 0), *[(m // 2, m - m // 2) for m in missing], (0, 0)])
    result = 0
    for tap in np.ndindex(*window):
        taken = [slice(t, t + (out - 1) * stride + 1, stride) for t, out in zip(tap, outputs)]
        result = result + padded[(slice(None), *taken)] @ kernel[tap]
    return result


def convolve_transposed(x, kernel, stride):
    """The adjoint of `convolve`, from its matrix."""
    shape = (*[size * stride for size in x.shape[1:-1]], kernel.shape[-2])
    count = int(np.prod(shape))
    matrix = convolve(np.eye(count).reshape(count, *shape), kernel, stride).reshape(count, -1)
    return (x.reshape(len(x), -1) @ matrix.T).reshape(len(x), *shape)


def normed_kernel(layer, output_axis=-1):
    direction = np.moveaxis(layer.direction.numpy(), output_axis, -1)
    lengths = np.linalg.norm(direction.reshape(-1, direction.shape[-1]), axis=0)
    return np.moveaxis(direction / lengths * layer.scale.numpy(), -1, output_axis)


def weight_normed(layer, x, stride=1):
    return convolve(x, normed_kernel(layer), stride) if layer.direction.ndim > 2 else x @ normed_kernel(layer)


def randomize(layer, size=0.5):
    """Gives every trainable weight a value that a wrong formula cannot ignore."""
    for seed, weight in enumerate(layer.trainable_weights):
        weight.assign(size * normal(*weight.shape, seed=100 + seed))
