import ast
import subprocess
import sys

from helpers import ROOT

# A part may import only from those after it.
ORDER = [
    *("cli", "study", "api", "estimation", "planning", "reward_free", "trainer", "callbacks", "learner", "experience"),
    *("realtime", "cutting", "wiring", "imagination", "head_start", "exploration", "controller", "updates", "rollouts"),
    *("agents", "dynamics", "policies", "datasets", "nn", "runs", "buffers", "envs", "config", "core"),
]


def imported_parts(node):
    """What runs: an import that only serves annotations makes no circle."""
    if isinstance(node, ast.ImportFrom) and node.module.startswith("mbpo_tf"):
        yield from [alias.name for alias in node.names] if node.module == "mbpo_tf" else [node.module.split(".")[1]]
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imported_parts(child)


def test_imports_point_down():
    upward = []
    for path in (ROOT / "mbpo_tf").rglob("*.py"):
        part = path.relative_to(ROOT).parts[1].removesuffix(".py")
        if not part.startswith("__"):
            above = ORDER[: ORDER.index(part)]
            upward += [(path, other) for other in imported_parts(ast.parse(path.read_text())) if other in above]
    assert upward == []


def test_the_light_parts_load_without_tensorflow():
    paths = [
        path
        for part in ("cli", "study", "config", "datasets", "runs", "policies")
        for path in (ROOT / "mbpo_tf" / part).glob("*.py")
    ]
    modules = ", ".join(f"mbpo_tf.{path.parent.name}.{path.stem}" for path in paths)
    check = f"import sys, {modules}; from mbpo_tf import *; assert 'tensorflow' not in sys.modules"
    subprocess.run([sys.executable, "-c", check], check=True)
