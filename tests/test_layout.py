import subprocess
import sys

from helpers import ROOT, run


def test_imports_point_down():
    """The layers in pyproject.toml."""
    result = run("lint-imports", "--no-cache", cwd=ROOT)
    assert result.returncode == 0, result.stdout


def test_the_light_parts_load_without_tensorflow():
    paths = [
        path
        for part in ("cli", "study", "config", "datasets", "runs", "policies")
        for path in (ROOT / "mbpo_tf" / part).rglob("*.py")
    ]
    modules = ", ".join(".".join(path.relative_to(ROOT).with_suffix("").parts) for path in paths)
    check = f"import sys, {modules}; from mbpo_tf import *; assert 'tensorflow' not in sys.modules"
    subprocess.run([sys.executable, "-c", check], check=True)
