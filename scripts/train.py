#!/usr/bin/env python
"""The same as `async-rlhf train`."""

import sys

from async_rlhf.cli import main

if __name__ == "__main__":
    raise SystemExit(main(["train", *sys.argv[1:]]))
