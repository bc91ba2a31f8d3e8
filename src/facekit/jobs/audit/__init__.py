"""Finding what spoils a training or calibration set."""
