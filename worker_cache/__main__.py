import sys

from worker_cache._cli.main import main

if __name__ == "__main__":
    sys.exit(main())
