"""`python -m jaxint8` prints the CPU, backend and versions in use."""

import sys

from jaxint8 import info

if __name__ == "__main__":
    try:
        print(info())
    except (ValueError, RuntimeError) as error:
        sys.exit(f"error: {error}")
