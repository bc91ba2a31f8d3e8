_target_: facekit.models.backbones.detector.SmallDetector
widths: [16, 32, 48, 64, 96]
pyramid: 32
