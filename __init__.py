"""Dense video captioning: find the events in an untrimmed video, and describe each."""

import lazy_loader

# __init__.pyi lists the public names. Each is imported on first use, since torch alone takes seconds.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
