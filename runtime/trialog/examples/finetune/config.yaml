name: finetune
entrypoint: trial.py:FineTune

hyperparameters:
  # A name on the Hugging Face hub, or a folder. For a new model that reads bytes, give the
  # fields of its config instead: {model_type: gpt2, n_layer: 2, n_embd: 64, n_head: 4}
  model: distilbert/distilgpt2
  global_batch_size: 2
  window: 64
  lr: 1e-4
  warmup_updates: 5

data:
  text: null  # A UTF-8 file. By default, Python's own help text.
  held_out_windows: 16

optimizations:
  aggregation_frequency: 4

searcher:
  metric: validation_loss
  max_length: {updates: 50}

scheduling_unit: 10
perform_initial_validation: true
min_validation_period: {updates: 25}
min_checkpoint_period: {updates: 25}
