"""Makes torch look uninstalled. `sys.modules["torch"] = None` would break scipy and datasets."""

import sys
from importlib.machinery import PathFinder


class _WithoutTorch(PathFinder):
    @classmethod
    def find_spec(cls, fullname, path=None, target=None):
        return None if fullname == "torch" else super().find_spec(fullname, path, target)


def hide_torch():
    sys.meta_path[sys.meta_path.index(PathFinder)] = _WithoutTorch
