"""Importing the package leaves torch as it was. As a script, this file prints what an import changes."""

import importlib
import json
import os
import subprocess
import sys
import warnings

import pytest
import torch

# Defining an op of our own adds to these tables.
OP_TABLES = ("torch.ops", "torch.library", "torch._library", "torch.jit._builtins", "._side_effectful_functions")


def state_of_torch():
    """Map each attribute of torch's modules and classes, each config entry and each variable to its value."""
    from torch.utils._config_module import ConfigModule

    state = {f"os.environ[{name}]": value for name, value in os.environ.items()}
    for name, module in list(sys.modules.items()):
        if isinstance(module, ConfigModule):
            state[name] = repr(module.get_config_copy())
        elif name.split(".")[0] == "torch" and module is not None:
            classes = {f"{name}.{key}": value for key, value in vars(module).items() if issubclass(type(value), type)}
            for prefix, owner in {name: module, **classes}.items():
                for key, value in vars(owner).items():
                    size = len(value) if type(value) in (list, set, dict) else None
                    state[f"{prefix}.{key}"] = id(value), size
    return state


def changes_by_import(torch_modules):
    """Import the modules of torch that the package needs beforehand, so that their own effects do not count."""
    for name in torch_modules:
        importlib.import_module(name)
    state_of_torch()  # copying a config fills caches
    before = state_of_torch()
    for name in ("spmd_compiler", "spmd_compiler.testing", "spmd_compiler.cli"):
        importlib.import_module(name)
    after = state_of_torch()
    return sorted(name for name in before.keys() | after.keys() if before.get(name) != after.get(name))


def python(*arguments, **variables):
    command = [sys.executable, *arguments]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-3000:]
    return done


def test_import_changes_nothing_in_torch():
    listing = (
        "import sys, spmd_compiler.testing, spmd_compiler.cli;"
        "print(*(name for name, m in sys.modules.items() if name[:6] == 'torch.' and vars(m).get('__spec__')))"
    )
    changes = json.loads(python(__file__, *python("-c", listing).stdout.split(), RANK="0").stdout)
    assert [name for name in changes if not any(table in name for table in OP_TABLES)] == []


def test_a_newer_torch_warns_once_at_first_use():
    script = """if True:
        import sys, warnings, torch
        torch.__version__ = type(torch.__version__)("2.15.0.dev1")
        warnings.simplefilter("always", UserWarning)
        import spmd_compiler
        print("imported", file=sys.stderr)
        spmd_compiler.compile(torch.sin), spmd_compiler.compile(torch.cos)
    """
    at_import, at_use = python("-c", script).stderr.split("imported")
    assert "tested up to" not in at_import and at_use.count("tested up to torch 2.14, not with 2.15.0.dev1") == 1


@pytest.mark.parametrize("version", ["2.11.0", "2.14.9+cu130"])
def test_a_tested_torch_does_not_warn(version, monkeypatch):
    from spmd_compiler.torch_private.versions import warn_if_untested

    monkeypatch.setattr(torch, "__version__", version)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        warn_if_untested.__wrapped__()


def test_loading_the_backend_patches_dynamo():
    script = """if True:
        import torch
        from torch._dynamo.variables import builder
        torch.compile(torch.sin, backend="spmd")
        print(builder.infer_subclass_type.__module__)
    """
    assert python("-c", script).stdout.startswith("spmd_compiler")


if __name__ == "__main__":
    print(json.dumps(changes_by_import(sys.argv[1:])))
