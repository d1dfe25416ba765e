"""The Wasserstein GAN, with networks for each layout of data."""
