name: spirals
entrypoint: trial.py:Spirals

hyperparameters:
  global_batch_size: 32
  lr: 0.1
  width: 32

searcher:
  metric: validation_loss
  max_length: 180

resources:
  threads: 1  # Enough for a model this small.
