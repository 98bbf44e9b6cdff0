"""Arguments, exit codes and errors."""

from __future__ import annotations

import argparse
import importlib.metadata
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from worker_cache._cli import delete, doctor, show, verify, warm
from worker_cache._cli.common import Mistake
from worker_cache._errors import CacheError, CacheWarning
from worker_cache._system.support import require_linux

_EPILOG = """examples:
  worker-cache ls /scratch/cache
  worker-cache warm train.py:make_dataset

exit codes:
  0  done
  1  damage was found, the work failed or you declined
  2  the command line names something that is wrong or missing
"""


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="worker-cache",
        description="Inspect, fill, check and delete the caches of worker_cache.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="store_true", help="print the version")
    commands = parser.add_subparsers(metavar="COMMAND")

    def command(name: str, run: Callable[[argparse.Namespace], int], text: str, *examples: str) -> Any:
        epilog = "examples:\n" + "".join(f"  worker-cache {name} {example}\n" for example in examples)
        sub = commands.add_parser(
            name, help=text, description=text, epilog=epilog, formatter_class=parser.formatter_class
        )
        sub.set_defaults(run=run)
        if name not in ("warm", "doctor"):
            sub.add_argument("dir", metavar="DIR", help="a cache_dir, or one cache inside it")
        if name in ("prune", "clear"):
            sub.add_argument("-y", "--yes", action="store_true", help="do not ask")
            sub.add_argument("--dry-run", action="store_true", help="list what would be deleted, and delete nothing")
        else:
            sub.add_argument("--json", action="store_true", help="print JSON")
        return sub

    command("ls", show.ls, "list the caches in a folder", "/scratch/cache")
    command("info", show.info, "describe each cache, and how their identities differ", "/scratch/cache --json")

    sub = command(
        "warm", warm.warm, "fill a cache ahead of training", "train.py:make_dataset", "my.data:train --dry-run"
    )
    sub.add_argument("target", metavar="FACTORY", help="module:name or file.py:name, which returns a CachedDataset")
    sub.add_argument("--workers", type=int, metavar="N", help="worker processes (default: every usable CPU)")
    sub.add_argument("--dry-run", action="store_true", help="estimate the size and the time, and store nothing")
    sub.add_argument("--skip-errors", action="store_true", help="store all that decodes, and list the rest")

    sub = command("verify", verify.verify, "check every entry against its checksum", "/scratch/cache --repair")
    sub.add_argument("--repair", action="store_true", help="drop what is damaged, so that it is decoded again")

    examples = ("/scratch/cache --older-than 30d", "/scratch/cache --max-size 200GB --yes")
    sub = command("prune", delete.prune, "delete old caches, sparing those in use", *examples)
    sub.add_argument("--older-than", metavar="AGE", help="not used for this long, such as 90min, 12h, 30d or 2w")
    sub.add_argument("--max-size", metavar="SIZE", help="delete the least recently used until the rest fit in this")

    command("clear", delete.clear, "delete every cache in a folder", "/scratch/cache")

    sub = command(
        "doctor", doctor.doctor, "check this machine's limits and space, and try a tiny cache", "/scratch/cache"
    )
    sub.add_argument("dir", metavar="DIR", nargs="?", help="a cache_dir (default: where temporary caches go)")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    if args.version:
        print(importlib.metadata.version("worker-cache"))
        return 0
    if "run" not in args:
        parser.print_help(sys.stderr)
        return 2
    usual = warnings.formatwarning
    warnings.formatwarning = lambda message, category, *rest, **more: (
        f"warning: {message}\n" if issubclass(category, CacheWarning) else usual(message, category, *rest, **more)
    )
    try:
        require_linux()
        code = int(args.run(args))
        sys.stdout.flush()
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (Mistake, CacheError, OSError) as error:
        print(f"worker-cache: {error}", file=sys.stderr)
        return 2 if isinstance(error, Mistake) else 1
    except KeyboardInterrupt:
        print("worker-cache: interrupted. What was finished is kept.", file=sys.stderr)
        return 130
    finally:
        warnings.formatwarning = usual
    return code
