name: blobs_const
description: Two classes on either side of a line.
labels: [example]
data:
  held_out: 50
hyperparameters:
  global_batch_size: 16
  width: 16
  learning_rate:
    type: const
    val: 0.5
records_per_epoch: 160
searcher:
  name: single
  metric: accuracy
  smaller_is_better: false
  max_length:
    epochs: 2
min_validation_period:
  records: 160
max_restarts: 0
environment:
  image: example/pytorch:latest
resources:
  slots_per_trial: 1
  resource_pool: default
checkpoint_storage:
  type: shared_fs
  host_path: /mnt/checkpoints
  save_experiment_best: 0
entrypoint: model_def:BlobTrial
