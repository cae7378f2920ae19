"""Plans of models that are not one graph."""

import copy
import dataclasses
import json

import pytest
import torch
import torch.distributed as dist
from small_models import Program, around, convolutions, stop
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.testing._internal.distributed import fake_pg  # noqa: F401, it registers the backend

from spmd_compiler import SpmdError, explain
from spmd_compiler.cli import main

SHAPE = (1, 2, 64, 256)


def image(device="cpu"):
    return torch.randn(SHAPE, dtype=torch.float64, device=device)


def printing(x):
    print(end="")
    return x


def branching(x):
    return x.tanh() if x.max() > 0 else x


def test_a_plan_shows_graphs_eager_stretches_and_breaks():
    untraced = torch.compiler.disable(lambda x: x.tanh())
    model = around(lambda x: untraced(printing(x))).to("meta")
    plan = explain(model, image("meta"), mesh=4, shard=-1, dtensors=True, strict=True)
    assert [each.kind for each in plan.segments] == ["graph", "eager", "graph"]
    assert plan.breaks[0].source == f"{__file__}:{printing.__code__.co_firstlineno + 1}"
    assert plan.breaks[0].source in str(plan) and (plan.input_shape, plan.shard) == (SHAPE, (3,))
    assert {(each.kind, each.phase) for each in plan.collectives} >= {("halo", "forward"), ("halo", "backward")}
    assert {node.phase for node in plan.nodes if "tanh" in node.op} == {"forward", "backward"}
    assert len({node.name for node in plan.nodes}) == len(plan.nodes)


def test_a_break_in_a_sequential_leaves_the_rest_compiled():
    model, original = nn.Sequential(*convolutions(2, 4, 4, 4, 2)), nn.Sequential.forward
    model[3].register_forward_hook(lambda *_: print(end=""))
    plan = explain(model, image(), shard=-1)
    numbers = {int(node.name.split(":")[0]) for node in plan.nodes if node.op == "aten.convolution"}
    assert [plan.segments[number - 1].kind for number in numbers] == ["graph", "graph"]
    assert __file__ in plan.breaks[0].source and nn.Sequential.forward is original


def test_a_break_changes_little_of_the_prediction():
    def plan_of(middle):
        model = Program(lambda self, x: self.b(middle(self.a(x))), a=convolutions(2, 8, 8), b=convolutions(8, 8, 2))
        return explain(model, image(), mesh=(4,), shard=-1, dtensors=True, halo_depth=1)

    whole, broken = plan_of(lambda x: x), plan_of(stop)
    assert not whole.segments and broken.sent_bytes_by_rank == whole.sent_bytes_by_rank
    for figure in ("peak_bytes_per_rank", "peak_bytes_one_device", "compute_seconds", "trained_bytes"):
        assert getattr(broken, figure) == pytest.approx(getattr(whole, figure), rel=0.25)


def strips(make_canvas, middle):
    def forward(self, x):
        canvas = make_canvas(1, 64, *x.shape[2:])
        for left in range(0, x.shape[-1], x.shape[-1] // 4):
            strip = slice(left, left + x.shape[-1] // 4)
            canvas[..., strip] = middle(self.net(x[..., strip]))
        return canvas.amax(1)

    return Program(forward, net=convolutions(2, 64))


@pytest.mark.filterwarnings("ignore:.*becomes whole")
@pytest.mark.parametrize(
    ("stance", "make_canvas", "share"),
    [("force_eager", torch.zeros, 1 / 4), ("force_eager", torch.rand, 1), ("default", torch.zeros, 1)],
)
def test_a_canvas_counts_and_is_not_allocated(stance, make_canvas, share):
    x = torch.empty(1, 2, 1 << 16, 1 << 16, dtype=torch.float64, device="meta")
    canvas = 64 * 4 * x[0, 0].numel()
    with torch.no_grad(), torch.compiler.set_stance(stance):
        plan = explain(strips(make_canvas, printing), x, mesh=(4,), shard=2, dtensors=True)
        assert share * canvas < plan.peak_bytes_per_rank < 3 * share * canvas
        assert canvas < plan.peak_bytes_one_device < 3 * canvas
        with pytest.raises(SpmdError, match="memory_budget is"):
            explain(strips(make_canvas, printing), x, mesh=(4,), shard=2, dtensors=True, memory_budget=share * canvas)


@pytest.mark.parametrize("stance", ["default", "force_eager"])
def test_what_waits_beside_later_graphs_counts(stance):
    def peak(count):
        def forward(self, x):
            return sum(map(torch.amax, [step(self.net, x) for _ in range(count)]))

        with torch.no_grad(), torch.compiler.set_stance(stance):
            return explain(Program(forward, net=convolutions(2, 32)), image(), shard=-1).peak_bytes_per_rank

    def step(net, x):
        return net(stop(x))

    assert peak(5) - peak(2) == pytest.approx(3 * 16 * image().nbytes / 2, rel=0.1)


def test_control_flow_takes_real_values_and_leaves_no_trace():
    def forward(self, x, log):
        self.past = self.norm(x)
        log.append(x)
        return branching(self.past)

    model, log = Program(forward, norm=nn.BatchNorm2d(2)), []
    before, generator = copy.deepcopy(model.state_dict()), (x := image(), torch.get_rng_state())[1]
    assert any("tanh" in node.op for node in explain(model, x, log).nodes)
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())
    assert not (log or hasattr(model, "past")) and model.norm.weight.grad is None
    assert torch.equal(generator, torch.get_rng_state())
    with pytest.raises(
        SpmdError, match=f"reads tensor values at .*:{branching.__code__.co_firstlineno + 1}.*input 0 is on the meta"
    ):
        explain(model, image("meta"), log)


def masked(x):
    return branching(x * MASK)  # noqa: F821


@pytest.mark.parametrize("kind", ["meta", "DTensor"])
def test_only_the_globals_that_a_model_names_need_values(monkeypatch, kind):
    if kind == "meta":
        other = image("meta")
    else:
        dist.init_process_group("fake", store=dist.HashStore(), rank=0, world_size=2)
        try:
            other = DTensor.from_local(image()[..., ::2], init_device_mesh("cpu", (2,)), [Shard(3)])
        finally:
            dist.destroy_process_group()
    monkeypatch.setitem(globals(), "x", other)
    assert any("tanh" in node.op for node in explain(around(branching), image(), mesh=(2, 2)).nodes)
    assert not explain(lambda x: x.sin(), image()).segments
    monkeypatch.setitem(globals(), "MASK", other)
    with pytest.raises(SpmdError, match=f"the global `MASK` is .*{kind}"):
        explain(masked, image())


@dataclasses.dataclass(slots=True)
class Scales:
    inner: torch.Tensor


@pytest.mark.parametrize("middle", [lambda x: x, printing])
def test_tensors_in_a_models_own_containers_are_replaced_and_put_back(middle):
    model = Program(lambda self, x: middle(x * self.scales.inner) * self.table["outer"][0])
    inner, outer = image("meta"), image("meta")
    scales, table = model.scales, model.table = Scales(inner), {"outer": (outer,)}
    assert sum(node.op == "aten.mul.Tensor" for node in explain(model, image(), shard=-1).nodes) == 2
    assert model.scales is scales and model.table is table and scales.inner is inner and table["outer"][0] is outer


def test_graphs_share_a_memory_budget():
    model = Program(lambda self, x: self.b(stop(self.a(x))), a=convolutions(2, *[8] * 7), b=convolutions(*[8] * 7, 2))
    unaided = explain(model, image(), shard=-1, dtensors=True).peak_bytes_per_rank
    least = explain(model, image(), shard=-1, dtensors=True, memory_budget=unaided - 1).peak_bytes_per_rank
    assert least < 0.9 * unaided
    with pytest.raises(SpmdError, match=r"memory_budget is .* up to the graph at"):
        explain(model, image(), shard=-1, dtensors=True, memory_budget=least - 1000)


@pytest.fixture
def dump(tmp_path, capfd):
    (file := tmp_path / "model.py").write_text(
        "import torch\n"
        "class Net(torch.nn.Conv2d):\n"
        "    def forward(self, x):\n"
        "        y = super().forward(x)\n"
        "        return y.relu() if y.max() > 0 else y\n"
        "model, example_inputs = Net(2, 8, 3), (torch.randn(1, 2, 32, 128),)\n"
    )

    def run(*flags):
        code = main([str(file), *flags])
        return code, *capfd.readouterr()

    return run


def test_the_command_takes_a_model_that_reads_values(dump):
    code, out, err = dump("--format=json", "--check", "--strict", "--shard=-1", "--after=propagate")
    plan = json.loads(out)
    assert code == 0 and "model.py:5" in err and "real tensors" in err and plan["version"] == 1
    assert plan["breaks"][0]["source"].endswith("model.py:5") and plan["check"]["errors"]
    assert "model.py:5" in dump("--format=html", "--shard=-1")[1]
    assert "smaller --input" in dump("--input=1x2x100000x100000")[2]


def test_the_command_finds_the_ranks_that_fit(dump):
    peak = json.loads(dump("--format=json", "--dtensors", "--mesh=3", "--shard=-1")[1])["peak_bytes_per_rank"]
    assert (
        json.loads(
            dump("--format=json", "--dtensors", f"--fit={peak}", "--shard=-1", "--optimizer=none", "--machine=cpu")[1]
        )["fit"]["ranks"]
        == 3
    )
