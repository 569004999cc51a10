"""EC-SL's training: dense captioning from captions without timestamps."""
