"""`warm`."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import importlib.util
import os
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from worker_cache._cli.common import Mistake, path_from, print_json
from worker_cache._errors import CacheError
from worker_cache._system import processes


def _import(name: str) -> ModuleType:
    if not name.endswith(".py") and "/" not in name:
        sys.path.insert(0, os.getcwd())
        try:
            return importlib.import_module(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise
            raise Mistake(
                f"there is no module {name!r}. Run this where it can be imported, or give a file.py."
            ) from None
    path = path_from(name)
    spec = importlib.util.spec_from_file_location(path.stem, path) if path.is_file() else None
    if spec is None or spec.loader is None:
        raise Mistake(f"there is no Python file {name!r}.")
    if path.stem in sys.modules:
        raise Mistake(f"{path.name} has the name of the module {path.stem!r}, which is in use. Rename the file.")
    sys.path.insert(0, str(path.parent))
    module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _dataset(target: str) -> Any:
    from worker_cache._datasets.map_style import CachedDataset

    place, _, name = target.rpartition(":")
    if not place or (place.startswith(".") and not place.endswith(".py")) or not name.isidentifier():
        raise Mistake(f"{target!r} does not name a factory. Write module:function or file.py:function.")
    factory = getattr(_import(place), name, None)
    if factory is None:
        raise Mistake(f"{place} has no {name!r}. Name a function in it that returns a CachedDataset.")
    try:
        dataset = factory() if callable(factory) else factory
    except TypeError as error:
        if error.__traceback__ is not None and error.__traceback__.tb_next is None:
            raise Mistake(f"{target} must take no arguments: {error}") from None
        raise
    if not isinstance(dataset, CachedDataset):
        raise Mistake(f"{target} must return a CachedDataset, and returned a {type(dataset).__name__}.")
    return dataset


def _estimate(dataset: Any, args: argparse.Namespace) -> Any:
    from worker_cache._datasets import estimating, jobs

    setup = jobs.WorkerSetup.checked(args.workers, None, None)
    return estimating.estimate(dataset.__cache_view__(), setup, skips_errors=args.skip_errors)


def warm(args: argparse.Namespace) -> int:
    if args.workers is not None and args.workers < 0:
        raise Mistake(f"--workers {args.workers} must be 0 or more.")
    try:
        # What the user's code prints must not end up in the JSON.
        with contextlib.redirect_stdout(sys.stderr if args.json else sys.stdout):
            dataset = _dataset(args.target)
            options = dataset.__cache_view__().cache.options
            if options.cache_dir is None and not args.dry_run:
                raise Mistake(f"{args.target} has no cache_dir, so its cache would be deleted when this command ends.")
            result = (
                _estimate(dataset, args)
                if args.dry_run
                else dataset.warm(args.workers, errors="skip" if args.skip_errors else "raise")
            )
    except (Mistake, CacheError):
        raise
    except Exception as error:
        _print_users_error(error)
        return 1
    failed = {} if args.dry_run else {str(index): text for index, text in result.failed.items()}
    if processes.is_first_on_its_node():
        if args.json:
            fields = {name: value for name, value in vars(result).items() if name[0] != "_" and name != "failed"}
            print_json({"path": str(dataset.path), **fields, **({"failed": failed} if args.skip_errors else {})})
        else:
            for index, text in failed.items():
                print(f"skipped sample {index}: {text}")
            print(f"{dataset.path}: {str(result).partition(';')[0]}")
    return 0 if args.dry_run or result.complete or failed or options.max_size is not None else 1


def _print_users_error(error: Exception) -> None:
    """An error in the user's own code, with their frames and without ours."""
    ours = str(Path(__file__).parents[1])
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [frame for frame in frames if not frame.filename.startswith((ours, "<")) and frame.name != "reraise"]
    text = "".join([*traceback.format_list(theirs), *traceback.format_exception_only(error)])
    print(f"worker-cache: your code raised an error:\n{text}", end="", file=sys.stderr)
