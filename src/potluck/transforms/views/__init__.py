"""Images and tensors with operations yet to be carried out."""
