name: language
entrypoint: trial.py:Language

hyperparameters:
  global_batch_size: 32
  width: 96
  lr: 1e-2

data:
  stride: 1  # Train on every nth line.

searcher:
  metric: prose/perplexity  # This drives "best", the plateau cuts and early stopping.
  max_length: {epochs: 6}

scheduling_unit: 25
min_validation_period: {epochs: 1}

optimizations:
  aggregation_frequency: [1, 1, 2]  # From the third epoch on, two batches make an update.

resources:
  threads: 1
