"""The op table: a module for each family of ops. case_spec.py says how to add a case."""

import importlib
import pkgutil


def cases_by_family():
    """The `CASES` of every module in this folder."""
    families = sorted(module.name for module in pkgutil.iter_modules(__path__))
    return {name: importlib.import_module(f"{__name__}.{name}").CASES for name in families}
