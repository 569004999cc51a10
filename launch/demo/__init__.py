"""The demo, which renders its own videos."""
