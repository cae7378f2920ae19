"""Runs a module's scenarios on real gloo ranks, in one launch, and hands back how each went."""

import contextlib
import gc
import json
import os
import socket
import subprocess
import sys
import traceback
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

gc.set_threshold(50_000)  # as conftest.py does, which a rank never imports


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def own_host(rank, count):
    """With too few GPUs, each rank tells NCCL that it is on another host. Messages then go through sockets."""
    settings = {"NCCL_HOSTID": f"rank{rank}", "NCCL_NET": "Socket", "NCCL_SOCKET_IFNAME": "lo"}
    return settings if 0 < torch.cuda.device_count() < count else {}


def torchrun(count, *arguments, timeout=1200, **environment):
    """Run a script as its user would. With too few GPUs, that is by the command in the docs."""
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", str(count)]
    if own_host(0, count):
        shell = 'NCCL_HOSTID=$RANK NCCL_NET=Socket NCCL_SOCKET_IFNAME=lo exec "$0" "$@"'
        command += ["--no-python", "bash", "-c", shell, sys.executable]
    command += map(str, arguments)
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=timeout)


def launch(script, count, directory, *arguments, timeout=1200, environment=lambda rank: {}):
    """Each rank's results. Plain processes stand in for torchrun, which would kill the survivors of a fault."""
    common = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "WORLD_SIZE": str(count),
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    logs, outputs = ([Path(directory, f"{rank}.{kind}") for rank in range(count)] for kind in ("log", "json"))
    with contextlib.ExitStack() as stack:
        processes = []
        for rank, (log, output) in enumerate(zip(logs, outputs)):
            output.write_text("{}")
            own = {"RANK": str(rank), "LOCAL_RANK": str(rank), "RESULTS": str(output)}
            own |= own_host(rank, count) | environment(rank)
            sink = stack.enter_context(log.open("w"))
            command = [sys.executable, str(script), *arguments]
            processes.append(subprocess.Popen(command, env=os.environ | common | own, stdout=sink, stderr=sink))
            stack.callback(processes[-1].kill)
        with contextlib.suppress(subprocess.TimeoutExpired):
            for process in processes:
                process.wait(timeout)
                timeout = min(timeout, 60)
        codes = [process.poll() for process in processes]
    return [Results(json.loads(out.read_text()), log.read_text(), code) for out, log, code in zip(outputs, logs, codes)]


class Results:
    def __init__(self, outcomes, log, exit_code):
        self.outcomes, self.log, self.exit_code = outcomes, log, exit_code

    def require_success(self, name, exit_code=0):
        assert name in self.outcomes, f"the rank hung or died before it finished {name}:\n{self.log[-3000:]}"
        assert "error" not in self.outcomes[name], self.outcomes[name]["error"]
        ending = "hung" if self.exit_code is None else f"ended with code {self.exit_code}"
        assert self.exit_code == exit_code, f"the rank {ending} after its scenarios:\n{self.log[-3000:]}"

    def __getitem__(self, name):
        """What the scenario returned."""
        self.require_success(name)
        return self.outcomes[name]["value"]


class Scenarios(dict):
    """Functions that every rank runs, in order. Use an instance as their decorator."""

    def __call__(self, function):
        self[function.__name__] = function
        return function

    def slow(self, function):
        """The decorator for one that only the slow suite runs."""
        function.marks = [pytest.mark.slow]
        return self(function)

    def short(self, function):
        """The decorator for one that also runs with a single GPU and with the oldest torch."""
        function.marks = [pytest.mark.short]
        return self(function)

    def cases(self):
        return [pytest.param(name, marks=getattr(function, "marks", ())) for name, function in self.items()]

    def selected(self, request):
        """The names of those that this run of pytest asks for."""
        own = (item for item in request.session.items if item.module is request.module and hasattr(item, "callspec"))
        names = {item.callspec.params.get("name") for item in own}
        return [name for name in self if name in names]

    def fixture(self, count, *last, **options):
        """A fixture with each rank's results, from one launch of the selected scenarios and then those in `last`."""

        @pytest.fixture(scope="module")
        def results(request, tmp_path_factory):
            names = *self.selected(request), *last
            return launch(request.module.__file__, count, tmp_path_factory.mktemp("ranks"), *names, **options)

        return results

    def main(self, backend="gloo", destroys=True):
        if backend:
            dist.init_process_group(backend, timeout=timedelta(seconds=240))
        outcomes = {}
        for name in sys.argv[1:] or self:
            torch.manual_seed(0)
            torch.compiler.reset()
            try:
                outcomes[name] = {"value": self[name]()}
            except BaseException:
                outcomes[name] = {"error": traceback.format_exc()}
            Path(os.environ["RESULTS"]).write_text(json.dumps(outcomes))
        if dist.is_initialized():
            with contextlib.suppress(RuntimeError):  # a scenario may have broken the group
                dist.barrier()  # the first rank hosts the store, so it must not leave early
            if destroys:
                dist.destroy_process_group()


def step(call, model, *inputs):
    """One forward and backward, with every result by name."""
    model.zero_grad()
    inputs = [x.detach().requires_grad_(x.requires_grad) for x in inputs]
    outputs = [each for each in torch.utils._pytree.tree_leaves(call(*inputs)) if isinstance(each, torch.Tensor)]
    outputs = [whole(output) for output in outputs]
    sum(
        (output * torch.linspace(-1, 2, output.numel()).view(output.shape).to(output)).sum() for output in outputs
    ).backward()
    results = {f"output{number}": output for number, output in enumerate(outputs)} | dict(model.named_buffers())
    leaves = {**{f"input{number}": x for number, x in enumerate(inputs)}, **dict(model.named_parameters())}
    results |= {f"{name}.grad": leaf.grad for name, leaf in leaves.items() if leaf.grad is not None}
    return {name: whole(value).detach().clone() for name, value in results.items()}


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def assert_identical_on_all_ranks(tensors):
    copies = [None] * dist.get_world_size()
    dist.all_gather_object(copies, [tensor.detach().cpu() for tensor in tensors])
    assert all(torch.equal(one, other) for copy in copies for one, other in zip(copy, copies[0], strict=True))


def collectives_of(function):
    """The collectives that `function` runs, by the profiler's account, each with the elements that it is given."""
    with torch.profiler.profile(record_shapes=True) as profile:
        function()
    events = [
        event for event in profile.events() if event.name.startswith("_c10d_functional::") and "wait" not in event.name
    ]
    outermost = [event for event in events if event.cpu_parent not in events]
    return [(event.name.split("::")[1].rstrip("_"), torch.Size(event.input_shapes[0]).numel()) for event in outermost]
