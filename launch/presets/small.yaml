# A real result on two CPU cores in under 20 minutes.
model:
  width: 128
  heads: 4
  feedforward: 256
  cross_layers: 2
  dropout: 0.2
  feature_noise: 0.4
  max_frames: 64
  max_words: 20
  max_vocabulary: 2000
  captions_an_event: 4
  max_rows: 256
concepts:
  network:
    width: 128
  steps: 400
  batch_size: 32
  learning_rate: 5.0e-3
  validate_every: 100
pretrain:
  steps: 800
  batch_size: 32
  learning_rate: 2.0e-3
  least_warmup_steps: 0
  weight_decay: 0.1
  validate_every: 400
finetune:
  steps: 1000
  batch_size: 32
  learning_rate: 2.0e-3
  least_warmup_steps: 0
  weight_decay: 0.1
  validate_every: 250
weakly:
  network:
    width: 80
    heads: 4
    dropout: 0.1
    frames: 24
    max_words: 16
    max_vocabulary: 1000
    principal_components: 128
  max_concepts: 300
  steps: 900
  batch_size: 24
  learning_rate: 5.0e-3
  weight_decay: 0.1
  validate_every: 450
fit_to_data:
  limits:
    concepts: {max_epochs: 40, min_steps: 100}
    pretrain: {max_epochs: 40, min_steps: 100}
    finetune: {max_epochs: 40, min_steps: 100}
  captioner: {max_epochs: 10, min_steps: 50}
  after_extra_data: {max_epochs: 10, min_steps: 20, least_rate: 0.1}
  skip_idle_pretraining: true
