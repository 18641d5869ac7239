"""These tests check the package's every use of Intel's software against that software's real signatures."""

import ast
import inspect
import json
from pathlib import Path

import pytest

import hpu_mm

API = json.loads(Path(__file__).with_name("gaudi-api.json").read_text())
STACK = "habana_frameworks"
ENUM_MEMBERS = {
    f"{STACK}.torch.hpex.kernels.RotaryPosEmbeddingMode.{name}" for name in ("BLOCKWISE", "PAIRWISE")
}
RETURNS = {f"{STACK}.torch.hpu.metric_global": f"{STACK}.torch.hpu.metrics.metrics.Metric"}


def signature(name):
    """Returns the recorded signature of `name`, without default values, which may not be importable."""
    (function,) = ast.parse(f"def f{API[name]}: pass").body
    arguments = function.args
    arguments.defaults = [ast.Constant(None) for _ in arguments.defaults]
    arguments.kw_defaults = [default and ast.Constant(None) for default in arguments.kw_defaults]
    scope = {}
    exec(ast.unparse(function), scope)
    return inspect.signature(scope["f"])


def check(source):
    """Returns the names of Intel's software that `source` calls, and raises for a wrong name or call."""
    tree, imported, called = ast.parse(source), {"torch.hpu": f"{STACK}.torch.hpu"}, set()
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.startswith(STACK):
            imported |= {alias.asname or alias.name: f"{node.module}.{alias.name}" for alias in node.names}
        elif isinstance(node, ast.Import):
            imported |= {a.asname or a.name: a.name for a in node.names if a.name.startswith(STACK)}

    def resolve(node):
        if isinstance(node, ast.Name | ast.Attribute) and ast.unparse(node) in imported:
            return imported[ast.unparse(node)]
        if isinstance(node, ast.Attribute) and (owner := resolve(node.value)):
            return f"{owner}.{node.attr}"
        if isinstance(node, ast.Call) and (function := resolve(node.func)):
            return RETURNS.get(function)
        return None

    names = {*imported.values(), *(resolve(n) for n in ast.walk(tree) if isinstance(n, ast.Attribute))} - {
        None
    }
    for name in names - ENUM_MEMBERS:
        assert any(f"{known}.".startswith(f"{name}.") for known in API), f"{name} does not exist"
    for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
        if name := resolve(call.func):
            on_instance = isinstance(getattr(call.func, "value", None), ast.Call)
            signature(name).bind(*[None] * on_instance, *call.args, **{k.arg: k for k in call.keywords})
            called.add(name.removeprefix(f"{STACK}.torch."))
    return called


def test_our_calls_match():
    called = set().union(*(check(path.read_text()) for path in Path(hpu_mm.__file__).parent.rglob("*.py")))
    assert called >= {
        "core.mark_step",
        "hpex.kernels.FusedSDPA.apply",
        "hpex.kernels.apply_rotary_pos_emb",
        "hpex.normalization.FusedRMSNorm.apply",
        "hpu.metrics.metrics.Metric.stats",
        "hpu.wrap_in_hpu_graph_func",
    }


@pytest.mark.parametrize(
    "line",
    [
        "hpu.empty_cache()",
        "torch.hpu.empty_cache()",
        "hpu.wrap_in_hpu_graph_func(f, pool=None)",
        "hpu.synchronize(0, 1)",
        "hpu.metric_global('x').total()",
        "from habana_frameworks.torch.hpex.kernels import FusedSDPA; FusedSDPA.apply(q, k, v, scale=1)",
        "from habana_frameworks.torch.hpex.kernels import PagedAttention",
    ],
)
def test_the_check_can_fail(line):
    with pytest.raises((AssertionError, TypeError)):
        check(f"from habana_frameworks.torch import hpu\n{line}")
