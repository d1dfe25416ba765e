"""The auxiliary-classifier GAN, for images with a class or a condition."""
