import re
import runpy

import pytest

from helpers import ROOT

EXPECTED = {
    "train_and_act.py": r"step 300: return \d.*\nstep 400: return \d.*\nbalanced for \d+ steps\n",
    "own_environment.py": r"logged at steps \[300, 400\]\n",
}


@pytest.mark.parametrize("script", sorted(path.name for path in (ROOT / "examples").glob("*.py")))
def test_example(script, capsys):
    runpy.run_path(str(ROOT / "examples" / script), run_name="__main__")
    assert re.fullmatch(EXPECTED[script], capsys.readouterr().out)
