"""A test's child processes run as users' do: without torch, which takes seconds to import."""

import runpy
from pathlib import Path

runpy.run_path(str(Path(__file__).parents[1] / "without_torch.py"))["hide_torch"]()
