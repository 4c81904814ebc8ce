"""The packages of requirements.txt, which `make gate` installs apart from every environment."""

import importlib
import pathlib
import sys
import types

from tests.gate import environments

REQUIREMENTS = pathlib.Path(__file__).with_name("requirements.txt")
FOLDER = environments.FOLDER / "controls"


def load(name, stand_ins):
    """Imports a module without its package's `__init__`, which needs a whole training stack.

    `stand_ins` are the modules, by name, that it imports and that are not installed.
    """
    assert FOLDER.exists(), f"{FOLDER} is missing; `make gate` installs it"
    if str(FOLDER) not in sys.path:
        sys.path.append(str(FOLDER))
    top = name.partition(".")[0]
    sys.modules.setdefault(top, types.ModuleType(top)).__path__ = [str(FOLDER / top)]
    sys.modules.update(stand_ins)
    return importlib.import_module(name)
