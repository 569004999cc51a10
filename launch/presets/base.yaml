# The paper's sizes, with every improvement. Every setting has its class's default.
fit_to_data:
  limits:
    concepts: {max_epochs: 40, min_steps: 200}
    pretrain: {max_epochs: 40, min_steps: 500}
    finetune: {max_epochs: 40, min_steps: 500}
  after_extra_data: {max_epochs: 10, min_steps: 100, least_rate: 0.3}
  skip_idle_pretraining: true
