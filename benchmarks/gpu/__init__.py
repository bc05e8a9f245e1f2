"""The CUDA tests, the loaders' rates and ResNet-18's training on a GPU, in one command."""
