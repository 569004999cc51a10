# The paper's sizes, with every improvement. These are the settings' own defaults, but for the following.
model:
  next_word: true
  unigram_start: true
  span_scorer: true
  span_noise: 2
  train_on_windows: true
  max_rows: 512
concepts:
  network:
    average_folds: false
  precision: auto
  steps: 5000
  learning_rate: 1.0e-3
  validate_every: 500
pretrain:
  generative: 1
  lambda: 1
  precision: auto
  steps: 20000
  learning_rate: 3.0e-4
  least_warmup_steps: 150
finetune:
  precision: auto
  steps: 5000
  learning_rate: 1.0e-4
  least_warmup_steps: 50
  validate_every: 500
weakly:
  network:
    proposals: 1
    events: 16
    principal_components: 256
    change_points: true
  precision: auto
  steps: 10000
  batch_size: 32
  learning_rate: 5.0e-4
fit_to_data:
  limits:
    concepts: {max_epochs: 40, min_steps: 200}
    pretrain: {max_epochs: 40, min_steps: 500}
    finetune: {max_epochs: 40, min_steps: 500}
  after_extra_data: {max_epochs: 10, min_steps: 100, least_rate: 0.3}
  skip_idle_pretraining: true
