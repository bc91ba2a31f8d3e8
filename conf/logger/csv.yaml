csv:
  _target_: facekit.training.csv_log.CsvLog
