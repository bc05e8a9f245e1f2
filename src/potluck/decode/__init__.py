"""Decoding files through the pool.

Start with `images.py` for Pillow's JPEG and PNG, which become the sources of lazy images, and with
`arrays.py` for the decoders that return an array at once. `jpeg/` is Potluck's own JPEG decoder.
For TorchCodec's video and audio, start with `streams.py`.
"""
