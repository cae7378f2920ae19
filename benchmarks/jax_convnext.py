"""The channels-first ConvNeXt in JAX, with torch's initial weights and the image's width sharded by XLA."""

import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from torch import nn
from workloads import CLASSES, WORKLOADS

Weights = dict[str, jax.Array]


def apply(module: nn.Module, name: str, weights: Weights, x: jax.Array) -> jax.Array:
    """Follows the torch module's structure. Activations are channels-last, which XLA prefers."""

    def child(key: str, value: jax.Array) -> jax.Array:
        return apply(module.get_submodule(key), f"{name}.{key}", weights, value)

    if isinstance(module, nn.Sequential):
        for key, _ in module.named_children():
            x = child(key, x)
        return x
    if isinstance(module, nn.Conv2d):
        kernel, padding = weights[f"{name}.weight"], [(size, size) for size in module.padding]
        layout = "NHWC", "OIHW", "NHWC"
        y = jax.lax.conv_general_dilated(x, kernel, module.stride, padding, None, None, layout, module.groups)
        return y + weights[f"{name}.bias"]
    if hasattr(module, "depthwise"):
        hidden = jax.nn.gelu(child("widen", child("norm", child("depthwise", x))), approximate=False)
        return x + weights[f"{name}.scale"].ravel() * child("narrow", hidden)
    unit = (x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(-1, keepdims=True) + module.eps)
    return unit * weights[f"{name}.weight"].ravel() + weights[f"{name}.bias"].ravel()


class JaxTrainer:
    def __init__(self, workload: str, devices: int, device: str, learning_rate: float) -> None:
        jax.config.update("jax_num_cpu_devices", devices)
        model, x = WORKLOADS[workload].build()
        mesh = Mesh(np.array(jax.devices("gpu" if device == "cuda" else "cpu")[:devices]), ("width",))
        self.x = jax.device_put(x.permute(0, 2, 3, 1).numpy(), NamedSharding(mesh, PartitionSpec(None, None, "width")))
        weights = {name: value.detach().numpy() for name, value in model.named_parameters()}
        zeros = jax.tree.map(np.zeros_like, weights)
        self.state = jax.device_put((weights, zeros, zeros, np.float32(0)), NamedSharding(mesh, PartitionSpec()))

        def loss_of(weights: Weights, x: jax.Array) -> jax.Array:
            features = apply(model.stages, "stages", weights, x).mean((1, 2))
            scores = jax.nn.log_softmax(features @ weights["head.weight"].T + weights["head.bias"])
            return -scores[jnp.arange(len(x)), jnp.arange(len(x)) % CLASSES].mean()

        def step(state: Any, x: jax.Array) -> Any:
            weights, first, second, count = state
            loss, gradients = jax.value_and_grad(loss_of)(weights, x)
            first = jax.tree.map(lambda old, new: 0.9 * old + 0.1 * new, first, gradients)
            second = jax.tree.map(lambda old, new: 0.999 * old + 0.001 * new * new, second, gradients)
            rate, bias = learning_rate / (1 - 0.9 ** (count + 1)), 1 - 0.999 ** (count + 1)
            weights = jax.tree.map(lambda w, m, v: w - rate * m / (jnp.sqrt(v / bias) + 1e-8), weights, first, second)
            norm = jnp.sqrt(sum(jnp.square(gradient).sum() for gradient in gradients.values()))
            return (weights, first, second, count + 1), loss, norm

        self.jitted = jax.jit(step)

    def start(self) -> dict[str, float]:
        before = time.perf_counter()
        _, loss, norm = jax.block_until_ready(self.jitted(self.state, self.x))
        return {"seconds": time.perf_counter() - before, "loss": float(loss), "gradient": float(norm)}

    def step(self) -> float:
        self.state, loss, _ = jax.block_until_ready(self.jitted(self.state, self.x))
        return float(loss)
