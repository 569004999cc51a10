"""UEDVC: its network, the layout of its rows, its losses and its predictions."""
