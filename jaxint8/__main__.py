"""`python -m jaxint8` prints what jaxint8 runs on."""

import sys

from jaxint8 import info

if __name__ == "__main__":
    try:
        print(info())
    except (ValueError, RuntimeError) as error:
        sys.exit(f"error: {error}")
