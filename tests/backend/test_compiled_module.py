"""A compiled module passes wherever its model does, and wherever the result of `torch.compile` does."""

import copy
import inspect
import pickle

import pytest
import torch
from torch import nn

import spmd_compiler


@pytest.fixture(autouse=True)
def without_inductor():
    with torch.compiler.set_stance("force_eager"):
        yield


class Cell(nn.Module):
    registered = ()

    def __init_subclass__(cls):
        Cell.registered += (cls,)

    def __init__(self, scale=1.0):
        super().__init__()
        self.layer, self.norm, self.scale, self.table = nn.Linear(2, 2), nn.BatchNorm1d(2), scale, torch.ones(2)

    def forward(self, x, shift=0):
        return self.norm(self.layer(x)) * self.scale * self.table + shift

    def get_extra_state(self):
        return self.scale

    def set_extra_state(self, state):
        self.scale = state

    def eval(self):
        self.scale = 3.0
        return super().eval()

    def _apply(self, function, recurse=True):
        self.table = function(self.table)
        return super()._apply(function, recurse)


def test_it_is_its_model_to_torch():
    compiled = spmd_compiler.compile(model := Cell())
    parent = nn.Sequential(compiled)
    assert isinstance(compiled, Cell) and not Cell.registered and compiled and repr(compiled) == repr(model)
    assert inspect.signature(compiled.forward) == inspect.signature(model.forward)
    assert sum(isinstance(each, Cell) for each in parent.modules()) == 1
    parent.load_state_dict(nn.Sequential(Cell(5.0)).state_dict())
    assert model.scale == 5.0 and list(compiled.state_dict()) == list(model.state_dict())
    assert compiled.eval() is compiled and model.scale == 3.0 and not model.training
    assert parent.train().double() and model.table.dtype == torch.float64 and model.training
    assert type(type(compiled)(2.0)) is Cell


def test_hooks_run_once_and_get_the_model():
    compiled, seen = spmd_compiler.compile(model := Cell()), []
    for each in (compiled, model):
        each.register_forward_hook(lambda module, *_: seen.append(module))
    compiled(torch.ones(3, 2))
    assert seen == [model, model]


def test_attributes_come_and_go():
    compiled, x = spmd_compiler.compile(model := Cell()), torch.randn(3, 2)
    compiled.mark, compiled.forward = compiled.forward, lambda x: -compiled.mark(x)
    assert torch.equal(compiled(x), -model(x)) and model.mark
    del compiled.forward, compiled.mark
    assert torch.equal(compiled(x), model(x)) and not hasattr(model, "mark")


def test_it_follows_a_new_forward_of_its_model():
    compiled, x = spmd_compiler.compile(model := Cell()), torch.randn(3, 2)
    before, stock = compiled(x), model.forward
    model.forward = lambda x: stock(x) * 2
    assert torch.equal(compiled(x), before * 2)


def test_it_is_parametrized_through_its_model():
    compiled, x = spmd_compiler.compile(model := nn.Linear(2, 2)), torch.randn(3, 2)
    with pytest.raises(spmd_compiler.SpmdError, match="Parametrize the model"):
        nn.utils.parametrizations.weight_norm(compiled)
    compiled = spmd_compiler.compile(model := nn.Linear(2, 2))
    nn.utils.parametrizations.weight_norm(model)
    assert torch.equal(compiled(x), model(x)) and torch.equal(compiled.weight, model.weight)


def test_a_sequential_is_a_sequence():
    compiled = spmd_compiler.compile(model := nn.Sequential(nn.Linear(2, 3), nn.ReLU()))
    compiled.append(nn.Tanh())
    assert len(compiled) == 3 and list(compiled) == list(model) and compiled[-1] is model[2]
    assert type(compiled[:2]) is nn.Sequential and compiled(torch.ones(2)).shape == (3,)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_a_copy_is_compiled_and_has_its_own_weights(duplicate):
    twin = duplicate(compiled := spmd_compiler.compile(Cell(), compile_after=4))
    assert isinstance(twin, torch._dynamo.OptimizedModule) and twin.layer is not compiled.layer
    assert torch.equal(twin(x := torch.randn(3, 2)), compiled(x))


def test_accelerate_unwraps_and_offloads():
    accelerate = pytest.importorskip("accelerate")
    compiled, x = spmd_compiler.compile(model := Cell()), torch.randn(3, 2)
    assert accelerate.utils.extract_model_from_parallel(compiled) is compiled
    assert accelerate.utils.extract_model_from_parallel(compiled, keep_torch_compile=False) is model
    _, hook = accelerate.cpu_offload_with_hook(compiled, "cpu")
    assert torch.equal(compiled(x), model(x))
    hook.remove()
    assert not hasattr(compiled, "_hf_hook") and torch.equal(compiled(x), model(x))


def test_diffusers_saves_it(tmp_path):
    diffusers = pytest.importorskip("diffusers")
    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",), "block_out_channels": (8,)}
    unet = diffusers.UNet2DModel(8, norm_num_groups=2, **blocks)
    pipe = diffusers.DDIMPipeline(unet, diffusers.DDIMScheduler())
    pipe.unet = spmd_compiler.compile(unet)
    pipe.save_pretrained(tmp_path)
    loaded = diffusers.DDIMPipeline.from_pretrained(tmp_path).unet
    assert type(loaded) is type(unet) and pipe.unet.dtype == unet.dtype
    torch.testing.assert_close(loaded.state_dict(), unet.state_dict())


def test_lightning_fits_it(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(()))

        def training_step(self, batch):
            return (batch * self.weight).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.25)

    trainer = lightning.Trainer(max_epochs=1, barebones=True, accelerator="cpu", default_root_dir=tmp_path)
    trainer.fit(spmd_compiler.compile(task := Task()), torch.utils.data.DataLoader(torch.ones(2, 1)))
    assert task.weight == 0.5
