# UEDVC and EC-SL as published. The papers give no schedule: the steps, and UEDVC's batch sizes, are ours.
model:
  max_vocabulary: 5746  # 5,751 with the special tokens
  frame_positions: false
  event_pointer: false
  event_focus: false
  shared_frames: false
  all_targets: false
  standardize_features: false
  clip_samples: 0
concepts:
  network:
    folds: 1
  precision: auto
  steps: 5000
  learning_rate: 1.0e-3
  validate_every: 500
pretrain:
  lambda: 0.5  # the paper's choice for C3D features; for TSN it is 0.75
  detector_lambda: 0.3333333333333333
  precision: auto
  steps: 100000
  learning_rate: 1.0e-4
  weight_decay: 0
finetune:
  precision: auto
  steps: 30000
  learning_rate: 1.0e-5
  weight_decay: 0
weakly:
  network:
    max_vocabulary: 10295  # 10,300 with the special tokens
    proposals: 9
    word_features: hidden
    matching: sum
    ranking: sum
    shortcuts: false
    standardize_features: false
  contrast: hinge
  whole_video_warmup: 0
  fresh_proposals: false
  shared_frames: false
  precision: auto
  steps: 30000
  batch_size: 32
  learning_rate: 1.0e-4
  weight_decay: 0
