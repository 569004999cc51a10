"""EC-SL: its network and its predictions."""
