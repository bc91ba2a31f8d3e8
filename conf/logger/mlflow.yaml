# Needs `pip install mlflow`.
mlflow:
  _target_: pytorch_lightning.loggers.MLFlowLogger
  experiment_name: facekit
  # Or a server's URL. Its password belongs in MLFLOW_TRACKING_PASSWORD, since these settings are stored with the run.
  tracking_uri: sqlite:///mlflow.db
