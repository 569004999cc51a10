"""`deepspeed launch/pretrain.py FLAGS` is `eventcap pretrain FLAGS` on every rank."""

import sys

from eventcap.launch.cli import main

if __name__ == "__main__":
    main(["pretrain", *sys.argv[1:]])
