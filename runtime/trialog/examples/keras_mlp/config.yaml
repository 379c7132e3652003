name: keras-mlp
entrypoint: trial.py:KerasSpirals

hyperparameters:
  global_batch_size: 64
  optimizer: keras  # Or torch.
  lr: 1e-2

searcher:
  metric: val_loss
  max_length: {epochs: 8}

min_validation_period: {epochs: 1}

resources:
  threads: 1  # Enough for a model this small.
