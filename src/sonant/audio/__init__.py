"""Audio reading, voice activity detection (VAD), feature extraction and data augmentation."""
