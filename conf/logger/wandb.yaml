# Needs `pip install wandb`. It sends the settings and metrics to Weights & Biases, unless `offline` is true.
wandb:
  _target_: pytorch_lightning.loggers.WandbLogger
  project: facekit
  offline: false
