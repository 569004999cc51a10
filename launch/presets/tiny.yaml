# For tests and the demo.
model:
  width: 64
  heads: 4
  feedforward: 128
  cross_layers: 2
  dropout: 0
  max_frames: 32
  max_vocabulary: 2000
  max_rows: 256
  span_noise: 0
  next_word: false
  unigram_start: false
  phrase_model: false
concepts:
  network:
    width: 32
    dropout: 0
  steps: 200
  batch_size: 16
  learning_rate: 1.0e-2
  validate_every: 100
pretrain:
  generative: 0
  lambda: 0.5
  steps: 300
  batch_size: 16
  learning_rate: 3.0e-3
  least_warmup_steps: 0
  validate_every: 300
finetune:
  steps: 600
  batch_size: 16
  learning_rate: 3.0e-3
  least_warmup_steps: 0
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
    principal_components: 32
    induced_set_size: 4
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
