"""Reading a signal from the latents of a sparse autoencoder."""
