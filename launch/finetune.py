"""`deepspeed launch/finetune.py FLAGS` is `eventcap finetune FLAGS` on every rank."""

import sys

from eventcap.launch.cli import main

if __name__ == "__main__":
    main(["finetune", *sys.argv[1:]])
