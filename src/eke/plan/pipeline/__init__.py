"""Plans the weights of an image or video pipeline."""
