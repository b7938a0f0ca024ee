"""Loading of plug-ins, which register their components simply by defining them."""

import sys
import traceback
from importlib import metadata, util
from pathlib import Path

from sonant.utils.errors import SonantError
from sonant.utils.files import StrPaths, as_path_list
from sonant.utils.seeds import derive_seed

ENTRY_POINT_GROUP = "sonant.plugins"


def load_plugins(plugins: StrPaths) -> None:
    """Import each plug-in: a Python file, or the name of an installed entry point."""
    for plugin in as_path_list(plugins):
        if Path(plugin).is_file():
            _import_file(Path(plugin).resolve())
        elif entry_points := metadata.entry_points(group=ENTRY_POINT_GROUP, name=str(plugin)):
            next(iter(entry_points)).load()
        else:
            raise SonantError(
                f"The plug-in {plugin} is neither a file nor an installed "
                f"'{ENTRY_POINT_GROUP}' entry point. Check its path."
            )


def _import_file(path: Path) -> None:
    name = f"sonant_plugin_{derive_seed(path):x}"
    if name in sys.modules:
        return
    spec = util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise SonantError(f"The plug-in {path} is not a Python file. Its name must end in .py.")
    sys.modules[name] = module = util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        del sys.modules[name]
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(path)]
        line = lines[-1] if lines else getattr(error, "lineno", 1)
        raise SonantError(
            f"{path}:{line}: the plug-in failed with {type(error).__name__}: {error}"
        ) from error
