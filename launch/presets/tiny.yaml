# For tests and the demo.
model:
  width: 64
  heads: 4
  feedforward: 128
  cross_layers: 2
  dropout: 0
  max_frames: 32
  max_vocabulary: 2000
  span_scorer: true
  train_on_windows: true
concepts:
  network:
    average_folds: false
    width: 32
    dropout: 0
  precision: auto
  steps: 200
  batch_size: 16
  learning_rate: 1.0e-2
  validate_every: 100
pretrain:
  precision: auto
  steps: 300
  batch_size: 16
  learning_rate: 3.0e-3
  validate_every: 300
finetune:
  precision: auto
  steps: 600
  batch_size: 16
  learning_rate: 3.0e-3
  validate_every: 300
  meteor: false
weakly:
  network:
    width: 32
    heads: 2
    dropout: 0
    frames: 24
    max_words: 12
    max_vocabulary: 2000
    proposals: 1
    events: 16
    principal_components: 32
    change_points: true
    induced_set_size: 4
  precision: auto
  steps: 200
  batch_size: 16
  learning_rate: 1.0e-2
  validate_every: 200
  meteor: false
fit_to_data:
  limits:
    concepts: {max_epochs: 100, min_steps: 100}
    pretrain: {max_epochs: 100, min_steps: 100}
    finetune: {max_epochs: 100, min_steps: 150}
  skip_idle_pretraining: true
