name: digits
entrypoint: trial.py:Digits

hyperparameters:
  global_batch_size: 64
  lr: 3e-3
  dropout: 0.25

searcher:
  metric: accuracy
  smaller_is_better: false
  max_length: {epochs: 10}

min_validation_period: {epochs: 2}

resources:
  threads: 1  # Enough for a model this small.
