"""``python -m ratesim``."""

from ratesim.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
