"""Print the events of a video.

python examples/caption_video.py MODEL VIDEO
"""

import sys

from eventcap import Captioner

if __name__ == "__main__":
    model, video = sys.argv[1:]
    for event in Captioner.load(model)(video):
        print(f"{event.start:6.1f} s to {event.end:6.1f} s  {event.sentence}")
