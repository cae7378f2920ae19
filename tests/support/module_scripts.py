"""Scripts in which Python state changes around a call: a module's hooks, or an input's attributes.

They have the form of those in gradient_scripts.py.
"""

import torch
from gradient_scripts import image, network
from small_models import convolutions
from torch import nn


def attributes_of_an_input(compile):
    def forward(self, x):
        x.features = self.body(x) * getattr(x, "spacing", 1)
        return self.head(x.features).mean()

    (x := image()).spacing = 3
    return torch.autograd.grad(compile(network(forward))(x), x.features), x.features


def hooks_come_and_go(compile):
    call, x = compile(model := convolutions(2, 2, 2)), image()
    seen = [call(x)]
    handles = [model[0].register_forward_hook(lambda module, inputs, output: output * 0)]
    seen.append(call(x))
    handles.append(model[2].register_forward_pre_hook(lambda module, inputs: inputs[0] + 1))
    seen.append(call(x))
    for handle in handles:
        handle.remove()
    model[0].register_forward_hook(lambda module, inputs, output: output * 2)
    return [*seen, call(x)]


def global_hook_added_later(compile):
    call, x = compile(convolutions(2, 2, 2)), image()
    before = call(x)
    with nn.modules.module.register_module_forward_hook(lambda m, _, y: -y if isinstance(m, nn.Tanh) else y):
        return before, call(x)


SCRIPTS = attributes_of_an_input, hooks_come_and_go, global_hook_added_later
