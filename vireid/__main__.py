"""``python -m vireid`` is the ``vireid`` command."""

from vireid.commands import main

if __name__ == "__main__":
    raise SystemExit(main())
