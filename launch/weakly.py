"""`deepspeed launch/weakly.py FLAGS` is `eventcap weakly FLAGS` on every rank."""

import sys

from eventcap.launch.cli import main

if __name__ == "__main__":
    main(["weakly", *sys.argv[1:]])
