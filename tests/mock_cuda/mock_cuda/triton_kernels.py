"""Interprets the Triton kernels that Inductor writes, and our own. With MOCK_CUBIN=1, ptxas also assembles them."""

import contextlib
import copy
import math
import os
import re
import types

import numpy as np
import torch
import torch._inductor.config
import triton
import triton.language as tl
from torch._inductor.runtime import benchmarking, triton_helpers, triton_heuristics
from triton.backends.nvidia import driver as nvidia_driver
from triton.runtime import interpreter

from . import lock, note, run_or_capture, state
from .aten_kernels import on_host, plainly

_figures = {
    "max_shared_mem": 166912,
    "multiprocessor_count": 108,
    "mem_clock_rate": 1593000,
    "mem_bus_width": 5120,
    "sm_clock_rate": 1410000,
    "max_num_regs": 65536,
    "warpSize": 32,
}
nvidia_driver.CudaUtils = lambda: types.SimpleNamespace(get_device_properties=lambda device: _figures)
triton.testing.nvsmi = lambda attributes: [1410]
type(benchmarking.benchmarker).benchmark_gpu = lambda *args, **kwargs: 1.0


def precompile(self, *args, **kwargs):
    which = os.environ.get("MOCK_CUBIN", "0")
    for config in self.configs[: {"0": 0, "1": 1, "all": None}[which]]:
        with lock:
            assert self._precompile_config(config).kernel.asm["cubin"]
        state.cubins += 1


RENAMED = {"mul_rn": torch.mul, "llrint": lambda x: x.round().long(), "nearbyint": torch.round}


class _Libdevice:
    def __getattr__(self, name):
        def call(*args):
            args = [interpreter.interpreter_semantic.to_tensor(x) for x in args]
            y = (RENAMED.get(name) or getattr(torch, name))(*(torch.tensor(x.handle.data) for x in args)).numpy()
            dtype = tl.int1 if y.dtype == bool else tl.int64 if y.dtype == np.int64 else args[0].dtype
            shape = max((x.type for x in args), key=lambda t: t.numel if t.is_block() else 0)
            return tl.tensor(
                interpreter.TensorHandle(y, dtype), shape.with_element_ty(dtype) if shape.is_block() else dtype
            )

        return call


def _tree_reduce(self, inputs):
    """The interpreter's own general reduction makes one Python call for each element."""
    inputs, axis = self.unravel(inputs, self.axis)
    data = [x.handle.data for x in inputs]
    while data[0].shape[axis] > 1:
        halves = [np.split(x, 2, axis) for x in data]
        merged = self.combine_fn(*(self.to_tensor(h[side], x.dtype) for side in (0, 1) for h, x in zip(halves, inputs)))
        data = [x.handle.data for x in (merged if isinstance(merged, tuple | tl.tuple) else [merged])]
    return [self.to_tensor(d if self.keep_dims else d.squeeze(axis)[()], x.dtype) for d, x in zip(data, inputs)]


def _cast(self, src, dst_type, original=interpreter.InterpreterBuilder.cast_impl):
    """The interpreter truncates to bfloat16, and converts it only from and to float32."""
    if tl.bfloat16 not in (src.dtype.scalar, dst_type.scalar):
        return original(self, src, dst_type)
    x = torch.tensor(src.data)
    x = x.view(torch.bfloat16).float() if src.dtype.scalar == tl.bfloat16 else x
    data = x.bfloat16().view(torch.uint16).numpy() if dst_type.scalar == tl.bfloat16 else x.numpy()
    return interpreter.TensorHandle(data.astype(interpreter._get_np_dtype(dst_type)), dst_type.scalar)


def _dot(self, left, right, *rest, original=interpreter.InterpreterBuilder.create_dot):
    """The interpreter would multiply the bits of bfloat16 numbers as integers."""
    return original(self, *(_cast(self, x, tl.float32) for x in (left, right)), *rest)


_interpreted = {}


def _rewritten(function):
    if function.fn not in _interpreted:
        _interpreted[function.fn] = interpreter.InterpretedFunction(function.fn).rewrite()
    return _interpreted[function.fn]


def _interpret(kernel, args, grid, config):
    with lock, contextlib.ExitStack() as stack, np.errstate(all="ignore"), plainly():
        function = _rewritten(kernel.fn)
        for namespace in (function.__globals__, vars(triton_helpers)):
            stack.callback(namespace.update, {"libdevice": namespace.get("libdevice")})
            namespace["libdevice"] = _Libdevice()
        for scope in (function, tl.standard.sum.fn):
            stack.callback(interpreter._patch_lang(scope).restore)
        blocks = {k: tl.constexpr(v) for k, v in config.kwargs.items() if k in kernel.fn.arg_names}
        values = [interpreter._implicit_cvt(x) for x in args]
        for at, kind in enumerate(list(kernel.triton_meta["signature"].values())[: len(values)]):
            if kind in ("i64", "fp32", "fp64"):
                values[at] = tl.full((), args[at], tl.str_to_ty(kind, None))
        interpreter.interpreter_builder.set_grid_dim(*grid)
        for index in np.ndindex(*grid):
            interpreter.interpreter_builder.set_grid_idx(*index)
            function(*values, **blocks)


def _with_wide_blocks(kernel, args):
    """The interpreter's time goes by blocks. Inductor's masks are right for any XBLOCK up to 4,096."""
    config, sizes = copy.deepcopy(kernel.configs[0]), dict(zip(kernel.fn.arg_names, args))
    blocks = config.kwargs
    if "XBLOCK" in blocks and "xnumel" in sizes and set(blocks) <= {"XBLOCK", "YBLOCK", "R0_BLOCK"}:
        others = blocks.get("YBLOCK", 1) * blocks.get("R0_BLOCK", triton.next_power_of_2(sizes.get("r0_numel", 1)))
        blocks["XBLOCK"] = max(blocks["XBLOCK"], min(4096, triton.next_power_of_2(sizes["xnumel"]), 2**18 // others))
    elif set(blocks) == {"XBLOCK"} and "_poi_" in kernel.fn.__name__:  # a combo kernel, whose sizes are in its code
        blocks["XBLOCK"] = 4096
    return config


def _written_bytes(kernel, args):
    """A kernel that updates a few rows in place stores no more elements than it loops over."""
    total = args["out"].nbytes if "out" in args else 0  # our own kernels write all of it
    for part in re.split(r"if pid ", kernel.fn.src):  # a combo kernel has a branch for each of its members
        sizes = {name: size for name, size in args.items() if name.endswith("numel")}
        sizes |= {name: int(size) for name, size in re.findall(r"^ +([xyz]numel|r\d_numel) = (\d+)$", part, re.M)}
        stored = {args[name] for name in re.findall(r"tl\.(?:store|atomic_\w+)\((\w*out_ptr\d+)", part)}
        total += sum(min(x.numel(), math.prod(sizes.values())) * x.itemsize for x in stored)
    return total


def run(self, *given, stream, **kwargs):
    args, grid = self._interpret_args_grid(given, self.configs[0])
    assert grid[0] < 2**31 and max(grid[1:]) <= 65535, f"grid {grid} is too large for CUDA"
    assert len({x.device for x in args if isinstance(x, torch.Tensor)}) <= 1, "a kernel reads two devices"
    for (at,) in self.triton_meta["configs"][0]:
        value = args[at].data_ptr() if isinstance(args[at], torch.Tensor) else args[at]
        assert isinstance(value, float) or value % 16 == 0, f"misaligned address: argument {at} of {self.fn.__name__}"
    results = [x for name, x in zip(self.fn.arg_names, args) if name == "out" or "out_ptr" in name]
    sizes = [f"{str(x.dtype).removeprefix('torch.')}:{x.numel()}" for x in results]
    note("triton", self.fn.__name__, _written_bytes(self, dict(zip(self.fn.arg_names, args))), *sizes)
    if not state.dry:
        with plainly():
            hosts = list(map(on_host, args))
        config = _with_wide_blocks(self, args)
        _, grid = self._interpret_args_grid(given, config)
        run_or_capture(lambda: _interpret(self, hosts, grid, config))


def launch(self, *args, grid, warmup, **settings):
    """Stand in for `kernel[grid](...)`."""
    assert grid[0] < 2**31 and max(grid[1:], default=1) <= 65535, f"grid {grid} is too large for CUDA"
    if os.environ.get("MOCK_CUBIN", "0") != "0":
        with lock:
            assert _compile(self, *args, grid=grid, warmup=True, **settings).asm["cubin"]
    result = args[self.arg_names.index("out")]
    note("triton", self.__name__, result.nbytes, f"{str(result.dtype).removeprefix('torch.')}:{result.numel()}")
    if not state.dry:
        with plainly():
            hosts = list(map(on_host, args))
        kernel = types.SimpleNamespace(fn=self, triton_meta={"signature": {}})
        config = types.SimpleNamespace(kwargs=dict(zip(self.arg_names, hosts)) | settings)
        count = sum(not parameter.is_constexpr for parameter in self.params)
        config.kwargs = {name: value for name, value in config.kwargs.items() if name not in self.arg_names[:count]}
        run_or_capture(lambda: _interpret(kernel, hosts[:count], (*grid, 1, 1)[:3], config))


_compile, triton.runtime.JITFunction.run = triton.runtime.JITFunction.run, launch
triton_heuristics.CachingAutotuner.precompile, triton_heuristics.CachingAutotuner.run = precompile, run
triton.runtime.JITFunction.__call__ = lambda self, *args, **kwargs: _rewritten(self)(*args, **kwargs)
interpreter.ReduceOps.generic_reduce, interpreter.InterpreterBuilder.cast_impl = _tree_reduce, _cast
interpreter.InterpreterBuilder.create_dot = _dot
interpreter.InterpreterBuilder.get_bf16 = lambda self, v: _cast(self, self.get_fp32(v), tl.bfloat16)
object.__setattr__(interpreter.interpreter_builder.options, "sanitize_overflow", False)

torch._inductor.config.use_static_cuda_launcher = False
torch._inductor.config.autotune_local_cache = False
