"""Sweeps on Ray Tune. A trial is a plain run, in a run folder of its own."""
