"""Scripts that look at gradients in the middle of a model, or use only some of its outputs.

Each takes a function that compiles a model, and returns what it has seen. `assert_equals_eager` compares that.
"""

import contextlib
import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from harness import tensor
from small_models import Program, Reversal, convolutions, stop
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

SCRIPTS, PLACE = {}, {"device": "cpu"}


def script(function):
    SCRIPTS[function.__name__] = function
    return function


def assert_equals_eager(script, compile, device="cpu"):
    def plain(x):
        return torch.tensor(x.tolist(), dtype=x.dtype)

    torch.manual_seed(0)
    want = script(lambda model: model)
    torch.manual_seed(0)
    with warnings.catch_warnings(), mock.patch.dict(PLACE, device=device):
        warnings.filterwarnings("ignore", "For .* runs again in the backward")
        got = script(compile)
    assert_close(tree_map_only(torch.Tensor, plain, got), want, equal_nan=True)


def image(seed=0):
    return tensor(1, 2, 4, 9, seed=seed).to(**PLACE)


def network(forward):
    return Program(forward, body=convolutions(2, 2), head=convolutions(2, 2), other=convolutions(2, 2)).to(**PLACE)


def features_and_score(self, x):
    features = self.body(x).tanh()
    return features, self.head(features).sin().mean()


def grads(model):
    return [x.grad for x in model.parameters()]


def with_random_layers(self, x):
    torch.rand(3, device=x.device)  # which tracing drops
    features = F.dropout(self.body(x.repeat(1, 1, 8, 4)), 0.3) * x.new_empty(1, 2, 1, 1).bernoulli_(0.9)
    features = features * torch.empty_like(features).bernoulli_(0.5)  # the default, which dispatch leaves out
    noisy = checkpoint(lambda y: F.dropout(self.head(y)), features, use_reentrant=False)
    return features, (noisy + torch.randn_like(noisy) * torch.rand(2, 1, 1).to(x)).sin().mean()


def assert_replay_repeats_random_numbers(compile, device="cpu"):
    """The numbers are not eager mode's, so the compiled backward is the oracle."""
    call, found = compile(model := network(with_random_layers).to(device)), []
    for is_watched in False, True:
        torch.manual_seed(0)
        model.zero_grad()
        features, score = call(image().to(device))
        if is_watched:
            features.retain_grad()
        with pytest.warns(UserWarning, match="runs again") if is_watched else contextlib.nullcontext():
            score.backward()
        found.append(grads(model))
    assert_close(*found)


@script
def saliency(compile):
    features, score = compile(network(features_and_score))(image())
    return torch.autograd.grad(score + features.square().mean(), features)


@script
def saliency_beside_weights(compile):
    features, score = compile(model := network(features_and_score))(image())
    return torch.autograd.grad(score, [model.body[0].weight, features, model.head[0].weight])


@script
def retained_twice(compile):
    features, score = compile(model := network(features_and_score))(image())
    features.retain_grad()
    (score + features.square().mean()).backward(retain_graph=True)
    score.backward()
    return features.grad, grads(model)


@script
def named_as_input(compile):
    features, score = compile(model := network(features_and_score))(image())
    score.backward(inputs=[features, model.head[0].bias])
    return features.grad, grads(model)


@script
def reversed_by_a_hook_on_a_dropped_output(compile):
    features, score = compile(model := network(features_and_score))(image())
    seen = []
    features.register_hook(lambda grad: seen.append(grad) or -grad)
    del features
    score.backward()
    return seen, grads(model)


@script
def hook_removed_again(compile):
    features, score = compile(model := network(features_and_score))(image())
    handle = features.register_hook(lambda grad: 2 * grad)
    score.backward(retain_graph=True)
    handle.remove()
    score.backward()
    return grads(model)


@script
def hooks_along_a_chain_with_shared_weights(compile):
    def forward(self, x):
        first = self.body(x).relu_()
        second = self.body(first) + x
        return second, (self.head(second) * first).mean(), first

    second, score, first = compile(model := network(forward))(x := image().requires_grad_())
    second.register_hook(lambda grad: grad.clamp(min=0))
    first.retain_grad()
    score.backward()
    return first.grad, x.grad, grads(model)


@script
def grad_cam_by_a_module_hook(compile):
    model, seen = convolutions(2, 3, 2), {}
    model[1].register_forward_hook(lambda module, inputs, output: seen.update(features=output))
    score = compile(model)(image()).square().mean()
    return torch.autograd.grad(score, seen["features"])


@script
def grad_cam_by_a_backward_hook(compile):
    model, seen = convolutions(2, 3, 2), []
    model[1].register_full_backward_hook(lambda module, inputs, outputs: seen.append(outputs[0]))
    compile(model)(image()).square().mean().backward()
    return seen


@script
def features_in_an_attribute(compile):
    def forward(self, x):
        self.features = self.body(x).tanh()
        return self.head(self.features).mean()

    score = compile(model := network(forward))(image())
    model.features.retain_grad()
    score.backward()
    return model.features.grad, grads(model)


@script
def pooled_features(compile):
    def forward(self, x):
        pooled = self.body(x).tanh().mean((2, 3))
        return pooled, (pooled * self.head[0].bias).sin().sum()

    pooled, score = compile(model := network(forward))(image())
    pooled.retain_grad()
    pooled.register_hook(torch.neg)
    asked = torch.autograd.grad(score, pooled, retain_graph=True)
    (score + pooled.sum()).backward()
    return asked, pooled.grad, grads(model)


@script
def features_from_vmap(compile):
    def forward(self, x):
        features = torch.vmap(lambda row: row.sin().flip(0), 2, 2)(self.body(x))
        return features, self.head(features).mean()

    features, score = compile(model := network(forward))(image())
    (score + features.sum()).backward()
    return grads(model)


@script
def reversals_beside_their_operands(compile):
    def forward(self, x):
        features = self.body(x).tanh()
        return features, Reversal.apply(features), Reversal.apply(x)

    features, *reversed_ = compile(model := network(forward))(x := image().requires_grad_())
    sum(each.square().sum() for each in (features.sin(), *reversed_)).backward()
    return x.grad, grads(model)


@script
def leaf_made_by_the_model(compile):
    def forward(self, x):
        features = self.body(x).detach().requires_grad_()
        return features, self.head(features).sin().mean()

    features, score = compile(network(forward))(image())
    asked = torch.autograd.grad(score, features, retain_graph=True)
    score.backward()
    return asked, features.grad


@script
def frozen_after_the_forward(compile):
    features, score = compile(model := network(features_and_score))(image())
    model.head.requires_grad_(False)
    features.retain_grad()
    score.backward()
    return features.grad, grads(model)


@script
def checkpoint_around_the_call(compile):
    call, runs = compile(model := network(features_and_score)), []
    features, score = checkpoint(lambda x: runs.append(1) or call(x * 2), image(), use_reentrant=False)
    (score + features.square().sum()).backward()
    return runs, grads(model)


@script
def view_as_features(compile):
    def forward(self, x):
        tokens = self.body(x).tanh().flatten(2).mT
        first = tokens[:, :3]
        return first, first.square().sum() + tokens.sum()

    first, score = compile(network(forward))(image())
    return torch.autograd.grad(score, first)


@script
def view_taken_before_a_write(compile):
    def forward(self, x):
        features = self.body(x)
        corner = features[..., :2]
        features.mul_(3)
        return features, corner.square().sum()

    features, score = compile(model := network(forward))(image())
    features.retain_grad()
    score.backward()
    return features.grad, grads(model)


@script
def features_written_afterwards(compile):
    def forward(self, x):
        features = self.body(x) * 2
        return features, (features + 1).sin().mean()

    features, score = compile(model := network(forward))(image())
    features.register_hook(lambda grad: grad.sin())
    features.mul_(3).register_hook(lambda grad: -grad)
    (score + features.sum()).backward()
    return grads(model)


@script
def second_derivative_by_features(compile):
    features, score = compile(model := network(features_and_score))(image())
    (slope,) = torch.autograd.grad(score, features, create_graph=True)
    (curve,) = torch.autograd.grad(slope.square().sum(), features, create_graph=True)
    curve.sum().backward()
    return slope, curve, grads(model)


@script
def gradient_inside_the_model(compile):
    def forward(self, x):
        features, score = stop(features_and_score(self, x))
        return torch.autograd.grad(score, features)[0] * features

    return compile(network(forward))(image())


@script
def hook_inside_and_retained_outside(compile):
    def forward(self, x):
        features = self.body(x).tanh()
        features.register_hook(lambda grad: grad.abs())
        return features, self.head(features).sin().mean()

    features, score = compile(model := network(forward))(image())
    features.retain_grad()
    (score - features.mean()).backward()
    return features.grad, grads(model)


@script
def gradients_saved_by_the_model(compile):
    def forward(self, x):
        features = self.body(x).tanh()
        features.register_hook(seen.append)
        self.hidden = self.head(features)
        self.hidden.retain_grad()
        return self.other(self.hidden).mean()

    seen = []
    compile(model := network(forward))(image()).backward()
    return seen, model.hidden.grad


@script
def gradient_reversed_inside(compile):
    def forward(self, x):
        features = self.body(x).tanh()
        features.register_hook(torch.neg)
        return self.head(features).mean()

    compile(model := network(forward))(image()).backward()
    return grads(model)


@script
def hook_on_an_input(compile):
    def forward(self, x):
        x.register_hook(lambda grad: grad.square())
        return self.body(x)

    x = (leaf := image().requires_grad_()) * 2
    (compile(network(forward))(x).mean() + x.sum()).backward()
    return leaf.grad


@script
def input_retained_by_the_model(compile):
    def forward(self, x):
        x.retain_grad()
        return self.body(x)

    x = image().requires_grad_() * 2
    (compile(network(forward))(x).mean() + x.sum()).backward()
    return x.grad


@script
def input_written_and_then_used(compile):
    model = network(lambda self, x: self.body(x.relu_()).mean())
    score = compile(model)(x := (leaf := image().requires_grad_()) * 2)
    x.register_hook(lambda grad: -grad)
    (score + x.sum()).backward()
    return leaf.grad, grads(model)


def two_heads(self, x):
    features = self.body(x).tanh()
    return self.head(features), self.other(features)


@script
def idle_head(compile):
    call, calls = compile(model := network(two_heads)), []
    model.other[0].weight.register_hook(lambda grad: calls.append(grad.shape))
    optimizer = torch.optim.AdamW(model.parameters(), 0.1)
    for head in 0, 1, 0:
        optimizer.zero_grad()
        call(image(head))[head].square().mean().backward()
        optimizer.step()
    return list(model.parameters()), grads(model), calls


@script
def idle_input(compile):
    model = network(lambda self, x, y: (self.body(x), self.head(y)))
    upstream = nn.Conv2d(2, 2, 1).double()
    compile(model)(image(), upstream(image(1)))[0].sum().backward()
    return grads(model), grads(upstream)


@script
def idle_output_without_a_derivative(compile):
    def forward(self, x):
        features = self.body(x).relu()
        return self.head(features).mean(), features.sqrt().mean()

    compile(model := network(forward))(image())[0].backward()
    return grads(model)


@script
def nan_beside_an_idle_head(compile):
    (compile(model := network(two_heads))(image())[0] * torch.nan).sum().backward()
    return grads(model)


@script
def one_backward_for_each_head(compile):
    model = network(lambda self, x: (self.head(x).square().mean(), self.other(x).sin().mean()))
    for loss in compile(model)(x := image().requires_grad_()):
        loss.backward()
        torch.optim.SGD(model.head.parameters(), 1).step()
    return x.grad, grads(model)


@script
def target_network_behind_a_break(compile):
    def forward(self, x):
        target = stop(self.other(x))
        return (self.head(x) - target.detach()).square().mean()

    compile(model := network(forward))(image()).backward()
    return grads(model)


@script
def weights_that_only_make_a_target(compile):
    model = network(lambda self, x: (self.head(x) - self.other(x).detach()).square().mean())
    for weight in model.parameters():
        weight.register_hook(lambda grad: grad.clamp(-0.1, 0.1))
    compile(model)(image()).backward()
    return grads(model)
