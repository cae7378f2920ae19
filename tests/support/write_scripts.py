"""Models that write through `.data`, write before an error or compare addresses, and a script that runs them."""

import torch
import torch.nn.functional as F
from eager_scripts import gathered
from small_models import Program, stop
from torch import nn
from torch.testing import assert_close

from spmd_compiler import SpmdError
from spmd_compiler.eager.tensor import Sharded

MODELS = {}


def model_of(forward):
    torch.manual_seed(0)
    parts = {"mask": torch.tensor([1.0, 1, 0]), "centre": torch.ones(4), "gain": nn.Parameter(torch.rand(4, 1))}
    return Program(forward, conv=nn.Conv1d(4, 4, 3, padding=1), norm=nn.BatchNorm1d(4), **parts)


def case(forward):
    MODELS[forward.__name__] = forward
    return forward


def two_calls_and_a_backward(call, model, place):
    torch.manual_seed(1)
    inputs, outputs = [place(torch.randn(2, 4, 11, dtype=torch.float64)) for _ in range(2)], []
    earlier = dict(model.state_dict())
    for x in inputs:
        try:
            outputs.append(call(x))
        except (ValueError, IndexError, RuntimeError, KeyboardInterrupt) as error:
            if isinstance(error, SpmdError) or "raises" not in model.function.__name__:
                raise
            outputs.append(torch.tensor(isinstance(error, IndexError)))
    if outputs[0].requires_grad:
        sum(gathered(each).square().sum() for each in outputs).backward()
    assert not any(isinstance(x, Sharded) for x in model.state_dict().values())
    gradients = {name: x.grad for name, x in model.named_parameters() if x.grad is not None}
    return gathered([inputs, outputs, dict(model.state_dict()), earlier, gradients])


def assert_as_eager(name, wrap, place=lambda x: x):
    reference, model = model_of(MODELS[name]), model_of(MODELS[name])
    expected = two_calls_and_a_backward(reference, reference, lambda x: x)
    assert_close(two_calls_and_a_backward(wrap(model), model, place), expected)


@case
def running_mean(self, x):
    y = self.conv(x)
    self.centre.data = 0.9 * self.centre.data + 0.1 * y.data.mean((0, 2))
    return y - self.centre[:, None]


@case
def running_variance_in_place(self, x):
    y = self.conv(x)
    self.centre.data.mul_(0.5).add_(y.detach().var((0, 2)))
    return y / (self.centre[:, None] + 1).sqrt()


@case
def initialises_from_data(self, x):
    y = self.conv(x)
    self.gain.data = 1 / y.std((0, 2))[:, None]
    self.conv.bias.data.copy_(-y.mean((0, 2)))
    return self.conv(y * self.gain)


@case
def masks_its_weight(self, x):
    self.conv.weight.data *= self.mask
    return self.conv(x).tanh()


@case
def masks_a_shared_layer(self, x):
    for _ in range(2):
        self.conv.weight.data[..., -1] = 0
        x = self.conv(x).tanh()
    return x


@case
def shrinks_a_weight_that_the_backward_reads(self, x):
    y = self.conv(x * self.gain)
    self.conv.weight.data.mul_(0.5)
    self.gain.data.clamp_(max=0.5).sub_(0.1)
    return (self.conv(y) * self.gain).tanh()


@case
def writes_a_weight_between_graphs(self, x):
    y = stop(x * self.gain)
    stop(self.conv.weight.data).mul_(self.mask)
    return self.conv(stop(y))


@case
def writes_what_earlier_graphs_have_saved(self, x):
    y = stop((x * self.gain).tanh())
    z = stop(self.conv(y))
    y.data.mul_(0.5)
    self.gain.data = self.gain.data * 2
    return z + y


@case
def writes_an_earlier_graphs_input(self, x):
    y = stop((x.softmax(-1) * self.gain / self.centre.sqrt()[:, None]).tanh())
    x.neg_()
    self.centre.add_(1)
    return y


@case
def normalises_a_spectrum(self, x):
    matrix = self.conv.weight.flatten(1)
    self.centre.data = F.normalize(matrix.data @ (self.centre.data @ matrix.data), dim=0)
    return F.conv1d(x, self.conv.weight / (self.centre @ matrix).norm())


@case
def updates_a_codebook(self, x):
    y = self.conv(x)
    codes = F.embedding((y.mT @ self.centre.diag()).argmax(-1), self.centre.diag()).mT
    self.centre.data.mul_(0.9).add_(y.mean((0, 2)), alpha=0.1)
    scores = (y * self.centre[:, None]).argmax()
    self.centre.data.add_(scores / 100)
    return y + (codes - y).detach()


@case
def constrains_a_norm(self, x):
    self.conv.weight.data = torch.renorm(self.conv.weight.data, 2, 0, 0.4)
    return self.conv(x * self.gain)


@case
def swaps_a_weight_and_back(self, x):
    exact = self.conv.weight.data
    self.conv.weight.data = exact.sign()
    y = self.conv(x * self.gain)
    self.conv.weight.data = exact
    return y


@case
def changes_shape_and_type(self, x):
    self.centre.data = torch.cat([self.centre.data, x.data.amax((0, 1))]).float()
    if self.conv.weight.shape[-1] == 3:
        self.conv.weight.data = F.pad(self.conv.weight.data, (1, 1), value=0.5)
    return self.conv(x) + len(self.centre) * self.centre.mean()


@case
def replaces_an_input(self, x):
    x.data = x.data.flip(-1)[..., 1:] * 2
    return self.conv(x)


@case
def writes_an_input_and_activations(self, x):
    x.data.clamp_(-1, 1)
    y = self.conv(x).tanh()
    y.data.mul_(0.5)
    z = y * self.gain
    z.data = z.data.round()
    return z.square()


@case
def keeps_an_alias_in_a_buffer(self, x):
    y = self.conv(x)
    self.centre.data = y.data
    return y.relu_() + self.centre.sum()


@case
def writes_an_activation_whose_slice_is_a_buffer(self, x):
    y = self.conv(x) + self.centre[:, None]
    self.centre.data = y.data[0, :, -1]
    return stop(y).relu_() + self.centre[:, None]


@case
def writes_a_buffer_that_is_a_slice_of_an_activation(self, x):
    y = self.conv(x)
    self.centre.data = y.data[0, :, -1]
    stop(self.centre).data.mul_(2)
    return y * self.gain


@case
def returns_a_written_alias(self, x):
    self.centre.data = y = self.conv(x)
    return y.relu_()


@case
def writes_an_input_and_its_alias(self, x):
    self.centre.data = x
    x.add_(1)
    stop(self.centre).mul_(2)
    return self.conv(x)


@case
def makes_state(self, x):
    y = self.conv(x)
    if not hasattr(self, "shift"):
        shift = self.shift = nn.Parameter(y.mean(0))
        self.late = nn.Module()
        self.late.register_buffer("first", y.detach() * 2)
        y = y * shift
    return y + self.shift + self.late.first


@case
def raises_after_writes(self, x):
    x -= x.amax()
    self.centre = self.norm(self.conv(x)).detach()
    self.gain.data = x.mean((0, 2))[:, None]
    raise ValueError("a bad sample")


@case
def raises_an_interrupt(self, x):
    self.centre = x.neg_() * 2
    raise KeyboardInterrupt


@case
def raises_for_a_shape(self, x):
    return self.norm(x.neg_()) + self.mask


@case
def raises_for_an_index(self, x):
    y = self.norm(x.neg_())
    y = F.embedding(y.sum().long().abs() + 9, self.gain) * y
    self.centre += 1
    return y


@case
def compares_addresses(self, x):
    y, z = self.conv(x), self.conv(x)
    self.centre.data = z.data
    tensors = [x, x[1], x.detach(), y, y[:, 1:], y.view(-1), y.mT, z, self.centre, self.gain.expand_as(x), self.gain]
    places = [(each.data_ptr(), each.untyped_storage().data_ptr()) for each in tensors]
    facts = [a == b for one in places for other in places for a, b in zip(one, other)]
    facts += [one.is_set_to(other) for one in tensors for other in tensors]
    facts += [y[1].data_ptr() - y.data_ptr(), x[1].storage_offset(), y.untyped_storage().nbytes()]
    return y * torch.tensor(facts).flip(0).cumsum(0).double().mean()


@case
def writes_through_a_primitives_view(self, x):
    y = self.conv(x).detach()
    torch.compiler.disable(lambda: torch.ops.prims.collapse_view(y, 0, 1).mul_(2))()
    return y * self.gain
