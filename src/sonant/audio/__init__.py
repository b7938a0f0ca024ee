"""Audio: reading, features and augmentation."""
