"""Torch may drop any private name. That must never cost the import, or a plain call."""

import ast
import importlib
import re
import subprocess
import sys
from pathlib import Path

import torch

import lanewise_kernels
from lanewise_kernels.torch import _compat

PACKAGE = Path(lanewise_kernels.__file__).parent

# One child for each name. It is hidden only while we import, since torch itself still needs it.
WITHOUT_EACH = """
import os, signal, sys, traceback, warnings
import torch, torch.nn.functional as F, torch._dynamo

def hidden_from_us(*found):
    caller = sys._getframe(1)
    if caller.f_code.co_name == "_find" and caller.f_locals.get("name") == missing:
        return None
    return real_getattr(*found)

def use():
    import builtins
    builtins.getattr = hidden_from_us
    import lanewise_kernels.torch as lw
    builtins.getattr = real_getattr
    from lanewise_kernels.torch._compat import MISSING_NAMES, UnsupportedTorchError
    assert MISSING_NAMES == [missing], MISSING_NAMES
    x, index = torch.ones(512, 2, dtype=torch.bfloat16, requires_grad=True), torch.zeros(512).long()
    assert lw.index_add_(x * 0, 0, index, x)[0, 0] == 512
    assert torch.autograd.grad(lw.cross_entropy(x, index), x)[0][0, 0] == -1 / 1024
    try:
        with lw.enabled(), torch.autocast("cpu"):
            assert torch.autograd.grad(x[index].sum(), x)[0][0, 0] == 512
            F.cross_entropy(x, index).backward()
        assert torch.autograd.grad(x[index].sum(), x)[0][0, 0] == 256
        assert torch.func.grad(lw.cross_entropy)(x, index)[0, 0] == -1 / 1024
    except UnsupportedTorchError as error:
        assert missing in str(error), error

real_getattr = getattr
warnings.simplefilter("ignore")
torch.set_num_threads(1)
for missing in sys.argv[1:]:
    if not os.fork():
        signal.alarm(100)
        try:
            use()
        except BaseException:
            print(missing, traceback.format_exc(), flush=True)
        else:
            print("fine", flush=True)
        os._exit(0)
    os.wait()
"""


def found_at_import():
    """The others are looked up when they are needed, and raise an error that names them."""
    later = re.findall(r'_(?:later|member)\(\s*"(.*?)"', Path(_compat.__file__).read_text())
    return set(_compat.PRIVATE_NAMES[1:]) - set(later)


def test_losing_any_one_name_leaves_a_fallback_or_an_error_that_names_it():
    names = [name for name in _compat.PRIVATE_NAMES if name in found_at_import()]
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_EACH, *names], capture_output=True, text=True
    )
    assert done.stdout.splitlines() == ["fine"] * len(names), done.stdout + done.stderr


def test_this_torch_has_them_all():
    assert _compat.MISSING_NAMES == []
    samples = {
        "OpOverload": torch.ops.aten.add.Tensor,
        "Tensor": torch.ones(1),
        "UntypedStorage": torch.UntypedStorage(),
        "Module": torch.nn.Module(),
        "DTensor": importlib.import_module("torch.distributed.tensor").DTensor,
        "Marked": torch.compiler.assume_constant_result(lambda: None),
    }
    for name in set(_compat.PRIVATE_NAMES) - found_at_import():
        owner, _, member = name.rpartition(".")
        if owner.startswith("torch"):
            assert hasattr(importlib.import_module(owner), member), name
        elif owner == "OnlyForGpus":
            assert hasattr(torch._C, member) or not (torch.version.cuda or torch.version.hip), name
        else:
            assert hasattr(samples[owner], member), name


def test_the_list_has_every_one_that_the_module_uses():
    tree = ast.parse(Path(_compat.__file__).read_text())
    used = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    used |= {node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)}
    listed = {part for name in _compat.PRIVATE_NAMES for part in name.split(".")}
    assert {name for name in used if re.fullmatch(r"_[a-z]\w*", str(name))} <= listed


def test_no_other_module_of_the_binding_uses_one():
    private = re.compile(r"\btorch(\.\w+)*\._[A-Za-z]|\baten\._")
    users = [
        path.name
        for path in (PACKAGE / "torch").rglob("*.py")
        if private.search(path.read_text().replace("lanewise_kernels.torch", ""))
    ]
    assert users == ["_compat.py"]
