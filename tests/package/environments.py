"""Environments outside the checkout, which borrow our dependencies but not the package."""

import sysconfig
import venv
from pathlib import Path

from processes import run

_OUR_PACKAGES = Path(sysconfig.get_path("purelib"))


class Environment:
    """It lacks the packages whose names start with one of `without`."""

    def __init__(self, folder, without=()):
        venv.create(folder, symlinks=True)
        self.folder, self.python = folder, folder / "bin/python"
        (self.packages,) = folder.glob("lib/python*/site-packages")
        for item in _OUR_PACKAGES.iterdir():
            if "optim_registry" not in item.name and not item.name.startswith(("__", *without)):
                (self.packages / item.name).symlink_to(item)

    def run(self, *command, cwd=None, **options):
        return run(self.python, *command, cwd=cwd or self.folder, **options)

    def install(self, *arguments):
        offline = "--no-deps", "--no-build-isolation", "--no-index"
        self.run("-m", "pip", "install", *offline, *arguments)
        return self
