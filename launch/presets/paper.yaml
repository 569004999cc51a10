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
  next_word: false
  unigram_start: false
  phrase_model: false
  span_scorer: false
  span_seconds: false
  span_noise: 0
  max_rows: 256
  train_on_windows: false
concepts:
  network:
    folds: 1
    average_folds: true
pretrain:
  generative: 0
  lambda: 0.5  # the paper's choice for C3D features; for TSN it is 0.75
  detector_lambda: 0.3333333333333333
  steps: 100000
  learning_rate: 1.0e-4
  least_warmup_steps: 0
  weight_decay: 0
finetune:
  steps: 30000
  learning_rate: 1.0e-5
  least_warmup_steps: 0
  weight_decay: 0
  validate_every: 1000
weakly:
  network:
    max_vocabulary: 10295  # 10,300 with the special tokens
    proposals: 9
    events: 4
    principal_components: 0
    change_points: false
    word_features: hidden
    matching: sum
    ranking: sum
    shortcuts: false
    standardize_features: false
  contrast: hinge
  whole_video_warmup: 0
  fresh_proposals: false
  shared_frames: false
  predict_on_windows: false
  steps: 30000
  learning_rate: 1.0e-4
  weight_decay: 0
