"""Results kept in `.cache`, under a digest of all that decides them."""

import ast
import hashlib
import shutil
import tempfile
from functools import cache
from importlib import metadata
from pathlib import Path

from tests.vendor_wheel import CACHE_DIR

ROOT = Path(__file__).parents[1]
_LIBRARIES = ("torch", "transformers", "tokenizers", "safetensors", "vllm")


def stored(kind, module, inputs, write):
    """The file or folder that `write(path)` makes.

    It is made again when the `repr` of `inputs` changes, or a library's version, or the source of
    `module` or of anything in this project that it imports.
    """
    key = hashlib.sha256(f"{_digest_of_code(module)} {inputs!r}".encode()).hexdigest()
    product = CACHE_DIR / kind / key[:32]
    if not product.exists():
        product.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=product.parent) as scratch:
            write(partial := Path(scratch, "partial"))
            try:
                partial.rename(product)
            except OSError:
                if not product.exists():  # else another process has stored the same folder
                    raise
    return product


def copy_of_model(recipe, folder):
    """A `TinyModel` or a `LookupModel`. A test that changes the copy spoils no later run."""
    original = stored("models", type(recipe).__module__, recipe, recipe.write)
    return shutil.copytree(original, folder, dirs_exist_ok=True)


def digest_of_folder(folder):
    return _digest(Path(folder), (path for path in Path(folder).iterdir() if path.is_file()))


def sources_of(module):
    """The module's file, and those of this project that it imports, directly or not."""
    found, pending = set(), [module]
    while pending:
        name = pending.pop()
        stem = ROOT.joinpath(*name.split("."))
        for path in {stem.with_suffix(".py"), stem / "__init__.py"} - found:
            if path.is_file():
                found.add(path)
                pending += imports_of(path)
                if path.name == "__init__.py":  # it may find its modules by listing them
                    pending += (f"{name}.{each.stem}" for each in stem.iterdir())
    return found


def imports_of(path):
    """The absolute names in the file's import statements, of modules and of their members."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@cache
def _digest_of_code(module):
    return _digest(ROOT, sources_of(module)), *map(metadata.version, _LIBRARIES)


def _digest(root, files):
    digest = hashlib.sha256()
    for path in sorted(files):
        digest.update(f"{path.relative_to(root)} {path.stat().st_size}\0".encode())
        digest.update(path.read_bytes())
    return digest.hexdigest()
