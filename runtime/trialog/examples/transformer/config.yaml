name: transformer
entrypoint: trial.py:CharTransformer

# The trial's own values: it reads them with context.get_hparam.
hyperparameters:
  global_batch_size: 16
  window: 32
  width: 64
  heads: 4
  layers: 2
  dropout: 0.1
  lr: 5e-3
  max_grad_norm: 1.0

searcher:
  metric: validation_loss
  max_length: {batches: 1000}

scheduling_unit: 25  # Batches in a step, the unit of work that the log records.
min_validation_period: {batches: 100}
min_checkpoint_period: {batches: 100}

resources:
  threads: 1  # Remove this for a larger model, to use every core.
